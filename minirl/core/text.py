"""Text files, in any of the encodings that the manual lists, gzipped or not."""

import gzip
import math
from pathlib import Path
from typing import IO, Any

import charset_normalizer

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def find_encoding(path: Path) -> str:
    with _opener(path)(path, "rb") as file:
        data = file.read()
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # The library ranks by likeness to prose, and code or formulas in valid UTF-8 can lose by that measure.
    match = max(matches, key=lambda match: match.encoding == "utf_8" and b"\0" not in data, default=None)
    if match is None or (match.encoding == "cp1252" and match.chaos >= 1):
        raise UnicodeError("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    return match.encoding


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every kind of line ending is read as a newline."""
    return _opener(path)(path, "rt", encoding=encoding)


def read_text(path: Path) -> str:
    with open_text(path, find_encoding(path)) as file:
        return file.read().removeprefix("\ufeff")


def _opener(path: Path) -> Any:
    with path.open("rb") as file:
        return gzip.open if file.read(2) == b"\x1f\x8b" else open
