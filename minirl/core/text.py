"""Text files, in any of the encodings that the manual lists, gzipped or not."""

import gzip
from pathlib import Path
from typing import IO, Any

import charset_normalizer

# With ASCII among them, charset-normalizer takes clean UTF-8 at once, before another reading can outscore it.
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def find_encoding(path: Path) -> str:
    """The whole file must decode. Only its start is scored, since a sample that begins inside a word looks broken."""
    with _opener(path)(path, "rb") as file:
        match = charset_normalizer.from_fp(
            file, steps=1, chunk_size=4096, cp_isolation=ENCODINGS, preemptive_behaviour=False
        ).best()
    if match is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it mixes several encodings")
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
