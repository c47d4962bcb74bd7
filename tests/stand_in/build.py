"""Builds device.cpp against this Python's torch, once, and gives the environment that starts the stand-in."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.stand_in import LIBRARY

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COMPILER = os.environ.get("CXX", "c++")


def why_unavailable():
    if sys.platform != "linux":
        return "the stand-in CUDA device needs Linux"
    if shutil.which(COMPILER) is None:
        return f"the stand-in CUDA device needs a C++ compiler, and there is no {COMPILER}"
    return None


def library():
    torch, source = Path(importlib.util.find_spec("torch").origin).parent, HERE / "device.cpp"
    key = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')} {source.read_text()}".encode()).hexdigest()
    path = ROOT / "build" / f"stand-in-{key[:16]}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            command = [COMPILER, "-std=c++20", "-O1", "-shared", "-fPIC", source, f"-I{torch}/include", *links]
            subprocess.run([*command, "-o", path.with_suffix(".part")], check=True)
            path.with_suffix(".part").rename(path)
    return path


def without_stand_in():
    """The environment for a child process that is to have neither the device nor Triton's interpreter."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != str(HERE / "startup")]
    others = {name: value for name, value in os.environ.items() if name not in (LIBRARY, "TRITON_INTERPRET")}
    return others | {"PYTHONPATH": os.pathsep.join(paths)}


def environment():
    paths = [str(HERE / "startup"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        LIBRARY: str(library()),
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # a real card must not answer beside it
    }
