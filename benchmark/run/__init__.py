"""benchmark.run: planning a sweep, and training it here or on a cluster."""
