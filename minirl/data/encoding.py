"""Opens a text file in whatever encoding and compression it was saved."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, Any

from minirl.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that Windows-1252 leaves undefined, and more accented letters in a row than its languages have.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{5}")


def open_text(path: Path, encoding: str) -> IO[str]:
    """The file's text, with every kind of line ending read as a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding)


def detect_encoding(path: Path) -> str:
    with _open_bytes(path) as stream:
        head = stream.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save it as CSV or JSON Lines")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return _single_byte_or_utf8(path)


def _single_byte_or_utf8(path: Path) -> str:
    """Reads the whole file, since one accent on the last line decides how the first is read."""
    utf8 = foreign = False
    line, bad_line = 1, 0
    with io.TextIOWrapper(_open_bytes(path), encoding="utf-8", errors="surrogateescape") as stream:
        while chunk := stream.read(1 << 20):
            if "\0" in chunk:
                line += chunk.count("\n", 0, chunk.index("\0"))
                raise InputError(f"{path}, line {line}: a zero byte, so the file is damaged or is not text")
            if not chunk.isascii():
                utf8 = utf8 or bool(re.search("[^\0-\x7f\udc80-\udcff]", chunk))
                if bad := re.search("[\udc80-\udcff]", chunk):
                    bad_line = bad_line or line + chunk.count("\n", 0, bad.start())
                    foreign = foreign or bool(_NOT_WESTERN.search(chunk.encode(errors="surrogateescape")))
            line += chunk.count("\n")
    if bad_line and (utf8 or foreign):
        cause = "mixes UTF-8 with another encoding" if utf8 else "is not UTF-8, UTF-16 or Windows-1252"
        raise InputError(f"{path}, line {bad_line}: the file {cause}. Save it as UTF-8")
    return "cp1252" if bad_line else "utf-8-sig"


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")
