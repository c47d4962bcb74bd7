"""Conversations as a model reads and writes them."""
