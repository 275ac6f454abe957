"""What benchmark.speed compares a script with: the bare simulator and other libraries."""
