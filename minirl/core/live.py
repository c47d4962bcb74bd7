"""Functions and classes that a caller passed as objects, under references that a config can hold."""

import uuid
from collections.abc import Callable
from typing import Any

from minirl.core.errors import InputError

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
