"""From a tree of plain values to settings dataclasses, with one message for what is wrong.

The scalars arrive as the text that was typed. Each dataclass is translated into a pydantic type
that converts them, takes the spellings that people use, and checks the bounds. Of pydantic's many
errors, the most telling one is then put into words that name the key.
"""

import dataclasses
import difflib
import functools
import re
import typing
from decimal import Decimal
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, NotRequired, Union

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    Tag,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from minirl.config import schema
from minirl.config.parsing import NO_PATH, can_be_path
from minirl.config.schema import Rule
from minirl.errors import InputError

TYPO = 0.75  # how alike a mistyped key is to the one that was meant, by difflib
MAX_WHOLE = 10**15  # sums and products of a few such still fit the integers of numpy and torch

_DECIMAL: TypeAdapter = TypeAdapter(Annotated[Decimal, Field(gt=-1e308, lt=1e308)])
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")

# A union takes its first member that fits. `auto` and `null` would also fit `str`, so they come
# first. The members that are not listed follow in the order of their declaration.
_UNION_ORDER = {Literal: 0, NoneType: 1, dict: 2, list: 3}
# pydantic names a union's member in an error's location. With this name, it is told from a key.
_UNION_MEMBER = Tag("|")

_BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
}
# What other trainers call our keys.
_ALIASES = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "loss_type": "loss",
    "r": "rank",
}


def build(cls: Any, tree: dict[str, Any]) -> Any:
    """Return an instance of the dataclass `cls`, with the values in `tree`."""
    try:
        return TypeAdapter(_section_type(cls)).validate_python(tree)
    except ValidationError as failure:
        error = max(failure.errors(), key=_relevance)
        raise InputError(_message(cls, error)) from None


# From a declared type to a pydantic type


@functools.lru_cache(maxsize=64)  # building these is half the time of a load
def _section_type(cls: Any) -> Any:
    """Return a pydantic type that takes a mapping, and gives an instance of the dataclass `cls`."""
    hints = {}
    subsections: dict[str, None] = {}
    for name, (kind, rule, default) in schema.fields(cls).items():
        if default == "":  # a run saves its defaults too, so this key has to take empty text
            rule = dataclasses.replace(rule, text=True)
        hints[name] = _pydantic_type(kind, rule)
        if default is not dataclasses.MISSING:
            hints[name] = NotRequired[hints[name]]
        if dataclasses.is_dataclass(kind):
            subsections[name] = None

    def with_subsections(tree: Any) -> Any:
        # A section that is left out counts as empty, so the message names the key that it lacks.
        if isinstance(tree, dict | None):
            return subsections | (tree or {})
        return tree

    mapping = TypedDict(cls.__name__, hints)  # type: ignore[misc]
    return Annotated[
        with_config(extra="forbid")(mapping),
        BeforeValidator(with_subsections),
        AfterValidator(lambda values: cls(**values)),
    ]


def _pydantic_type(kind: Any, rule: Rule) -> Any:
    """Return `kind` with the rule's bounds, and with a converter for the spellings people use."""
    if dataclasses.is_dataclass(kind):
        return _section_type(typing.cast(Any, kind))
    if len(schema.union_members(kind)) > 1:
        return _union_type(kind, rule)
    if kind in (int, float):
        return _number_type(kind, rule)
    if kind is bool:
        return Annotated[StrictBool, BeforeValidator(_to_boolean)]
    if kind is str:
        return Annotated[str, BeforeValidator(partial(_to_text, rule=rule))]
    if kind is NoneType:
        return Annotated[NoneType, BeforeValidator(partial(_to_none, rule=rule))]

    origin = typing.get_origin(kind)
    item = (typing.get_args(kind) or [Any])[-1]
    if origin is Literal:
        return Annotated[kind, BeforeValidator(_to_keyword)]
    if origin is dict:
        entries = dict[str, _pydantic_type(item, rule)]  # type: ignore[misc, valid-type]
        return Annotated[entries, BeforeValidator(_to_mapping)]
    if origin is list or kind is list:
        items = list[_pydantic_type(item, rule)]  # type: ignore[misc, valid-type]
        return Annotated[items, BeforeValidator(_to_list)]
    return Any


def _union_type(kind: Any, rule: Rule) -> Any:
    def position(member: Any) -> int:
        return _UNION_ORDER.get(typing.get_origin(member) or member, len(_UNION_ORDER))

    members = sorted(schema.union_members(kind), key=position)
    if rule.path and str in members:  # one path stays text, and is not made a list of one
        members.sort(key=lambda member: typing.get_origin(member) is list)
    tagged = tuple(Annotated[_pydantic_type(member, rule), _UNION_MEMBER] for member in members)
    return Annotated[Union[tagged], Field(union_mode="left_to_right")]  # noqa: UP007


def _number_type(kind: Any, rule: Rule) -> Any:
    least = rule.least
    most = rule.most
    if kind is int and rule.below is None:
        least = -MAX_WHOLE if least is None else least
        most = MAX_WHOLE if most is None else most
    bounds = Field(ge=least, gt=rule.above, le=most, lt=rule.below)
    convert = _to_number if kind is float else _to_whole_number
    return Annotated[kind, bounds, BeforeValidator(convert)]


