"""`key=value` overrides and `${other.key}` references, through OmegaConf.

OmegaConf merges values and fills in references. It is kept from guessing types, and from seeing
references in free text such as a prompt template.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minirl import plugins
from minirl.config import schema
from minirl.config.parsing import Unquoted, checked, parse_yaml, scalar
from minirl.config.schema import KeyPath
from minirl.errors import InputError, first_line

Overrides = Iterable[str | tuple[str, Any]] | Mapping[str, Any]
Pairs = list[tuple[str, Any]]  # overrides as dotted keys with their values

MAX_REFERENCES = 200
# A reference that leads to a section, to another reference or to long text multiplies the work.
MAX_CHAINED = 10
_LONG_TEXT = 4000  # characters

_DOTTED_KEY = re.compile(r"[\w-]+(\.[\w-]+)*")
_TAKES_OBJECTS = re.compile(r"rewards\.[^.]+\.function|rollout\.(tools|environment|agent)")
_CURLY_QUOTES = ("\u201c", "\u2018")

# Both match only after an even number of backslashes, since an odd number escapes the `${`.
# The start of any reference, inner ones too. The group is what it names.
_REFERENCE_START = re.compile(r"(?<!\\)(?:\\\\)*\$\{(?=([^}]{0,200}))")
# An outermost reference. The groups are the backslashes before it, and the whole `${...}`.
_REFERENCE = re.compile(r"(?<!\\)((?:\\\\)*)(\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})")

# A reference that is not to be filled in is replaced by its number between two of these marks.
_MARK = "\ufdd2"  # a Unicode noncharacter
_PLACEHOLDER = re.compile(rf"(\\*){_MARK}(\d+){_MARK}")


class Resolved(NamedTuple):
    """A config with its overrides applied and its references filled in."""

    tree: dict[str, Any]
    # For each value that comes from the environment, the text that fetches it again.
    references: dict[KeyPath, str]
    # The dotted keys that the overrides set.
    overridden: set[str]


class _Unparsed(str):
    """The text after an override's `=`, which is parsed once its key's type is known."""


def as_pairs(overrides: Overrides) -> Pairs:
    """Return overrides as keys with their values, whether they are strings, pairs or a mapping."""
    if isinstance(overrides, Mapping):
        overrides = list(overrides.items())
    elif isinstance(overrides, str):
        overrides = [overrides]
    pairs = [item if isinstance(item, tuple) else _split(item) for item in overrides]
    checked(dict(pairs), "the overrides")
    return pairs


def resolve(root: type, tree: dict[str, Any], overrides: Pairs, *, environment: bool) -> Resolved:
    """Return `tree` with the overrides applied and each `${other.key}` filled in.

    `root` is the dataclass of the whole config. Without `environment`, `${oc.env:NAME}` stays.
    """
    try:
        merged = OmegaConf.create(_for_omegaconf(tree, root, []))
        overridden = set()
        for key, value in overrides:
            overridden |= _apply(merged, root, key, value)

        unresolved = OmegaConf.to_container(merged)
        _check_references(unresolved)
        tree, references = _filled_in_without_environment(root, unresolved)
        if environment and references:
            tree = _filled_in(root, unresolved)
        return Resolved(tree, references, overridden)
    except RecursionError as error:
        raise InputError("the config has a ${...} that leads back to itself, or is nested too deeply") from error
    except OmegaConfBaseException as error:
        is_missing = "Missing mandatory value" in str(error)  # OmegaConf's `???`
        cause = "give it a value" if is_missing else first_line(error)
        raise InputError(f"{error.full_key or 'the config'}: {cause}") from error


def escaped(text: str) -> str:
    """Return `text` such that no `${...}` in it is a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(saved: str) -> str:
    """Return the text that was `escaped`."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", saved)


# Overrides


def _split(override: str) -> tuple[str, str]:
    """Return the key and the value of `key=value` or `--key=value`."""
    key, equals, value = override.partition("=")
    key = key.strip().removeprefix("--")
    if not equals or not _DOTTED_KEY.fullmatch(key):
        raise InputError(f"an override looks like optimizer.lr=1e-5, with no spaces; this one is {override!r:.200}")
    return key, _Unparsed(value)


def _apply(merged: DictConfig, root: type, key: str, value: Any) -> set[str]:
    """Put one override into `merged`, and return the dotted keys that it sets.

    A section is merged with the one that is there. Any other value is replaced as a whole.
    """
    path = key.split(".")
    kind = schema.find(root, path).kind
    if isinstance(value, _Unparsed):
        value = _parse(str(value), kind, key)
    (value,) = checked({key: value}, "the overrides").values()

    is_section = is_dataclass(kind)
    _prepare_list_items(merged, key)
    OmegaConf.update(merged, key, _for_omegaconf(value, root, path), merge=is_section)
    if is_section and isinstance(value, Mapping):
        return set(schema.flatten(value, f"{key}."))
    return {key}


def _parse(text: str, kind: Any, key: str) -> Any:
    """Return an override's value. It is YAML only where the key's type has room for that.

    So `[INST] {question}` is a list for no key that takes only text.
    """
    is_container = schema.item_type(kind, list) or schema.item_type(kind, dict)
    takes_yaml = is_dataclass(kind) or kind is Any or is_container
    takes_text = str in schema.union_members(kind)
    may_be_glob = takes_text and not text.rstrip().endswith(("]", "}"))  # as [ab].jsonl is
    is_yaml = takes_yaml and text.startswith(("[", "{")) and not may_be_glob
    # Where no type is declared, quotes are the only way to say that `007` is text.
    is_quoted = kind is Any and re.fullmatch(r"'.*'|\".*\"", text)
    if is_yaml or is_quoted:
        return parse_yaml(text, f"the override of {key}")
    if text in ("", "null"):
        return None
    return Unquoted(text)


def _prepare_list_items(merged: DictConfig, key: str) -> None:
    """Make ready the list items that `key` goes through by their numbers.

    A source of data that is only a path becomes a mapping, so that it can take a further key.
    """
    path = key.split(".")
    for depth in range(1, len(path)):
        place = ".".join(path[:depth])
        found = OmegaConf.select(merged, place)
        if isinstance(found, ListConfig):
            index = path[depth]
            if not index.isdecimal() or int(index) >= len(found):
                raise InputError(f"{key}: {place} is a list of {len(found)}. Name an item by its number, from 0")
        elif isinstance(found, str) and path[depth - 1].isdecimal() and path[0] == "data":
            OmegaConf.update(merged, place, {"path": found}, merge=False)


# Values as OmegaConf can hold them


def _for_omegaconf(value: Any, root: type, path: list[str]) -> Any:
    """Return the value at `path` in the plain types that OmegaConf holds.

    Free text becomes bytes, in which OmegaConf sees no `${...}`. `_filled_in` decodes it again.
    """
    if isinstance(value, Mapping):
        section = {}
        for name, item in value.items():
            section[str(name)] = _for_omegaconf(item, root, [*path, str(name)])
        return section
    if isinstance(value, list | tuple):
        return [_for_omegaconf(item, root, path) for item in value]

    kind, rule, _ = schema.find(root, path)
    if isinstance(value, Unquoted):
        value = scalar(value) if _is_untyped(kind) else str(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)

    if callable(value):
        return _object_by_name(value, path)
    if isinstance(value, str):
        if rule.text:
            return value.encode()
        if value.startswith(_CURLY_QUOTES):
            key = ".".join(path)
            raise InputError(f"{key} is in curly quotes: {value}. Use straight quotes, or none")
        return value
    if value is None or type(value) in (bool, int, float):
        return value
    return str(value)


def _object_by_name(value: Any, path: list[str]) -> Any:
    """Return the setting that stands for a function or a class that was passed from Python."""
    key = ".".join(path)
    if path[0] == "rewards" and len(path) == 2:
        return {"function": plugins.reference_to(value)}
    if _TAKES_OBJECTS.fullmatch(key):
        return plugins.reference_to(value)
    raise InputError(f"{key} must be given by name, as in file.py:function, so that the run can be resumed")


def _is_untyped(kind: Any) -> bool:
    """Return whether only its spelling says what a value of this type is, as inside `args`."""
    item = schema.item_type(kind, list) or kind
    return item in (Any, dict, list, tuple)


# References


def _check_references(tree: Any) -> None:
    """Refuse a config with so many references that filling them in could take for ever."""
    targets = []
    plain_keys = set()
    for path, value in schema.leaves(tree).items():
        if isinstance(value, str) and "${" in value:
            targets += _REFERENCE_START.findall(value)
        elif len(str(value)) <= _LONG_TEXT:
            plain_keys.add(".".join(path))

    in_config = [target for target in targets if not target.startswith("oc.env:")]
    chained = [target for target in in_config if target.strip() not in plain_keys]
    if len(targets) > MAX_REFERENCES or len(chained) > MAX_CHAINED:
        raise InputError(
            f"a config has at most {MAX_REFERENCES} references such as ${{model.name}}, "
            f"of which at most {MAX_CHAINED} lead to anything but a plain value"
        )


def _filled_in(root: type, unresolved: Any) -> dict[str, Any]:
    """Return the tree with its references replaced by their values, and its free text decoded."""
    written = schema.leaves(unresolved)

    def finished(path: KeyPath, value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode()
        # Settings are still text at this point. Validation converts those that have a type, but an
        # untyped value such as `args: {n: ${seed}}` must take the type of the key that it names.
        target = re.fullmatch(r"\$\{([\w.]+)\}", str(written.get(path)))
        if target and isinstance(value, str) and _is_untyped(schema.find(root, path).kind):
            target_kind = schema.find(root, target[1].split(".")).kind
            if any(member in (int, float, bool) for member in schema.union_members(target_kind)):
                return scalar(value)
        return value

    config = OmegaConf.create(unresolved)
    values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return checked(schema.map_leaves(values, finished), "the config")


def _filled_in_without_environment(root: type, unresolved: Any) -> tuple[Any, dict[KeyPath, str]]:
    """Return the tree with all references filled in but `${oc.env:...}`, and the values with those.

    A placeholder stands in for each of them while OmegaConf works. That finds every value that a
    variable reaches, also by way of other keys, without reading any variable.
    """
    held: list[str] = []
    references: dict[KeyPath, str] = {}

    def to_placeholder(match: re.Match[str]) -> str:
        backslashes, reference = match.groups()
        if "oc.env" not in reference:
            return match[0]
        held.append(reference)
        # Before a reference, two backslashes stand for one. Before a placeholder they would not.
        return f"{backslashes[::2]}{_MARK}{len(held) - 1}{_MARK}"

    def from_placeholder(match: re.Match[str]) -> str:
        backslashes, number = match.groups()
        return 2 * backslashes + held[int(number)]

    def hide(_: KeyPath, value: Any) -> Any:
        return _REFERENCE.sub(to_placeholder, value) if isinstance(value, str) else value

    def restore(path: KeyPath, value: Any) -> Any:
        if isinstance(value, str) and _MARK in value:
            references[path] = _PLACEHOLDER.sub(from_placeholder, escaped(value))
            return references[path]
        return value

    tree = _filled_in(root, schema.map_leaves(unresolved, hide))
    if held:
        tree = schema.map_leaves(tree, restore)
    return tree, references
