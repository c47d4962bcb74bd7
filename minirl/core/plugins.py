"""Importing the user's own code: a recipe, a reward function, an optimizer."""

import contextlib
import importlib
import importlib.machinery
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from minirl.core.errors import InputError
from minirl.core.files import digest
from minirl.core.paths import PACKAGE

_PREFIX = "minirl_user_"  # of the names under which users' files are imported


@contextlib.contextmanager
def temporary_imports() -> Iterator[None]:
    """Afterwards, `sys.path` is as it was and the users' files and their neighbours are no longer imported."""
    path, modules = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        folders = [entry for entry in sys.path if entry not in path]
        neighbours = {found.name for found in pkgutil.iter_modules(folders)}
        sys.path[:] = path
        for name in set(sys.modules) - modules:
            top = name.partition(".")[0]
            if top.startswith(_PREFIX) or (top in neighbours and importlib.machinery.PathFinder.find_spec(top) is None):
                del sys.modules[name]


def module(name: str, key: str) -> ModuleType:
    """A `.py` file, which may import its neighbours as a script does, or an installed module."""
    path = Path(name).expanduser().resolve()
    if name.endswith(".py") and not path.is_file():
        raise InputError(f"{key}: there is no file {name}")
    try:
        if not name.endswith(".py"):
            return importlib.import_module(name)
        source = path.read_bytes()
        own_name = _PREFIX + digest(bytes(path) + source)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        if own_name not in sys.modules:
            loaded = sys.modules[own_name] = ModuleType(own_name)  # dataclasses look their module up
            loaded.__file__ = str(path)
            try:
                exec(compile(source, path, "exec"), vars(loaded))
            except BaseException:
                del sys.modules[own_name]
                raise
        return sys.modules[own_name]
    except Exception as error:
        raise InputError(f"{key}: cannot import {name}: {describe(error)}") from error


def attribute(reference: str, key: str) -> Any:
    """What `file.py:name`, `module:name` or `module.name` names."""
    where, _, name = reference.rpartition(":" if ":" in reference else ".")
    if not where or name == "py":
        raise InputError(f"{key} must look like file.py:name or module:name, not {reference!r}")
    found = getattr(module(where, key), name, None)
    if not callable(found):
        raise InputError(f"{key}: {where} has no function or class named {name}")
    return found


def describe(error: BaseException) -> str:
    """An error in the user's code, with the line that raised it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")]
    own = [f for f in frames if not Path(f.filename).is_relative_to(PACKAGE)]
    own = [f for f in own if not f.filename.startswith((sys.prefix, sys.base_prefix))]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
