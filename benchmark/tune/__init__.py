"""The parts of benchmark.tune: the search space and the Optuna study."""
