"""A digest of the user's code, which changes with what the code does and not with its comments or layout."""

import ast
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from minirl import plugins
from minirl.files import PACKAGE, digest, locate


def of(reference: str, key: str) -> str | None:
    """Of an object's own code, or of a whole file and those that it imports from beside itself. None for ours."""
    if reference.startswith(plugins.PREFIX):
        return digest(repr(_bytecode(plugins.find(reference, key))).encode(errors="backslashreplace"))
    where = reference if reference.endswith(".py") else reference.rpartition(":" if ":" in reference else ".")[0]
    if not where:
        return None
    file = locate(where) if where.endswith(".py") else getattr(plugins.module(where, key), "__file__", None)
    if not str(file).endswith(".py") or (path := Path(str(file)).resolve()).is_relative_to(PACKAGE):
        return None
    return digest("".join(_trees(path, set())).encode(errors="backslashreplace"))


def _trees(path: Path, seen: set[Path]) -> Iterator[str]:
    seen.add(path)
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a neighbour that is named and never imported
        return
    yield ast.unparse(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            for name in [module, *(f"{module}.{alias.name}" for alias in node.names)]:
                beside = path.parent / f"{name.strip('.').replace('.', '/')}.py"
                if beside.is_file() and beside not in seen:
                    yield from _trees(beside, seen)


def _bytecode(target: Any) -> Any:
    """A lambda in a notebook may have no source to read."""
    if isinstance(target, CodeType):
        constants = [_bytecode(each) if isinstance(each, CodeType) else _constant(each) for each in target.co_consts]
        return target.co_code, target.co_names, constants
    if isinstance(target, functools.partial):
        return _bytecode(target.func), _plain([*target.args, *target.keywords.values()])
    target = inspect.unwrap(target)
    if hasattr(target, "__code__"):
        defaults = [*(target.__defaults__ or ()), *(target.__kwdefaults__ or {}).values()]
        return _bytecode(target.__code__), _plain(defaults)
    members = inspect.getmembers(target if inspect.isclass(target) else type(target), inspect.isfunction)
    return [(name, _bytecode(member.__code__)) for name, member in members]


def _plain(arguments: list[Any]) -> list[Any]:
    """Other objects may print their address, or change as they are used."""
    return [each for each in arguments if isinstance(each, str | int | float)]


def _constant(value: Any) -> Any:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value  # a set's order differs by process
