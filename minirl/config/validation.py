"""From a tree of plain values to settings dataclasses through pydantic, with one message for what is wrong.

A scalar stays the text that was typed until its key's type says what it is. YAML's own guesses would turn `no` into
false, `007` into 7 and `12:30` into 750.
"""

import dataclasses
import difflib
import re
import types
import typing
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, Union

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, Tag, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from minirl.config import schema
from minirl.config.parsing import NO_PATH, can_be_path
from minirl.config.schema import Rule
from minirl.errors import InputError

MAX_WHOLE = 10**15  # sums and products of a few such still fit the integers of numpy and torch
_DECIMAL: TypeAdapter = TypeAdapter(Annotated[Decimal, Field(gt=-1e308, lt=1e308)])
_MEMBER = Tag("|")  # what stands for a union's member in an error's location
_UNION_ORDER = {Literal: 0, types.NoneType: 1, dict: 2, list: 3}  # and then the others, as they are declared
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
}
# What other trainers call our keys.
_ALIASES = {"learning_rate": "lr", "max_steps": "steps", "num_train_epochs": "epochs", "loss_type": "loss", "r": "rank"}


def build(cls: Any, tree: dict[str, Any]) -> Any:
    """An instance of the dataclass `cls`."""
    try:
        return TypeAdapter(_section(cls)).validate_python(tree)
    except ValidationError as failure:
        # An unknown key explains a missing one, and of a union's members the one that got furthest knows most.
        error = max(failure.errors(), key=lambda e: (e["type"] == "extra_forbidden", len(e["loc"]), _bound(e)))
        raise InputError(_message(cls, error)) from None


def _section(cls: Any) -> Any:
    keys = schema.fields(cls)
    # A run saves its defaults too, so text that is empty by default has to be taken.
    rules = {name: dataclasses.replace(key.rule, text=key.rule.text or key.default == "") for name, key in keys.items()}
    hints = {name: _annotation(key.kind, rules[name]) for name, key in keys.items()}
    hints |= {name: NotRequired[hints[name]] for name, key in keys.items() if key.default is not dataclasses.MISSING}
    inner = {name: None for name, key in keys.items() if dataclasses.is_dataclass(key.kind)}
    return Annotated[
        with_config(extra="forbid")(TypedDict(cls.__name__, hints)),  # type: ignore[operator]
        BeforeValidator(lambda tree: inner | (tree or {}) if isinstance(tree, dict | None) else tree),
        AfterValidator(lambda values: cls(**values)),
    ]


def _annotation(kind: Any, rule: Rule) -> Any:
    """`kind`, with the rule's bounds and the spellings that people use."""
    members = schema.union_members(kind)
    origin, item = typing.get_origin(kind), (typing.get_args(kind) or [Any])[-1]
    if dataclasses.is_dataclass(kind):
        return _section(kind)
    if len(members) > 1:
        ordered = sorted(members, key=lambda k: _UNION_ORDER.get(typing.get_origin(k) or k, len(_UNION_ORDER)))
        if rule.path and str in members:  # one path stays text, and is not made a list of one
            ordered.sort(key=lambda k: typing.get_origin(k) is list)
        union = Union[tuple(Annotated[_annotation(k, rule), _MEMBER] for k in ordered)]  # type: ignore[valid-type]  # noqa: UP007
        return Annotated[union, Field(union_mode="left_to_right")]
    if origin is dict:
        return Annotated[dict[str, _annotation(item, rule)], BeforeValidator(_entries)]  # type: ignore[misc]
    if kind in (int, float):
        bound = MAX_WHOLE if kind is int and rule.below is None else None
        least = bound and -bound if rule.least is None else rule.least
        most = bound if rule.most is None else rule.most
        number = BeforeValidator(_number if kind is float else lambda value: _whole_number(_number(value)))
        return Annotated[kind, Field(ge=least, gt=rule.above, le=most, lt=rule.below), number]
    if kind is bool:
        return Annotated[StrictBool, BeforeValidator(lambda value: _BOOLEANS.get(_keyword(str(value)), value))]
    if origin is list:
        kind = list[_annotation(item, rule)]  # type: ignore[misc]
    spellings = {
        Literal: _keyword,
        types.NoneType: lambda value: None if _keyword(value) in ("none", "null") and not rule.text else value,
        str: lambda value: _text(value, rule),
        list: lambda value: value if isinstance(value, list | dict) else [] if value is None else [value],
    }
    spelling = spellings.get(origin or kind)
    return Annotated[kind, BeforeValidator(spelling)] if spelling else Any