# Converters. A value that one does not know is passed on, for pydantic to refuse.


def _to_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _to_boolean(value: Any) -> Any:
    word = _to_keyword(str(value))
    if word in _TRUE:
        return True
    if word in _FALSE:
        return False
    return value


def _to_none(value: Any, *, rule: Rule) -> Any:
    if not rule.text and _to_keyword(value) in ("none", "null"):
        return None
    return value


def _to_number(value: Any) -> Decimal:
    """Return a number as a Decimal, which is exact and so tells whether `1e3` is whole."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    return _DECIMAL.validate_python(text)


def _to_whole_number(value: Any) -> int | str:
    number = _to_number(value)
    if number == number.to_integral_value():
        return int(number)
    # pydantic refuses text at once. On a Decimal such as 1e-99999999 it would spend minutes.
    return str(number)


def _to_text(value: Any, *, rule: Rule) -> Any:
    if value == "" and not rule.text:
        raise ValueError("it is empty")
    if rule.path and isinstance(value, str) and not can_be_path(value):
        raise ValueError(NO_PATH)
    return str(value) if type(value) is int else value


def _to_list(value: Any) -> Any:
    """Return null as an empty list, and a single value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list | dict) else [value]


def _to_mapping(value: Any) -> Any:
    """Return a mapping without its null entries, which are how an override takes one out."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        return value
    entries = {}
    for name, item in value.items():
        if item is not None:
            entries[name] = item
        elif re.search("[:=]", name):  # YAML reads `{a:b}` as the key `a:b` with no value
            advice = "Write `name: value`, with a space after the colon"
            raise ValueError(f"{name!r} has no value. {advice}")
    return entries


# From pydantic's errors to one message


def _relevance(error: Any) -> tuple[bool, int, str]:
    """Return a sort key by which the most telling error is the greatest.

    An unknown key explains a missing one. Of a union's members, the one that got furthest knows
    most, and one that failed on a bound had the right type.
    """
    return error["type"] == "extra_forbidden", len(error["loc"]), _broken_bound(error)


def _broken_bound(error: Any) -> str:
    """Return the bound that a value broke, as `at least 1`. For any other error it is empty."""
    for name, bound in error.get("ctx", {}).items():
        if name in _BOUND_WORDS:
            return f"{_BOUND_WORDS[name]} {bound:.15g}"
    return ""


def _message(cls: Any, error: Any) -> str:
    """Return the message for an error under the dataclass `cls`, with its place in a list."""
    message = _cause(cls, error)
    indices = [part for part in error["loc"][:-1] if isinstance(part, int)]
    if indices:
        message += f" (in item {indices[0]} of the list, counted from 0)"
    return message


def _cause(cls: Any, error: Any) -> str:
    """Return the key that an error is about, and what is wrong with it."""
    path = [part for part in error["loc"] if isinstance(part, str) and part != _UNION_MEMBER.tag]
    key = ".".join(path)
    kind, rule, _ = schema.find(cls, path)
    value = error["input"]

    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting. {_suggestion(cls, path)}"
    if error["type"] == "missing":
        return f"{key} is required. {rule.doc}"
    if raised := error.get("ctx", {}).get("error"):
        # A section's own check names its keys. A converter does not know them.
        return str(raised) if isinstance(raised, InputError) else f"{key}: {raised}"
    if dataclasses.is_dataclass(kind):
        names = ", ".join(schema.fields(kind))
        return f"{key} is a section with the keys {names}; it cannot be {value!r}"
    if bound := _broken_bound(error):
        return f"{key} must be {bound}, not {value}"

    if isinstance(error["loc"][-1], int):  # the list is right, and one of its items is not
        kind = schema.item_type(kind, list)
    message = f"{key} must be {_type_in_words(kind)}, not {_value_in_words(value)}"
    if key == "optimizer.warmup_steps":
        message += ". For a share of the steps, use optimizer.warmup_ratio"
    return message


def _type_in_words(kind: Any) -> str:
    """Return what a key takes, as `a whole number or auto`."""
    members = schema.union_members(kind)
    bare_types = [typing.get_origin(member) or member for member in members]
    words = [_TYPE_WORDS[bare] for bare in bare_types if bare in _TYPE_WORDS]
    words += schema.literals(kind)
    if NoneType in members:
        words.append("null")
    return " or ".join(words)


def _value_in_words(value: Any) -> str:
    if value in (None, "None"):  # `_to_number` has made text of it
        return "empty"
    return str(value) if isinstance(value, Decimal) else repr(value)


def _suggestion(cls: Any, path: list[str]) -> str:
    """Return a hint for an unknown key: a near one in its section, or its namesake in another."""
    *section, name = path
    kind = schema.find(cls, section).kind
    siblings = list(schema.fields(schema.entry_type(kind) or kind))

    def similar(cutoff: float) -> list[str]:
        matches = difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=cutoff)
        return [".".join([*section, match]) for match in matches]

    our_name = _ALIASES.get(name, name)
    elsewhere = [key for key, _ in schema.keys(cls) if key.rpartition(".")[2] == our_name]
    near = similar(TYPO) or elsewhere or similar(0.5)
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return f"The keys there are {', '.join(siblings)}."
