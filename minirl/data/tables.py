"""Reads CSV and TSV files, finding their header and delimiter."""

import ast
import csv
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any

from minirl.core.errors import InputError
from minirl.data.records import MAX_CHARACTERS, TOO_LARGE, Record, checked_lines, normalise_name

HEADER_WITHIN = 20  # rows
_MESSAGE_CELL = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")
_ONE_COLUMN = "\0"  # a delimiter that no text file holds


def read_table(reopen: Callable[[], IO[str]], path: Path, names: Collection[str]) -> Iterator[Record]:
    def rows(**dialect: Any) -> Iterator[tuple[int, list[str]]]:
        with reopen() as stream:
            reader = csv.reader(checked_lines(stream, path), **dialect)
            line, limit = 1, csv.field_size_limit(MAX_CHARACTERS)
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                cause = TOO_LARGE if "limit" in str(error) else "a quote is not closed, or not doubled inside its cell"
                raise InputError(f"{path}, line {line}: {cause}") from None
            finally:
                csv.field_size_limit(limit)

    # The header is the early row that names the most columns, under whichever delimiter makes it so.
    candidates = [
        (len({normalise_name(cell.strip(' "')) for cell in cells}.intersection(names)), line, delimiter, cells)
        for delimiter in (_ONE_COLUMN, ",", ";", "\t", "|")
        for line, cells in islice(rows(delimiter=delimiter), HEADER_WITHIN)
    ]
    if not candidates:
        return
    known, start, delimiter, header = max(candidates, key=lambda candidate: (candidate[0], -candidate[1]))
    if not known:
        raise InputError(
            f"{path}: no header in the first {HEADER_WITHIN} rows names a known column; the first is "
            f"{candidates[0][3][0][:200]!r}. Add a header, or name your columns, as data.columns.prompt=question"
        )
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    notes = []
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        dialect["skipinitialspace"] = True
        notes.append("read without the spaces after delimiters, since the header has them too")
    header = [name.strip(' "') for name in header]
    folded = [normalise_name(name) for name in header]
    if twice := [name for name, count in Counter(folded).items() if name and count > 1]:
        raise InputError(f"{path}, line {start}: the header names {twice[0]!r} twice")
    if delimiter == "\t":
        try:
            deque(rows(**dialect), maxlen=0)
        except InputError:  # many programs write tab-separated text with no quoting at all
            dialect["quoting"] = csv.QUOTE_NONE
            notes.append("with quotes read as text, since the file does not use them to enclose cells")

    skipped = False
    for line, cells in rows(**dialect):
        if line <= start or all(
            normalise_name(cell) == name for cell, name in zip_longest(cells, folded, fillvalue="")
        ):
            skipped |= line != start
            continue
        where, after = f"{path}, line {line}", ["after skipped lines (a title, or the header again)"] * skipped
        yield Record(where, _cells(header, cells, where), (*notes, *after))
        skipped = False


def _cells(header: list[str], cells: list[str], where: str) -> dict[str, Any]:
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"{where}: the row has {len(cells)} cells and the header {width}. "
            "Text that holds the delimiter or a line break must be in double quotes"
        )
    values = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    for name, cell in values.items():
        if _MESSAGE_CELL.match(cell):
            values[name] = _nested(cell)
    return values


def _nested(cell: str) -> Any:
    """Messages in a cell, as JSON or as pandas writes them. Text that only begins like them stays text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell
