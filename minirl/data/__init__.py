"""Users' files as batches of tokens."""
