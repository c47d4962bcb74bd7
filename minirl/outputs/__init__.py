"""What a run leaves behind: its folder, checkpoints, logs, warnings, report and model card."""
