"""Align language models on one device."""

__version__ = "0.1.0"
