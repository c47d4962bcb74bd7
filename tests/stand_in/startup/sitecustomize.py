"""Python imports this at start-up, in every process that has this folder on its path."""

import ctypes
import os
import traceback

try:
    # Before torch is imported, so that the library's symbols come first.
    ctypes.CDLL(os.environ["MINIRL_STAND_IN"], ctypes.RTLD_GLOBAL)
    from tests.stand_in.install import install

    install()
except Exception:  # Python would print one line and go on without the device
    traceback.print_exc()
    os._exit(1)
