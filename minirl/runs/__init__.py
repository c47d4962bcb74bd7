"""A run on disk: its store, checkpoints, logs, report and model card."""
