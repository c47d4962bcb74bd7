"""What the command line does besides training, one file per command."""
