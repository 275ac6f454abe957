"""The parts of benchmark.speed: the peers that a script is timed against, and the measurements."""
