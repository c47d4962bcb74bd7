"""Whether a model got better: the evaluator, its statistics and its tables."""
