"""What `minirl.run`, `minirl.evaluate` and `minirl.generate` do."""
