"""A row as a file holds it, and the limits on one."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from minirl.core.errors import InputError

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
MAX_TURNS = 1_000
TOO_LARGE = f"the row has more than {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"

_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    where: str  # the file and row, for messages
    values: dict[str, Any]
    notes: tuple[str, ...] = ()  # what the reader had to decide, to be counted and reported
    refusal: str | None = None  # why the row is not what it seems


class Struct(dict):
    """An object from an Arrow struct, in which a null cannot be told from a missing key."""


@lru_cache(maxsize=256)
def normalise_name(name: str) -> str:
    """A column's name without the differences that people do not mean: ` Preferred Output` is `preferred_output`."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip()).lower()


def checked_lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: a zero byte, so the file is damaged or is not text")
        if line != "\x1a":  # DOS's end-of-file mark
            yield line.removeprefix("\ufeff")


def check_limits(value: Any) -> None:
    """Refuses a row that is too large or too deep to tokenise, or whose text is not Unicode."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str) else 1
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
            elif isinstance(item, str) and not item.isascii() and (half := _SURROGATE.search(item)):
                raise InputError(f"the text holds {half[0]!a}, half of a character that was cut in two")
        if size > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        if not below:
            return
        level = below
    raise InputError(TOO_DEEP)
