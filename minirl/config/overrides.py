"""`key=value` overrides and `${other.key}` references, through OmegaConf."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minirl import plugins
from minirl.config import schema
from minirl.config.parsing import Unquoted, checked, parse_yaml, scalar
from minirl.errors import InputError, first_line

Overrides = Iterable[str | tuple[str, Any]] | Mapping[str, Any]
MAX_REFERENCES, MAX_CHAINED = 200, 10  # references that lead to further ones multiply the work
_TAKES_OBJECTS = re.compile(r"rewards\.[^.]+\.function|rollout\.(tools|environment)")

# An outermost `${...}`, after the backslashes that may escape it.
_REFERENCE = re.compile(r"(?<!\\)((?:\\\\)*)(\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})")
_HELD = "\ufdd2"  # a Unicode noncharacter, around the number of a reference that is not to be filled in


class Resolved(NamedTuple):
    tree: dict[str, Any]
    references: dict[tuple[str, ...], str]  # the values that come from the environment, as text that fetches them again


class _Typed(str):
    """What follows the = of an override, which has yet to be parsed. Any other value stands as it is."""


def as_pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    items = (
        overrides.items()
        if isinstance(overrides, Mapping)
        else [overrides]
        if isinstance(overrides, str)
        else overrides
    )
    pairs = [item if isinstance(item, tuple) else split_override(item) for item in items]
    checked(dict(pairs), "the overrides")
    return pairs


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key := key.strip().removeprefix("--")):
        raise InputError(f"an override looks like optimizer.lr=1e-5, with no spaces; this one is {override!r:.200}")
    return key, _Typed(value)


def _escape(value: Any, root: type, path: list[str]) -> Any:
    """Free text as bytes, in which OmegaConf sees no `${...}`."""
    if isinstance(value, Mapping):
        return {str(name): _escape(item, root, [*path, str(name)]) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, root, path) for item in value]
    key = ".".join(path)
    kind, rule, _ = schema.find(root, path)
    if isinstance(value, Unquoted):
        value = scalar(value) if _is_untyped(kind) else str(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if callable(value):
        if path[0] == "rewards" and len(path) == 2:
            return {"function": plugins.reference(value)}
        if _TAKES_OBJECTS.fullmatch(key):
            return plugins.reference(value)
        raise InputError(f"{key} must be given by name, as in file.py:function, so that the run can be resumed")
    if isinstance(value, str):
        if not rule.text and value.startswith(("\u201c", "\u2018")):
            raise InputError(f"{key} is in curly quotes: {value}. Use straight quotes, or none")
        return value.encode() if rule.text else value
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _is_untyped(kind: Any) -> bool:
    """For values that go to other code, as `args` do. Nothing but their spelling says what they are."""
    return (schema.item_type(kind, list) or kind) in (Any, dict, list, tuple)


def escaped(text: str) -> str:
    """Return `text` such that no `${...}` in it is a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(saved: str) -> str:
    """Return the text that was `escaped`."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", saved)


def _open_list_items(tree: Any, key: str) -> None:
    """A key may go through a list by an item's number. A source that is only a path then becomes a mapping."""
    *names, _ = parts = key.split(".")
    for depth, (name, following) in enumerate(zip(names, parts[1:], strict=True), 1):
        place = ".".join(parts[:depth])
        if isinstance(found := OmegaConf.select(tree, place), ListConfig):
            if not following.isdecimal() or int(following) >= len(found):
                raise InputError(f"{key}: {place} is a list of {len(found)}. Name an item by its number, from 0")
        elif isinstance(found, str) and name.isdecimal() and parts[0] == "data":
            OmegaConf.update(tree, place, {"path": found}, merge=False)


def _parsed(text: str, kind: Any, key: str) -> Any:
    holds_more = (
        dataclasses.is_dataclass(kind) or kind is Any or schema.item_type(kind, list) or schema.item_type(kind, dict)
    )
    is_glob = str in schema.union_members(kind) and not text.rstrip().endswith(("]", "}"))  # as [ab].jsonl
    if holds_more and text.startswith(("[", "{")) and not is_glob:
        return parse_yaml(text, f"the override of {key}")
    if kind is Any and re.fullmatch(r"'.*'|\".*\"", text):
        return parse_yaml(text, f"the override of {key}")
    return None if text in ("", "null") else Unquoted(text)


