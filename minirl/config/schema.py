"""How settings are declared: as dataclass fields with a type, a default, bounds and a line for the reference."""

import copy
import dataclasses
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

REQUIRED: Any = object()


@dataclass(frozen=True)
class Rule:
    """What `setting` knows about one key."""

    doc: str = ""
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    maths: bool = True
    text: bool = False
    path: bool = False
    formerly: Any = None


def setting(
    default: Any,
    doc: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    maths: bool = True,
    text: bool = False,
    path: bool = False,
    formerly: Any = None,
) -> Any:
    """A dataclass field for a config key, with its line in the reference and its bounds.

    A run refuses to resume if a `maths` key has changed. In a `text` key, `${...}` is no reference to another key.
    A `path` may name a file: it is saved as an absolute path, and may change, since contents are what is compared.
    `formerly` is the value of a run that was saved before the key existed, where that is not the default.
    """
    metadata = {"rule": Rule(doc, least, above, most, below, maths and not path, text, path, formerly)}
    if default is REQUIRED:
        return field(metadata=metadata, kw_only=True)
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


class Key(NamedTuple):
    kind: Any
    rule: Rule
    default: Any = dataclasses.MISSING  # if it is required


def fields(cls: Any) -> dict[str, Key]:
    hints = typing.get_type_hints(cls)
    return {
        f.name: Key(
            hints[f.name],
            f.metadata.get("rule", Rule()),
            f.default if f.default_factory is dataclasses.MISSING else f.default_factory(),
        )
        for f in dataclasses.fields(cls)
    }


def keys(cls: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Every key under a dataclass, dotted."""
    for name, key in fields(cls).items():
        if dataclasses.is_dataclass(key.kind):
            yield from keys(key.kind, f"{prefix}{name}.")
        elif dataclasses.is_dataclass(inner := item_type(key.kind, dict)):
            yield from keys(inner, f"{prefix}{name}.NAME.")
        else:
            yield prefix + name, key


def find(cls: Any, path: Iterable[str]) -> Key:
    """The key at `path` under a dataclass. One that does not exist is taken for free text."""
    key = Key(cls, Rule())
    for name in path:
        if dataclasses.is_dataclass(entry := entry_type(key.kind)):  # its index may or may not be in the path
            key = Key(entry, key.rule)
            if name.isdigit():
                continue
        if dataclasses.is_dataclass(key.kind):
            key = fields(key.kind).get(name, Key(Any, Rule(text=True)))
        else:
            key = Key(item_type(key.kind, dict) or item_type(key.kind, list) or Any, key.rule)
    return key


def union_members(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone if it is no union."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def literals(kind: Any) -> list[str]:
    return [value for k in union_members(kind) if typing.get_origin(k) is Literal for value in typing.get_args(k)]


def item_type(kind: Any, container: type) -> Any:
    """The type of the values in `kind`, if it can be that `container`: a list or a dict."""
    return next((typing.get_args(k)[-1] for k in union_members(kind) if typing.get_origin(k) is container), None)


def entry_type(kind: Any) -> Any:
    """The dataclass that the items of a list may be."""
    return next(filter(dataclasses.is_dataclass, union_members(item_type(kind, list))), None)


def to_tree(settings: Any, leaf: Callable[[Any, Rule], Any], rule: Rule | None = None) -> Any:
    """A dataclass instance as nested dicts, with `leaf` applied to each key's value. It gives `...` for none."""
    if dataclasses.is_dataclass(settings):
        return {name: to_tree(getattr(settings, name), leaf, key.rule) for name, key in fields(type(settings)).items()}
    if isinstance(settings, dict) and any(map(dataclasses.is_dataclass, settings.values())):
        if rule and not rule.maths and leaf(None, rule) is ...:
            return ...
        return {name: to_tree(item, leaf) for name, item in settings.items()}
    if isinstance(settings, list) and rule and rule.path:
        return [to_tree(item, leaf, rule) for item in settings] if leaf(settings, rule) is not ... else ...
    return leaf(settings, rule or Rule())


def replaced(settings: Any, path: Sequence[str], value: Any) -> Any:
    """Return a copy of a dataclass instance, a dict or a list, that has `value` at `path`."""
    if not path:
        return value
    name, *rest = path
    if isinstance(settings, dict):
        return settings | {name: replaced(settings.get(name), rest, value)}
    if isinstance(settings, list):
        return [replaced(item, rest, value) if place == int(name) else item for place, item in enumerate(settings)]
    return dataclasses.replace(settings, **{name: replaced(getattr(settings, name), rest, value)})


def map_leaves(tree: Any, change: Callable[[tuple[str, ...], Any], Any], path: tuple[str, ...] = ()) -> Any:
    """Return a copy of nested dicts and lists, with `change(path, value)` in the place of every other value."""
    if isinstance(tree, dict):
        return {name: map_leaves(item, change, (*path, name)) for name, item in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(item, change, (*path, str(place))) for place, item in enumerate(tree)]
    return change(path, tree)


def leaves(tree: Any) -> dict[tuple[str, ...], Any]:
    """Return the values in nested dicts and lists, by their paths."""
    found: dict[tuple[str, ...], Any] = {}
    map_leaves(tree, found.__setitem__)
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
