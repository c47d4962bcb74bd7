"""From prompts to completions and their rewards."""