def _check_references(tree: Any) -> None:
    leaves = {".".join(path): value for path, value in schema.leaves(tree).items()}
    holders = {key: value for key, value in leaves.items() if isinstance(value, str) and "${" in value}
    targets = [
        name for value in holders.values() for name in re.findall(r"(?<!\\)(?:\\\\)*\$\{(?=([^}]{0,200}))", value)
    ]
    short = {key for key, value in leaves.items() if key not in holders and len(str(value)) <= 4000}
    chained = [name for name in targets if name.strip() not in short and not name.startswith("oc.env:")]
    if len(targets) > MAX_REFERENCES or len(chained) > MAX_CHAINED:
        raise InputError(
            f"a config has at most {MAX_REFERENCES} references such as ${{model.name}}, of which at most {MAX_CHAINED} "
            "lead to anything but a plain value"
        )


def _filled_in(root: type, raw: Any) -> dict[str, Any]:
    """Return the tree with its references replaced by their values."""
    written = schema.leaves(raw)

    def value_of(path: tuple[str, ...], value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode()
        # The settings are still text at this point, and an untyped value needs the number that one stands for.
        target = re.fullmatch(r"\$\{([\w.]+)\}", str(written.get(path)))
        if target and isinstance(value, str) and _is_untyped(schema.find(root, path).kind):
            kinds = schema.union_members(schema.find(root, target[1].split(".")).kind)
            return scalar(value) if {int, float, bool} & {*kinds} else value
        return value

    values = OmegaConf.to_container(OmegaConf.create(raw), resolve=True, throw_on_missing=True)
    return checked(schema.map_leaves(values, value_of), "the config")


def _without_environment(root: type, raw: Any) -> Resolved:
    """Follow the references to environment variables through the config, without reading any variable."""
    held: list[str] = []

    def hold(match: re.Match[str]) -> str:
        if "oc.env" not in match[2]:
            return match[0]
        held.append(match[2])
        return f"{match[1][::2]}{_HELD}{len(held) - 1}{_HELD}"  # before a reference, two backslashes stand for one

    def restored(path: tuple[str, ...], value: Any) -> Any:
        if isinstance(value, str) and _HELD in value:
            value = re.sub(
                rf"(\\*){_HELD}(\d+){_HELD}", lambda match: 2 * match[1] + held[int(match[2])], escaped(value)
            )
            references[path] = value
        return value

    references: dict[tuple[str, ...], str] = {}
    masked = schema.map_leaves(raw, lambda _, value: _REFERENCE.sub(hold, value) if isinstance(value, str) else value)
    tree = _filled_in(root, masked)
    return Resolved(schema.map_leaves(tree, restored) if held else tree, references)


def overridden_keys(root: type, overrides: list[tuple[str, Any]]) -> set[str]:
    """Return the dotted keys that `overrides` set. A section is merged, so of that only the keys in its value count."""
    keys = set()
    for key, value in overrides:
        kind = schema.find(root, key.split(".")).kind
        value = _parsed(str(value), kind, key) if isinstance(value, _Typed) else value
        if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
            keys |= set(schema.flatten(value, f"{key}."))
        else:
            keys.add(key)
    return keys


def resolve(root: type, tree: dict[str, Any], overrides: list[tuple[str, Any]], *, environment: bool) -> Resolved:
    """Apply the overrides and fill in `${other.key}`. Without `environment`, `${oc.env:NAME}` stays as it is."""
    try:
        merged = OmegaConf.create(_escape(tree, root, []))
        for key, value in overrides:
            kind = schema.find(root, key.split(".")).kind
            value = _parsed(str(value), kind, key) if isinstance(value, _Typed) else value
            (value,) = checked({key: value}, "the overrides").values()
            _open_list_items(merged, key)
            OmegaConf.update(merged, key, _escape(value, root, key.split(".")), merge=dataclasses.is_dataclass(kind))
        _check_references(raw := OmegaConf.to_container(merged))
        resolved = _without_environment(root, raw)
        return resolved._replace(tree=_filled_in(root, raw)) if environment and resolved.references else resolved
    except RecursionError as error:
        raise InputError("the config has a ${...} that leads back to itself, or is nested too deeply") from error
    except OmegaConfBaseException as error:
        missing = "Missing mandatory value" in str(error)
        raise InputError(
            f"{error.full_key or 'the config'}: {'give it a value' if missing else first_line(error)}"
        ) from error
