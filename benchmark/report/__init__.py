"""benchmark.report: scores, statistics and learning curves from run directories."""
