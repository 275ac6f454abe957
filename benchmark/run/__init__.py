"""The parts of benchmark.run: the plan, and a launcher each for this machine, Slurm and Kubernetes."""
