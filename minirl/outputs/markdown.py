"""A user's text inside Markdown, where it must stay text."""

import re

from minirl.core import console


def _one_line(text: object) -> str:
    return re.sub(r"[\n\u2028\u2029]", lambda match: ascii(match[0])[1:-1], console.escaped(str(text)))


def escaped(text: object) -> str:
    """An underscore inside a word starts no emphasis. Addresses would become links."""
    return re.sub(
        r"[\\|*<>\[\]`&~$#]|@(?!\d+\b)|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _one_line(text)
    )


def code(text: object) -> str:
    line = _one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}"
