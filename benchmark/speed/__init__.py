"""benchmark.speed: steps per second, and races to a score."""
