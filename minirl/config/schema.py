"""How settings are declared, and the functions that walk them.

A section of a config is a dataclass, and a key is one of its fields: a type, a default, bounds and
a line for the reference. A tree is the same data as nested dicts and lists. A place in either is
given as a path, such as `("model", "name")`, or as a dotted key, such as `model.name`.
"""

import copy
import dataclasses
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal, NamedTuple

REQUIRED: Any = object()  # in the place of a default, for a key that every config must give
KeyPath = tuple[str, ...]


# Declaring a key


@dataclass(frozen=True)
class Rule:
    """The arguments that a key was declared with. `setting` explains them."""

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
    """Return a dataclass field for a config key, with its line in the reference and its bounds.

    `maths`: the key decides the result, so a run refuses to resume if it has changed.
    `text`: the value is free text, in which `${...}` is no reference to another key.
    `path`: the value may name a file. It is saved as an absolute path, and may change on a resume,
    since the file's contents are what is compared.
    `formerly`: the value in a run that was saved before the key existed, if not the default.
    """
    rule = Rule(doc, least, above, most, below, maths and not path, text, path, formerly)
    if default is REQUIRED:
        return field(metadata={"rule": rule}, kw_only=True)
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"rule": rule})


# Looking keys up in a section's class


class Key(NamedTuple):
    """One key of a section: its type, its rule and its default."""

    kind: Any
    rule: Rule
    default: Any = dataclasses.MISSING  # if it is required


def fields(cls: Any) -> dict[str, Key]:
    """Return the keys and subsections of the dataclass `cls`, by name."""
    hints = typing.get_type_hints(cls)
    found = {}
    for declared in dataclasses.fields(cls):
        default = declared.default
        if declared.default_factory is not dataclasses.MISSING:
            default = declared.default_factory()
        rule = declared.metadata.get("rule", Rule())
        found[declared.name] = Key(hints[declared.name], rule, default)
    return found


def keys(cls: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield every key under the dataclass `cls`, dotted. `NAME` is a name that the user chooses."""
    for name, key in fields(cls).items():
        named_section = item_type(key.kind, dict)
        if is_dataclass(key.kind):
            yield from keys(key.kind, f"{prefix}{name}.")
        elif is_dataclass(named_section):
            yield from keys(named_section, f"{prefix}{name}.NAME.")
        else:
            yield prefix + name, key


def find(cls: Any, path: Iterable[str]) -> Key:
    """Return the key at `path` under the dataclass `cls`.

    A key that does not exist is taken for free text, so that its value reaches validation
    untouched, and the user hears about the key itself.
    """
    key = Key(cls, Rule())
    for name in path:
        entry = entry_type(key.kind)
        if entry is not None:
            key = Key(entry, key.rule)
            if name.isdigit():  # the entry's index, which a path may also leave out
                continue
        if is_dataclass(key.kind):
            key = fields(key.kind).get(name, Key(Any, Rule(text=True)))
        else:
            item = item_type(key.kind, dict) or item_type(key.kind, list) or Any
            key = Key(item, key.rule)
    return key


# Reading a key's type


def union_members(kind: Any) -> tuple[Any, ...]:
    """Return the members of a union, or the type alone if it is no union."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return typing.get_args(kind)
    return (kind,)


def literals(kind: Any) -> list[str]:
    """Return the keywords that `kind` allows, such as `auto`."""
    found: list[str] = []
    for member in union_members(kind):
        if typing.get_origin(member) is Literal:
            found += typing.get_args(member)
    return found


def item_type(kind: Any, container: type) -> Any:
    """Return the type of the values in `kind`, if it can be that `container`: a list or a dict."""
    for member in union_members(kind):
        if typing.get_origin(member) is container:
            return typing.get_args(member)[-1]
    return None


def entry_type(kind: Any) -> Any:
    """Return the dataclass that the items of a list may be, or None."""
    for member in union_members(item_type(kind, list)):
        if is_dataclass(member):
            return member
    return None


# Reading and changing settings


def to_tree(settings: Any, leaf: Callable[[Any, Rule], Any], rule: Rule | None = None) -> Any:
    """Return a dataclass instance as a tree, with `leaf(value, rule)` for each key's value."""
    rule = rule or Rule()
    if is_dataclass(settings):
        tree = {}
        for name, key in fields(type(settings)).items():
            tree[name] = to_tree(getattr(settings, name), leaf, key.rule)
        return tree
    if isinstance(settings, dict) and any(map(is_dataclass, settings.values())):
        return {name: to_tree(section, leaf) for name, section in settings.items()}
    if isinstance(settings, list) and rule.path:  # each item is a path, or a section with one
        return [to_tree(item, leaf, rule) for item in settings]
    return leaf(settings, rule)


def fixed_values(settings: Any, key: str, rule: Rule) -> dict[str, Any]:
    """Return the values under `key` that were declared with `maths=True`, by dotted key."""
    found: dict[str, Any] = {}
    if is_dataclass(settings):
        for name, inner in fields(type(settings)).items():
            found |= fixed_values(getattr(settings, name), f"{key}.{name}", inner.rule)
    elif rule.maths and isinstance(settings, Mapping):
        for name, item in settings.items():
            found |= fixed_values(item, f"{key}.{name}", rule)
    elif rule.maths:
        found[key] = settings
    return found


def replaced(settings: Any, path: Sequence[str], value: Any) -> Any:
    """Return a copy of a dataclass instance, a dict or a list, that has `value` at `path`."""
    return replaced_together(settings, {tuple(path): value})


def replaced_together(settings: Any, values: Mapping[KeyPath, Any]) -> Any:
    """Return a copy of a dataclass instance, a dict or a list, that has `values` at their paths.

    A section checks itself when it is built, so each is built once, with all of its new values.
    One at a time, two values that are right together could be refused.
    """
    below: dict[str, dict[KeyPath, Any]] = defaultdict(dict)
    for path, value in values.items():
        if path:
            below[path[0]][path[1:]] = value
        else:  # a new value for the whole takes the place of earlier ones for its parts
            settings = value
            below.clear()
    if not below:
        return settings

    if isinstance(settings, list):
        items = list(settings)
        for index, inner in below.items():
            items[int(index)] = replaced_together(items[int(index)], inner)
        return items
    parts = {}
    for name, inner in below.items():
        part = settings.get(name) if isinstance(settings, dict) else getattr(settings, name)
        parts[name] = replaced_together(part, inner)
    if isinstance(settings, dict):
        return settings | parts
    return dataclasses.replace(settings, **parts)


# Walking a tree


def map_leaves(tree: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return a copy of `tree`, with `change(path, value)` for each value but dicts and lists."""
    if isinstance(tree, dict):
        return {name: map_leaves(item, change, (*path, name)) for name, item in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(item, change, (*path, str(index))) for index, item in enumerate(tree)]
    return change(path, tree)


def leaves(tree: Any) -> dict[KeyPath, Any]:
    """Return the values in `tree` that are no dicts or lists, by their paths."""
    found: dict[KeyPath, Any] = {}

    def collect(path: KeyPath, value: Any) -> None:
        found[path] = value

    map_leaves(tree, collect)
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values in `tree` by dotted key. Unlike in `leaves`, a list stays one value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
