"""A run's model as a folder for other tools: writing it, proving it, and uploading it."""
