"""A row as a file holds it, and the limits on one."""

import contextlib
import gzip
import re
from functools import lru_cache, partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, Any

import chardet

from minirl.errors import InputError

_BLOCK = 2**16  # bytes
# What people save text as. Rarer code pages would only win by chance, on a few words.
_CANDIDATES = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "gb18030", "cp949", "big5hkscs", "euc_jis_2004", "cp874", "koi8-r", "cp866", "cp850", "mac-roman"),
]
_CLOSE = 0.55  # of the best confidence. A few Western words fit other code pages too, which are far less common
# Characters in UTF-8, whose bytes as Windows-1252 would be pairs such as "Ã¼". One stray byte can mislead chardet.
_SOME_UTF_8 = re.compile(rb"[\xc2-\xc5\xce-\xd1\xe2\xf0][\x80-\xbf]|(?:[\xc6-\xef][\x80-\xbf]{1,2}){2}")


def find_encoding(path: Path) -> str:
    """Return UTF-8, unless chardet finds UTF-16, UTF-32 or Windows-1252. It is shown the first text beyond ASCII."""
    with _opener(path)(path, "rb") as file:
        blocks = dropwhile(lambda block: block.isascii() and b"\0" not in block, iter(partial(file.read, _BLOCK), b""))
        sample = b"".join(islice(blocks, 4))
        ranked = chardet.detect_all(sample, ignore_threshold=True, compat_names=False, include_encodings=_CANDIDATES)
        if (best := ranked[0]["encoding"] or "utf-8").startswith("utf") or sample.isascii():
            return best if best.startswith(("utf-16", "utf-32")) else "utf-8"
        close = [each["encoding"] for each in ranked if each["confidence"] >= _CLOSE * ranked[0]["confidence"]]
        western = any(sample.decode(str(name), "replace") == sample.decode("cp1252", "ignore") for name in close)
        return "cp1252" if western and not any(map(_SOME_UTF_8.search, chain([sample], blocks))) else "utf-8"


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """Every kind of line ending is read as a newline."""
    return _opener(path)(path, "rt", encoding=encoding, errors=errors)


def first_undecodable(path: Path, encoding: str) -> str:
    """Return the place of the first byte that is no text, for a message."""
    line = 1
    with contextlib.suppress(UnicodeError), open_text(path, encoding, "surrogateescape") as file:
        for text in iter(partial(file.readline, _BLOCK), ""):
            if bad := re.search("[\udc80-\udcff]", text):
                return f"line {line} is not {encoding}: it has the byte {ord(bad[0]) - 0xDC00:#x}"
            line += text.endswith("\n")
    return f"it is not {encoding}"


def read_text(path: Path) -> str:
    encoding = find_encoding(path)
    try:
        with open_text(path, encoding) as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise UnicodeError(first_undecodable(path, encoding)) from error


def _opener(path: Path) -> Any:
    with path.open("rb") as file:
        return gzip.open if file.read(2) == b"\x1f\x8b" else open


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
    """A column's name without the differences that people do not mean: ` Preferred Output` is `preferred_output`."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip()).lower()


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
