"""Between trees of plain values and settings dataclasses.

A scalar stays the text that was typed until its field's type says what it is. YAML's own guesses would turn `no`
into false, `007` into 7 and `12:30` into 750.
"""

import dataclasses
import difflib
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, NamedTuple

from minirl.errors import InputError
from minirl.settings import Rule

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Field(NamedTuple):
    kind: Any
    rule: Rule
    default: Any  # dataclasses.MISSING if it is required


def fields(cls: Any) -> dict[str, Field]:
    hints = typing.get_type_hints(cls)
    return {
        f.name: Field(
            hints[f.name],
            f.metadata.get("rule", Rule()),
            f.default if f.default_factory is dataclasses.MISSING else f.default_factory(),
        )
        for f in dataclasses.fields(cls)
    }


def choices(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def words(kind: Any) -> list[str]:
    """The literal values that `kind` allows."""
    return [
        word for option in choices(kind) if typing.get_origin(option) is Literal for word in typing.get_args(option)
    ]


def member(kind: Any, origin: type) -> Any:
    """The type of the values in `kind`, if it can be a list or dict as `origin` says."""
    return next((typing.get_args(k)[-1] for k in choices(kind) if typing.get_origin(k) is origin), None)


def keys(cls: Any, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Every key under a dataclass, dotted."""
    for name, field in fields(cls).items():
        if dataclasses.is_dataclass(field.kind):
            yield from keys(field.kind, f"{prefix}{name}.")
        elif dataclasses.is_dataclass(inner := member(field.kind, dict)):
            yield from keys(inner, f"{prefix}{name}.NAME.")
        else:
            yield prefix + name, field


def unknown(key: str, siblings: list[str], known: list[str]) -> InputError:
    """Suggests the nearest key in the same section, or else one of the same name in another."""
    section, dot, name = key.rpartition(".")
    near = [section + dot + match for match in difflib.get_close_matches(name.lower(), siblings, 1, 0.75)]
    near = near or [k for k in known if k.rpartition(".")[2] == _ELSEWHERE.get(name, name)]
    near = near or [section + dot + match for match in difflib.get_close_matches(name.lower(), siblings, 1, 0.5)]
    hint = f"Did you mean {' or '.join(near)}?" if near else f"The keys there are {', '.join(siblings)}."
    return InputError(f"{key} is not a setting. {hint}")


# What other trainers call our keys.
_ELSEWHERE = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "loss_type": "loss",
    "r": "rank",
}


def build(cls: Any, tree: Any, key: str = "", known: list[str] | None = None) -> Any:
    """An instance of the dataclass `cls`, from the plain values in `tree`."""
    known = [name for name, _ in keys(cls, key and f"{key}.")] if known is None else known
    tree = {} if tree is None else tree
    if not isinstance(tree, Mapping):
        raise InputError(f"{key} is a section with the keys {', '.join(fields(cls))}; it cannot be {tree!r}")
    prefix, values = key and f"{key}.", {}
    for name in tree:
        if name not in fields(cls):
            raise unknown(f"{prefix}{name}", list(fields(cls)), known)
    for name, field in fields(cls).items():
        if name in tree or dataclasses.is_dataclass(field.kind):
            values[name] = _convert(field.kind, field.rule, tree.get(name), prefix + name, known)
        elif field.default is dataclasses.MISSING:
            raise InputError(f"{prefix}{name} is required. {field.rule.doc}")
    return cls(**values)


def _convert(kind: Any, rule: Rule, value: Any, key: str, known: list[str]) -> Any:
    if dataclasses.is_dataclass(kind):
        return build(kind, value, key, known)
    if kind is Any:
        return _guess(value)
    options = choices(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if word in words(kind):
        return word
    if types.NoneType in options and (value is None or (word in ("none", "null") and not rule.text)):
        return None
    if (inner := member(kind, dict)) and (isinstance(value, Mapping) or (value is None and len(options) == 1)):
        if glued := [name for name, item in (value or {}).items() if item is None and re.search("[:=]", name)]:
            raise InputError(f"{key}: {glued[0]!r} has no value. Write `name: value`, with a space after the colon")
        # An empty entry is how an override takes one out.
        return {
            str(k): _convert(inner, rule, v, f"{key}.{k}", known) for k, v in (value or {}).items() if v is not None
        }
    if (inner := member(kind, list)) and not isinstance(value, Mapping):
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [_convert(inner, rule, item, key, known) for item in items]
    for option in options:
        if option in _SCALARS and (scalar := _SCALARS[option](value)) is not None:
            if option in (int, float):
                _check_bounds(scalar, rule, key)
            if scalar == "" and not rule.text:
                raise InputError(f"{key} is empty")
            return scalar
    wanted = [_NAMES[typing.get_origin(o) or o] for o in options if typing.get_origin(o) is not Literal] + words(kind)
    raise InputError(f"{key} must be {' or '.join(wanted)}, not {'empty' if value is None else repr(value)}")


def _decimal(value: Any) -> Decimal | None:
    try:
        number = Decimal(str(value).strip().replace("\N{MINUS SIGN}", "-"))
    except InvalidOperation:
        return None
    return number if number.is_finite() and math.isfinite(number) else None


def _integer(value: Any) -> int | None:
    number = _decimal(value)
    return int(number) if number is not None and number == number.to_integral_value() else None


def _real(value: Any) -> float | None:
    return None if (number := _decimal(value)) is None else float(number)


def _text(value: Any) -> str | None:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, str) or type(value) is int else None


_SCALARS: dict[type, Callable[[Any], Any]] = {
    bool: lambda value: _BOOLEANS.get(str(value).strip().lower()),
    int: _integer,
    float: _real,
    str: _text,
}
_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
    types.NoneType: "null",
}


def _guess(value: Any) -> Any:
    """For values that go to another library, where no field says what they are."""
    if isinstance(value, Mapping):
        return {name: _guess(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_guess(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if (number := _real(value)) is None:
        return value
    return int(number) if value.lstrip("-").isdigit() else number


def _check_bounds(value: Any, rule: Rule, key: str) -> None:
    for bound, words, holds in (
        (rule.least, "at least", lambda bound: value >= bound),
        (rule.above, "above", lambda bound: value > bound),
        (rule.most, "at most", lambda bound: value <= bound),
        (rule.below, "below", lambda bound: value < bound),
    ):
        if bound is not None and not holds(bound):
            raise InputError(f"{key} must be {words} {bound}, not {value}")


def unbuild(settings: Any, leaf: Callable[[Any, Rule], Any], rule: Rule | None = None) -> Any:
    """The tree of a dataclass instance, with `leaf` applied to each key's value."""
    if dataclasses.is_dataclass(settings):
        return {name: unbuild(getattr(settings, name), leaf, f.rule) for name, f in fields(type(settings)).items()}
    if isinstance(settings, dict) and any(map(dataclasses.is_dataclass, settings.values())):
        return {name: unbuild(item, leaf) for name, item in settings.items()}
    return leaf(settings, rule or Rule())


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