def _keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _number(value: Any) -> Decimal:
    return _DECIMAL.validate_python(str(value).strip().replace("\N{MINUS SIGN}", "-"))


def _whole_number(number: Decimal) -> int | str:
    """Text where it is not whole. Left to pydantic, an exponent such as that of 1e-99999999 takes minutes."""
    return int(number) if number == number.to_integral_value() else str(number)


def _text(value: Any, rule: Rule) -> Any:
    if value == "" and not rule.text:
        raise ValueError("it is empty")
    if rule.path and isinstance(value, str) and not can_be_path(value):
        raise ValueError(NO_PATH)
    return str(value) if type(value) is int else value


def _entries(value: Any) -> Any:
    """An empty entry is how an override takes one out."""
    if not isinstance(value, dict):
        return {} if value is None else value
    if glued := [name for name, item in value.items() if item is None and re.search("[:=]", name)]:
        raise ValueError(f"{glued[0]!r} has no value. Write `name: value`, with a space after the colon")
    return {name: item for name, item in value.items() if item is not None}


def _bound(error: Any) -> str:
    return "".join(f"{_BOUNDS[name]} {bound:.15g}" for name, bound in error.get("ctx", {}).items() if name in _BOUNDS)


def _message(cls: Any, error: Any) -> str:
    places = [name for name in error["loc"][:-1] if isinstance(name, int)]
    return _cause(cls, error) + "".join(f" (in item {place} of the list, counted from 0)" for place in places[:1])


def _cause(cls: Any, error: Any) -> str:
    path = [name for name in error["loc"] if isinstance(name, str) and name != _MEMBER.tag]
    key, (kind, rule, _), value = ".".join(path), schema.find(cls, path), error["input"]
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting. {_suggestion(cls, path)}"
    if error["type"] == "missing":
        return f"{key} is required. {rule.doc}"
    if cause := error.get("ctx", {}).get("error"):
        return str(cause) if isinstance(cause, InputError) else f"{key}: {cause}"
    if dataclasses.is_dataclass(kind):
        return f"{key} is a section with the keys {', '.join(schema.fields(kind))}; it cannot be {value!r}"
    if _bound(error):
        return f"{key} must be {_bound(error)}, not {value}"
    kind = schema.item_type(kind, list) if isinstance(error["loc"][-1], int) else kind
    wanted = [_NAMES[k] for m in schema.union_members(kind) if (k := typing.get_origin(m) or m) in _NAMES]
    wanted += schema.literals(kind) + ["null"] * (types.NoneType in schema.union_members(kind))
    shown = "empty" if value in (None, "None") else str(value) if isinstance(value, Decimal) else repr(value)
    advice = ". For a share of the steps, use optimizer.warmup_ratio" * (key == "optimizer.warmup_steps")
    return f"{key} must be {' or '.join(wanted)}, not {shown}{advice}"


def _suggestion(cls: Any, path: list[str]) -> str:
    """The nearest key in the same section, or else one of the same name in another."""
    *section, name = path
    kind = schema.find(cls, section).kind
    siblings = list(schema.fields(schema.entry_type(kind) or kind))

    def similar(cutoff: float) -> list[str]:
        return [".".join([*section, match]) for match in difflib.get_close_matches(name.lower(), siblings, 1, cutoff)]

    elsewhere = [key for key, _ in schema.keys(cls) if key.rpartition(".")[2] == _ALIASES.get(name, name)]
    near = similar(0.75) or elsewhere or similar(0.5)
    return f"Did you mean {' or '.join(near)}?" if near else f"The keys there are {', '.join(siblings)}."
