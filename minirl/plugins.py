"""Importing the user's own code: a recipe, a reward function, a tool, an environment, an optimizer."""

import contextlib
import importlib
import importlib.machinery
import inspect
import os
import pkgutil
import site
import sys
import sysconfig
import traceback
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from minirl.errors import InputError
from minirl.files import PACKAGE, cache_dir, digest, locate

PREFIX = "<python>:"
_PROCESS = uuid.uuid4().hex[:8]
_objects: dict[str, Callable[..., Any]] = {}  # kept, so that `minirl.evaluate` finds a run's rewards again


def reference(target: Callable[..., Any]) -> str:
    """It ends in the name, which is all that a resume compares."""
    named = getattr(target, "func", target)
    text = f"{PREFIX}{_PROCESS}-{id(target):x}:{getattr(named, '__name__', type(named).__name__)}"
    _objects[text] = target
    return text


def find(text: str, key: str) -> Callable[..., Any]:
    if text not in _objects:
        raise InputError(
            f"{key} was the Python object {text.rpartition(':')[2]}, in another process. Pass it again, or put it in a "
            f"file and set {key}=file.py:name"
        )
    return _objects[text]


_PREFIX = "minirl_user_"  # of the names under which users' files are imported
_STUB = '__file__ = {path}\nexec(compile(__import__("pathlib").Path(__file__).read_bytes(), __file__, "exec"))\n'
_neighbours: weakref.WeakSet[ModuleType] = weakref.WeakSet()  # that such a file has imported from beside itself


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
    path = Path(locate(name)).resolve()
    if name.endswith(".py") and not path.is_file():
        raise InputError(f"{key}: there is no file {name}")
    try:
        with contextlib.chdir(Path.cwd()):
            return _file_module(path) if name.endswith(".py") else importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {name}: {describe(error)}") from error


def _file_module(path: Path) -> ModuleType:
    """Under a name of its own, through a stub on `sys.path`, by which a spawned process can import it too."""
    name, stubs = _PREFIX + digest(bytes(path) + path.read_bytes()), cache_dir("imports")
    sys.path += [str(folder) for folder in (path.parent, stubs) if str(folder) not in sys.path]
    if (known := sys.modules.get(path.stem)) and known in _neighbours and known.__file__ == str(path):
        return known
    if name not in sys.modules:
        if not (stub := stubs / f"{name}.py").exists():
            aside = stubs / f"{name}.{os.getpid()}"
            aside.write_text(_STUB.format(path=ascii(str(path))), "ascii")
            aside.replace(stub)
        importlib.invalidate_caches()
        before, loaded = set(sys.modules), importlib.import_module(name)
        beside = {each.stem for each in path.parent.glob("*.py")} - before
        _neighbours.update(sys.modules[stem] for stem in beside & set(sys.modules))
        # A neighbour that imports it by its file's name must not get a second copy of its classes and its state.
        found = importlib.machinery.PathFinder.find_spec(path.stem)
        if found and found.origin == str(path) and sys.modules.get(path.stem, loaded).__name__.startswith(_PREFIX):
            sys.modules[path.stem] = loaded
    return sys.modules[name]


def attribute(reference: str, key: str, *, or_mapping: bool = False) -> Any:
    """What `file.py:name`, `module:name` or `module.name` names: something to call, or a mapping of such."""
    if reference.startswith(PREFIX):
        return find(reference, key)
    where, _, name = reference.rpartition(":" if ":" in reference else ".")
    if not where or name == "py" or name.endswith(".py"):
        raise InputError(f"{key} must look like file.py:name or module:name, not {reference!r}")
    found = getattr(module(where, key), name, None)
    if not all(map(callable, found.values() if or_mapping and isinstance(found, Mapping) and found else [found])):
        raise InputError(f"{key}: {where} has no function or class named {name}")
    return found


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def lacking(function: Callable[..., Any], offered: Collection[str]) -> str | None:
    """An argument that the function needs and is not offered."""
    named = (p for p in inspect.signature(function).parameters.values() if not p.kind.name.startswith("VAR"))
    return next((p.name for p in named if p.default is p.empty and p.name not in offered), None)


def describe(error: BaseException) -> str:
    """An error in the user's code, with the line that raised it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")]
    libraries = str(PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages()
    own = [f for f in frames if _PREFIX not in f.filename and not any(map(Path(f.filename).is_relative_to, libraries))]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {shown(error, str)}{place}"


def shown(value: Any, spell: Callable[[Any], str] = repr) -> str:
    """Return a value from the user's code as text. That can fail, as it does for a number of 5,000 digits."""
    try:
        return spell(value)
    except Exception:
        return f"<a {type(value).__name__} that cannot be written out>"
