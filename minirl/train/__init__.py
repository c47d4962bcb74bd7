"""From a config to trained weights: a run's parts, the loop, the learner and the optimizer."""
