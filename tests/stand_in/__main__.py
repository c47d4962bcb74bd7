import os
import sys

from tests.stand_in import build

if reason := build.why_unavailable():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], build.environment())
