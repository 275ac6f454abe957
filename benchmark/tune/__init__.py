"""benchmark.tune: the search space, the study, and the confirmation of its winner."""
