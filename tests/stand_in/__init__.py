"""A stand-in for a CUDA card. Its tensors say that they are on cuda:0, and their bytes are in the host's memory.

    python -m tests.stand_in ARGS...

runs `python ARGS...` with the stand-in, in child processes too.

- It fails on an operation that mixes devices, and on any use of the network.
- During a graph capture, it refuses what CUDA forbids, such as waiting for the device. A replay fails if it reads freed
  memory, and a copy to the host arrives only when the host has waited for it.
- It counts kernel launches, waits for the device, bytes read and written, and allocated memory.
- It can keep tensors' shapes without their values, so that a model of any size fits.
- Triton's interpreter runs minirl's kernels, and each load and store must lie within a live tensor. It is slow, so it
  runs the decode step's kernels only in their own tests and the three examples'. Elsewhere plain formulas stand in.
- `torch.compile` traces as on a card, and Inductor plans its fusions. The code that it generates is not run.
"""

import os

LIBRARY = "MINIRL_STAND_IN"  # the variable that holds the built library's path
ACTIVE = LIBRARY in os.environ
