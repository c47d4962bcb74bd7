"""The shipped configs and their data."""
