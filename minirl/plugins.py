"""Finding the user's own code: a recipe, a reward function, a tool, an environment, an optimizer.

A config names such code by a reference: `file.py:name`, `module:name`, or one that `reference_to`
has made for an object that was passed from Python.
"""

import contextlib
import copy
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
from minirl.files import PACKAGE, cache_dir, digest, digest_file, locate
from minirl.images import for_user_code

OBJECT_PREFIX = "<python>:"  # of a reference to an object in this process
_MODULE_PREFIX = "minirl_user_"  # of the names under which users' files are imported
_STUB = '__file__ = {path}\nexec(compile(__import__("pathlib").Path(__file__).read_bytes(), __file__, "exec"))\n'
_PROCESS = uuid.uuid4().hex[:8]

_objects: dict[str, Callable[..., Any]] = {}  # kept, so that `minirl.evaluate` finds a run's rewards again
_neighbours: weakref.WeakSet[ModuleType] = weakref.WeakSet()  # that a user's file imported from beside itself


def reference_to(target: Callable[..., Any]) -> str:
    """Return a reference to a function or class. It ends in the name, which a resume compares."""
    named = getattr(target, "func", target)
    name = getattr(named, "__name__", type(named).__name__)
    reference = f"{OBJECT_PREFIX}{_PROCESS}-{id(target):x}:{name}"
    _objects[reference] = target
    return reference


def _passed_object(reference: str, key: str) -> Callable[..., Any]:
    if reference not in _objects:
        name = reference.rpartition(":")[2]
        raise InputError(
            f"{key} was the Python object {name}, in another process. Pass it again, or put it in a "
            f"file and set {key}=file.py:name"
        )
    return _objects[reference]


def _split(reference: str) -> tuple[str, str]:
    """Return the file or module that a reference names, and the name in it."""
    where, _, name = reference.rpartition(":" if ":" in reference else ".")
    return where, name


def attribute(reference: str, key: str, *, or_mapping: bool = False) -> Any:
    """Return what a reference names: something to call or, if allowed, a mapping of such things."""
    if reference.startswith(OBJECT_PREFIX):
        return _passed_object(reference, key)
    where, name = _split(reference)
    if not where or name == "py" or name.endswith(".py"):
        raise InputError(f"{key} must look like file.py:name or module:name, not {reference!r}")
    found = getattr(module(where, key), name, None)
    members = [found]
    if or_mapping and isinstance(found, Mapping) and found:
        members = list(found.values())
    if not all(map(callable, members)):
        raise InputError(f"{key}: {where} has no function or class named {name}")
    return found


def module(name: str, key: str) -> ModuleType:
    """Import an installed module, or a `.py` file, which may import its neighbours as a script does."""
    path = Path(locate(name)).resolve()
    is_file = name.endswith(".py")
    if is_file and not path.is_file():
        raise InputError(f"{key}: there is no file {name}")
    try:
        with contextlib.chdir(Path.cwd()):  # in case the module changes it
            return _import_file(path) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {name}: {describe(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """Import a file under a name that follows from its contents.

    The import goes through a stub on `sys.path`, by which a spawned process can import it too.
    """
    name = _MODULE_PREFIX + digest(bytes(path) + path.read_bytes())
    stubs = cache_dir("imports")
    for folder in path.parent, stubs:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    known = sys.modules.get(path.stem)
    if known is not None and known in _neighbours and known.__file__ == str(path):
        return known
    if name in sys.modules:
        return sys.modules[name]

    stub = stubs / f"{name}.py"
    if not stub.exists():
        aside = stubs / f"{name}.{os.getpid()}"
        aside.write_text(_STUB.format(path=ascii(str(path))), "ascii")
        aside.replace(stub)
    importlib.invalidate_caches()
    imported_before = set(sys.modules)
    loaded = importlib.import_module(name)
    for neighbour in path.parent.glob("*.py"):
        if neighbour.stem in sys.modules and neighbour.stem not in imported_before:
            _neighbours.add(sys.modules[neighbour.stem])

    # A neighbour that imports this file by its own name must not get a second copy of its state.
    spec = importlib.machinery.PathFinder.find_spec(path.stem)
    name_is_free = sys.modules.get(path.stem, loaded).__name__.startswith(_MODULE_PREFIX)
    if spec and spec.origin == str(path) and name_is_free:
        sys.modules[path.stem] = loaded
    return loaded


@contextlib.contextmanager
def temporary_imports() -> Iterator[None]:
    """Restore `sys.path` afterwards, and forget the users' files and their neighbours."""
    path_before = list(sys.path)
    imported_before = set(sys.modules)
    try:
        yield
    finally:
        added_folders = [folder for folder in sys.path if folder not in path_before]
        neighbours = {found.name for found in pkgutil.iter_modules(added_folders)}
        sys.path[:] = path_before
        for name in set(sys.modules) - imported_before:
            package = name.partition(".")[0]
            is_neighbour = package in neighbours and not importlib.machinery.PathFinder.find_spec(package)
            if is_neighbour or package.startswith(_MODULE_PREFIX):
                del sys.modules[name]


def code_digest(reference: str, key: str) -> str | None:
    """Return a hash of the user's file that a reference names, or None if there is no such file.

    An object that was passed from Python is hashed by its own source, since its file is the
    script or the notebook that holds everything else too.
    """
    if reference.startswith(OBJECT_PREFIX):
        return _source_digest(_passed_object(reference, key))
    where = reference if reference.endswith(".py") else _split(reference)[0]
    if not where:
        return None
    file = locate(where) if where.endswith(".py") else getattr(module(where, key), "__file__", None)
    path = Path(str(file)).resolve()
    if path.suffix != ".py" or path.is_relative_to(PACKAGE):
        return None
    return digest_file(path)


def _source_digest(target: Any) -> str | None:
    target = getattr(target, "func", target)
    if not inspect.isroutine(target) and not inspect.isclass(target):
        target = type(target)
    try:
        return digest(inspect.getsource(target).encode(errors="backslashreplace"))
    except (OSError, TypeError, SyntaxError):  # as for a function that was typed at a prompt
        return None


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def arguments_for(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return copies of the `accepted` arguments, which the function may change, with images as PIL's."""
    decoded: dict[Any, Any] = {}
    return {name: for_user_code(copy.deepcopy(value), decoded) for name, value in accepted(function, keywords).items()}


def missing_argument(function: Callable[..., Any], offered: Collection[str]) -> str | None:
    """Return the name of an argument that the function needs and is not offered, if there is one."""
    for parameter in inspect.signature(function).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and parameter.default is parameter.empty and parameter.name not in offered:
            return parameter.name
    return None


def describe(error: BaseException) -> str:
    """Return an error from the user's code as text, with the last line of that code that it passed."""
    libraries = [str(PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages()]
    place = ""
    for frame in traceback.extract_tb(error.__traceback__):
        is_generated = frame.filename.startswith("<") or _MODULE_PREFIX in frame.filename
        in_library = any(Path(frame.filename).is_relative_to(folder) for folder in libraries)
        if not is_generated and not in_library:
            place = f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {shown(error, str)}{place}"


def shown(value: Any, spell: Callable[[Any], str] = repr) -> str:
    """Return a value from the user's code as text. That can fail, as for a number of 5,000 digits."""
    try:
        return spell(value)
    except Exception:
        return f"<a {type(value).__name__} that cannot be written out>"
