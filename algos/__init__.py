"""One self-contained script per algorithm."""
