"""From prompts to rewarded trajectories: episodes, environments and rewards."""
