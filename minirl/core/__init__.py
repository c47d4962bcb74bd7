"""What every other part uses: rows of tokens, the device, errors, the terminal, files and users' code."""
