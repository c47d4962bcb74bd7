"""A run's model as a folder for other tools: writing it, checking it, and uploading it."""
