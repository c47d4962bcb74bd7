"""From a config to trained weights: the trainer's state, the loop, the learner and the optimizer."""
