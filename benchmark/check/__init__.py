"""The parts of benchmark.check: the probes, and the script that they examine."""
