"""What `minirl tune` works with: an estimate of memory, and a process that measures batch sizes."""
