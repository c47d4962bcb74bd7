"""Text as it comes from users' files, whether they hold data or a config.

The first part opens a text file in whichever encoding it was saved, gzipped or not. The second is
what holds for the values of a row, whatever the file's format: their names and their limits.
"""

import contextlib
import gzip
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, Any

import chardet

from minirl.errors import InputError

# Text files

_BLOCK = 2**16  # bytes that are read at a time
_SAMPLE_BLOCKS = 4  # how many of them chardet is shown
_GZIP_MAGIC = b"\x1f\x8b"

# What people save text as. Rarer code pages would only win by chance, on a few words.
_ENCODINGS = [
    *("utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "gb18030", "cp949", "big5hkscs", "euc_jis_2004"),
    *("cp874", "koi8-r", "cp866", "cp850", "mac-roman"),
]
# A guess is close if it has this share of the best one's confidence.
_CLOSE = 0.55
# Characters in UTF-8, whose bytes as Windows-1252 would be pairs such as "Ã¼".
_SOME_UTF_8 = re.compile(
    rb"[\xc2-\xc5\xce-\xd1\xe2\xf0][\x80-\xbf]"  # one of Latin, Greek, Cyrillic, a symbol, an emoji
    rb"|(?:[\xc6-\xef][\x80-\xbf]{1,2}){2}"  # or two in a row of any other script
)
# The error handler `surrogateescape` reads a byte that is no text as U+DC00 plus its value.
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def read_text(path: Path) -> str:
    """Return the text in a file, without a byte order mark. A `UnicodeError` names the bad line."""
    encoding = find_encoding(path)
    try:
        with open_text(path, encoding) as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise UnicodeError(first_undecodable(path, encoding)) from error


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """Return the file opened as text, in which every kind of line ending is read as a newline."""
    return _open(path, "rt", encoding=encoding, errors=errors)


def find_encoding(path: Path) -> str:
    """Return UTF-8, unless chardet finds the file to be UTF-16, UTF-32 or Windows-1252.

    A file in any other code page then fails to decode, and the user is asked to name its encoding.
    That is better than a wrong guess, which would train on garbled text.
    """
    with _open(path, "rb") as file:
        # ASCII fits nearly every encoding, so the sample begins where the file has something else.
        blocks = dropwhile(_is_plain_ascii, _blocks(file))
        sample = b"".join(islice(blocks, _SAMPLE_BLOCKS))
        guesses = chardet.detect_all(
            sample,
            ignore_threshold=True,
            compat_names=False,
            include_encodings=_ENCODINGS,
        )
        best = guesses[0]["encoding"] or "utf-8"
        if best.startswith(("utf-16", "utf-32")):
            return best
        if best.startswith("utf") or sample.isascii() or not _may_be_western(sample, guesses):
            return "utf-8"
        # One stray byte in UTF-8 can mislead chardet, so the rest of the file has a say too.
        has_utf_8 = any(_SOME_UTF_8.search(block) for block in chain([sample], blocks))
        return "utf-8" if has_utf_8 else "cp1252"


def first_undecodable(path: Path, encoding: str) -> str:
    """Return the place of the first byte that is no text in `encoding`, for a message."""
    line = 1
    with contextlib.suppress(UnicodeError), open_text(path, encoding, "surrogateescape") as file:
        while text := file.readline(_BLOCK):  # a very long line comes in pieces
            if bad := _ESCAPED_BYTE.search(text):
                byte = ord(bad[0]) - 0xDC00
                return f"line {line} is not {encoding}: it has the byte {byte:#x}"
            if text.endswith("\n"):
                line += 1
    return f"it is not {encoding}"


def _open(path: Path, mode: str, **options: str) -> Any:
    """Return the opened file, through gzip if its first bytes say so, whatever its name is."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_MAGIC
    opener: Any = gzip.open if is_gzipped else open
    return opener(path, mode, **options)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(_BLOCK):
        yield block


def _is_plain_ascii(block: bytes) -> bool:
    return block.isascii() and b"\0" not in block  # NULs are the sign of UTF-16 and UTF-32


def _may_be_western(sample: bytes, guesses: list[Any]) -> bool:
    """Return whether one of chardet's close guesses reads `sample` as Windows-1252 does.

    A few Western words fit other code pages as well, and those are far less common.
    """
    as_western = sample.decode("cp1252", "ignore")
    least = _CLOSE * guesses[0]["confidence"]
    close = [str(guess["encoding"]) for guess in guesses if guess["confidence"] >= least]
    return any(sample.decode(encoding, "replace") == as_western for encoding in close)


# The values of a row

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
MAX_TURNS = 1_000
TOO_LARGE = f"the row has more than {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"

_SURROGATE = re.compile("[\ud800-\udfff]")


class Struct(dict):
    """An object from an Arrow struct, in which a null cannot be told from a missing key."""


@lru_cache(maxsize=256)
def normalise_name(name: str) -> str:
    """Return a column's name without the differences that people do not mean.

    ` Preferred Output` becomes `preferred_output`.
    """
    name = name.replace("\ufeff", "").strip()
    return re.sub(r"[\s-]+", "_", name).lower()


def check_limits(value: Any) -> None:
    """Refuse a row that is too large or too deep to tokenise, or whose text is not Unicode."""
    size = 0
    level = [value]  # one level at a time, since recursion would overflow on a very deep row
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += 1 if item.startswith("data:image/") else len(item)  # an image has limits of its own
                if not item.isascii():
                    _check_unicode(item)
                continue
            size += 1
            if isinstance(item, dict):
                next_level += item.keys()
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        if size > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        if not next_level:
            return
        level = next_level
    raise InputError(TOO_DEEP)


def _check_unicode(text: str) -> None:
    if half := _SURROGATE.search(text):
        raise InputError(f"the text holds {half[0]!a}, half of a character that was cut in two")
