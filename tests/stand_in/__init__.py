"""A stand-in for a CUDA card. Its tensors say that they are on cuda:0, and their bytes are in the host's memory.

    python -m tests.stand_in ARGS...

runs `python ARGS...` with the stand-in, in child processes too. docs/testing.md says what it checks and cannot.
"""

import os

LIBRARY = "MINIRL_STAND_IN"  # the variable that holds the built library's path
ACTIVE = LIBRARY in os.environ
