"""Parses one file into records: JSON, CSV, plain text, Parquet or Arrow.

Text formats are parsed here and not by `datasets`, which guesses types and so changes text: it
reads "007" as 7, and "NA" as null. Rows are streamed, so memory does not grow with the file.
"""

import ast
import csv
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any, NamedTuple

from minirl.errors import InputError, first_line
from minirl.text import (
    MAX_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Struct,
    find_encoding,
    first_undecodable,
    normalise_name,
    open_text,
)

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")

# The encodings that no byte order mark confirms, so the user is told that they were guessed.
_GUESSED_ENCODINGS = {"cp1252": "Windows-1252", "utf-16-le": "UTF-16", "utf-16-be": "UTF-16"}


class Record(NamedTuple):
    """One row as its file holds it."""

    where: str  # the file and row, for messages
    values: dict[str, Any]
    notes: tuple[str, ...] = ()  # what the reader had to decide, to be counted and reported
    refusal: str | None = None  # why the row is not what it seems
    folder: Path = Path()  # to which the paths in it are relative
    among_images: bool = False  # other rows of its source have images


def format_of(path: Path) -> str:
    """Return the suffix that names a file's format, as `.csv` for `Rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path,
    names: Collection[str],
    encoding: str | None = None,
    detect: Callable[[Path], str] = find_encoding,
) -> Iterator[Record]:
    """Yield the rows of a file.

    `names` are the normalised column names by which a table's header, or a JSON row, is recognised.
    `detect` finds the encoding of a text file if none is given.
    """
    suffix = format_of(path)
    if suffix not in SUFFIXES:
        known = ", ".join(SUFFIXES)
        raise InputError(f"{path}: cannot tell the format. The name must end in one of {known}")
    try:
        if suffix in (".parquet", ".arrow"):
            yield from _read_columnar(path)
        elif encoding:
            yield from _read_text_file(path, names, encoding)
        else:
            yield from _read_as_guessed(path, names, detect(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _read_as_guessed(path: Path, names: Collection[str], encoding: str) -> Iterator[Record]:
    """Return a text file's rows, each with a note if the encoding is only a guess."""
    records = _read_text_file(path, names, encoding)
    if encoding not in _GUESSED_ENCODINGS:
        return records
    note = f"not UTF-8, read as {_GUESSED_ENCODINGS[encoding]}. data.encoding names another"
    return (record._replace(notes=(*record.notes, note)) for record in records)


def _read_text_file(path: Path, names: Collection[str], encoding: str) -> Iterator[Record]:
    suffix = format_of(path)
    try:
        if suffix in (".csv", ".tsv"):
            yield from _read_table(path, names, encoding)
        elif suffix == ".txt":
            yield from _read_lines(path, encoding)
        else:
            yield from _read_json(path, names, encoding)
    except UnicodeError as error:
        raise InputError(
            f"{path} cannot be read: {first_undecodable(path, encoding)}. Name its encoding in "
            f"data.encoding or, if it is a workbook, save it as CSV. {_renaming_advice(path)}"
        ) from error


def _renaming_advice(path: Path) -> str:
    suffix = format_of(path)
    return f"It is read as {suffix} because of its name, so rename it if it has another format"


# Plain text


def _read_lines(path: Path, encoding: str) -> Iterator[Record]:
    with open_text(path, encoding) as stream:
        for number, line in enumerate(_checked_lines(stream, path), 1):
            if line.strip():
                yield Record(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def _checked_lines(stream: IO[str], path: Path) -> Iterator[str]:
    """Yield a stream's lines. One that is too long is refused before all of it is in memory."""
    read_line = partial(stream.readline, MAX_CHARACTERS + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        if "\0" in line:
            cause = "a zero byte, so the file is damaged or is not text"
            raise InputError(f"{path}, line {number}: {cause}")
        if line != "\x1a":  # DOS's end-of-file mark
            yield line.removeprefix("\ufeff")


# CSV and TSV

_HEADER_WITHIN = 20  # rows
_DELIMITERS = ("\0", ",", ";", "\t", "|")  # no text holds the first, so it reads a single column
_MESSAGES_IN_CELL = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")


def parse_cell(cell: str) -> Any:
    """Return the value that a cell spells as JSON or as pandas writes it, or else the cell."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def _read_table(path: Path, names: Collection[str], encoding: str) -> Iterator[Record]:
    found = _find_header(path, names, encoding)
    if found is None:
        return
    header_line, delimiter, header = found

    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    notes = []
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        dialect["skipinitialspace"] = True
        notes.append("read without the spaces after delimiters, since the header has them too")

    header = [name.strip(' "') for name in header]
    normalised = [normalise_name(name) for name in header]
    for name, count in Counter(normalised).items():
        if name and count > 1:
            raise InputError(f"{path}, line {header_line}: the header names {name!r} twice")

    # Many programs write tab-separated text with no quoting at all.
    if delimiter == "\t" and not _parses(path, encoding, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
        notes.append("with quotes read as text, since the file does not use them to enclose cells")

    skip_notes = []
    for line, cells in _table_rows(path, encoding, dialect):
        if line == header_line:
            continue
        if line < header_line or _repeats_header(cells, normalised):
            skip_notes = ["after skipped lines (a title, or the header again)"]
            continue
        where = f"{path}, line {line}"
        yield Record(where, _name_cells(header, cells, where), (*notes, *skip_notes))
        skip_notes = []


def _table_rows(path: Path, encoding: str, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line's number and the cells of each row that is not blank."""
    with open_text(path, encoding) as stream:
        reader = csv.reader(_checked_lines(stream, path), **dialect)
        line = 1
        previous_limit = csv.field_size_limit(MAX_CHARACTERS)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            bad_quote = "a quote is not closed, or not doubled inside its cell"
            cause = TOO_LARGE if "limit" in str(error) else bad_quote
            raise InputError(f"{path}, line {line}: {cause}") from None
        finally:
            csv.field_size_limit(previous_limit)


def _find_header(path: Path, names: Collection[str], encoding: str) -> tuple[int, str, list[str]] | None:
    """Return the header's line, delimiter and cells, or None if the file is empty.

    A title may stand above it, and a file's name does not tell its delimiter. So the header is the
    early row that names the most known columns, under whichever delimiter makes it so.
    """
    candidates = []
    for delimiter in _DELIMITERS:
        dialect = {"delimiter": delimiter}
        for line, cells in islice(_table_rows(path, encoding, dialect), _HEADER_WITHIN):
            candidates.append((line, delimiter, cells))
    if not candidates:
        return None

    def known_columns(cells: list[str]) -> int:
        return len({normalise_name(cell.strip(' "')) for cell in cells}.intersection(names))

    candidates.sort(key=lambda candidate: candidate[0])  # of equally good rows, the earliest wins
    line, delimiter, header = max(candidates, key=lambda candidate: known_columns(candidate[2]))
    if not known_columns(header):
        raise InputError(
            f"{path}: no header in the first {_HEADER_WITHIN} rows names a known column; the first "
            f"is {header[0][:200]!r}. Add a header, or name your columns, as "
            "data.columns.prompt=question"
        )
    return line, delimiter, header


def _parses(path: Path, encoding: str, dialect: dict[str, Any]) -> bool:
    """Return whether the whole table can be read in this dialect."""
    try:
        for _ in _table_rows(path, encoding, dialect):
            pass
    except InputError:
        return False
    return True


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Return whether a row is the normalised `header` again, as in files joined end to end."""
    pairs = zip_longest(cells, header, fillvalue="")
    return all(normalise_name(cell) == name for cell, name in pairs)


def _name_cells(header: list[str], cells: list[str], where: str) -> dict[str, Any]:
    """Return a row's cells by their columns' names, with messages in a cell parsed."""
    # Spreadsheets leave empty columns after the last one that has a name.
    width = max(number for number, name in enumerate(header, 1) if name.strip())
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"{where}: the row has {len(cells)} cells and the header {width}. "
            "Text that holds the delimiter or a line break must be in double quotes"
        )
    values = {}
    for name, cell in zip(header, cells, strict=False):
        if name.strip():
            values[name] = parse_cell(cell) if _MESSAGES_IN_CELL.match(cell) else cell
    return values


# JSON and JSON Lines

_ROWS_ARE_ARRAYS = (
    "the file's rows are arrays, whose items have no names. Write each row as an object, as "
    '{"prompt": ..., "completion": ...} or {"messages": [...]}. '
    "A file that is one array of texts must end in .json"
)
_MAX_JSON = 12 * MAX_CHARACTERS  # as a file spells a row, where one character may be two escapes
# Files that were joined end to end keep their marks of start and end between values.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]")
# The start of an object that wraps the rows, as in `{"version": 1, "data": [`.
_SCALAR_FIELD = r'"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*'
_WRAPPER = re.compile(rf'\{{\s*(?:{_SCALAR_FIELD}){{0,100}}"([^"]*)"\s*:\s*\[(?=\s*\{{)')
_LIST_OF_OBJECTS = re.compile(r'"\s*:\s*\[\s*\{')
SEVERAL_LISTS = "the file has several lists of rows. Save the one to read in a file of its own"


def _read_json(path: Path, names: Collection[str], encoding: str) -> Iterator[Record]:
    with open_text(path, encoding) as stream:
        scanner = _JsonScanner(stream, path, names)
        for where, value in scanner.values():
            rows = _wrapped_rows(value, names)
            if rows is None:
                yield _json_record(where, value, scanner.array_is_line)
                continue
            for number, row in enumerate(rows, 1):
                yield _json_record(f"{path}, row {number}", row, scanner.array_is_line)
        if scanner.in_wrapper and _LIST_OF_OBJECTS.search(scanner.rest()):
            yield Record(str(path), {}, refusal=SEVERAL_LISTS)


def _wrapped_rows(value: Any, names: Collection[str]) -> list[Any] | None:
    """Return the rows in an object such as `{"data": [...]}`, or None for any other value."""

    def is_row(mapping: dict[str, Any]) -> bool:
        return any(normalise_name(key) in names for key in mapping)

    if not isinstance(value, dict) or is_row(value):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item]
    of_objects = [items for items in lists if isinstance(items[0], dict)]
    if len(of_objects) == 1 and is_row(of_objects[0][0]):
        return of_objects[0]
    return None


def _json_record(where: str, row: Any, array_is_line: bool) -> Record:
    """Return the record of a JSON value.

    In JSON Lines, a line such as `["2+2?", "4"]` or `[{"role": ...}, ...]` is meant as one row. Its
    items must not pass for rows of their own.
    """
    if isinstance(row, str):
        return Record(where, {"text": row}, refusal=_ROWS_ARE_ARRAYS if array_is_line else None)
    if not isinstance(row, dict):
        cause = f"a row must be a JSON object or a string, not {json.dumps(row)[:40]}"
        raise InputError(f"{where}: {_ROWS_ARE_ARRAYS if array_is_line else cause}")
    if array_is_line and ({"role", "content"} <= set(row) or {"from", "value"} <= set(row)):
        return Record(where, row, refusal=_ROWS_ARE_ARRAYS)
    return Record(where, row)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a dict. Left to itself, `json` keeps a repeated key's last value."""
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r} appears twice")
    return values


class _JsonScanner:
    """Reads a file's top-level values, and the items of its top-level arrays, one at a time.

    That covers JSON Lines, one large array, and either of them pretty-printed. Little more than one
    value is in memory at a time.
    """

    def __init__(self, stream: IO[str], path: Path, names: Collection[str]) -> None:
        self.stream = stream
        self.path = path
        self.names = names
        self.text = ""  # the part of the file that is in memory
        self.start = 0  # of the current value in `text`
        self.end = 0  # of what has been parsed in `text`
        self.line = 1  # the file's line at `start`
        self.row = 1
        self.in_array = False
        self.array_is_line = False  # the current array is one line of JSON Lines
        self.in_wrapper = False

    def values(self) -> Iterator[tuple[str, Any]]:
        """Yield the place and the value of each row."""
        decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
        while self._find_value():
            bracket = "]" if self.in_array else "["
            if self.text[self.start] == bracket:
                if self.in_wrapper:
                    return
                self._pass_bracket()
                continue
            try:
                value, self.end = decoder.raw_decode(self.text, self.start)
            except json.JSONDecodeError as error:
                self._recover(error)
                continue
            except RecursionError:
                raise InputError(f"{self._where()}: {TOO_DEEP}") from None
            except ValueError as error:
                raise InputError(f"{self._where()}: {first_line(error)}") from None
            yield self._where(), value
            self.row += 1
        if self.in_array:
            cause = "the file ends before its closing ], so it was cut short"
            raise InputError(f"{self.path}, row {self.row}: {cause}")

    def rest(self) -> str:
        """Return what follows the last row, up to the size of another."""
        return self.text[self.start :] + self.stream.read(MAX_CHARACTERS)

    def _where(self) -> str:
        if self.line == self.row:
            return f"{self.path}, row {self.row}"
        return f"{self.path}, row {self.row} (line {self.line})"

    def _hold(self, text: str) -> None:
        self.text = text
        self.start = 0
        self.end = 0

    def _find_value(self) -> bool:
        """Move to the next value or bracket, and return whether there is one."""
        while True:
            found = _NEXT_VALUE.search(self.text, self.end)
            if found:
                self.line += self.text.count("\n", self.start, found.start())
                self.start = found.start()
                return True
            self.line += self.text.count("\n", self.start)
            self._hold(self.stream.readline(MAX_CHARACTERS))
            if not self.text:
                return False

    def _pass_bracket(self) -> None:
        """Enter or leave a top-level array."""
        self.end = self.start + 1
        self.in_array = not self.in_array
        on_one_line = self.text.rstrip(" ,\n").endswith("]") or len(self.text) == MAX_CHARACTERS
        is_whole_file = self.row == 1 and format_of(self.path) == ".json"
        self.array_is_line = self.in_array and on_one_line and not is_whole_file

    def _recover(self, error: json.JSONDecodeError) -> None:
        """Read on if the value that failed to parse was only cut off, and otherwise raise."""
        # Within the last few characters, the fault may be half of a word, a number or an escape.
        cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
        held = len(self.text) - self.start
        if cut_off and held > _MAX_JSON:
            self._enter_wrapper()
            return
        if cut_off:
            # Doubling what is held keeps the time of all attempts linear in the value's length.
            more = self.stream.read(held) + self.stream.readline(MAX_CHARACTERS)
            if more:
                self._hold(self.text[self.start :] + more)
                return

        line = self.line + self.text.count("\n", self.start, error.pos)
        near = self.text[max(self.start, error.pos - 20) : error.pos + 20]
        message = f"{self._where()}: not valid JSON: {error.msg} on line {line}, near {near!r}"
        if self.row == 1:
            message += f". {_renaming_advice(self.path)}"
        raise InputError(message) from None

    def _enter_wrapper(self) -> None:
        """Step into a value that is too large for a row, if it is an object that wraps all rows."""
        is_first_value = self.row == 1 and not self.in_array
        wrapper = _WRAPPER.match(self.text, self.start) if is_first_value else None
        if not wrapper or normalise_name(wrapper[1]) in self.names:
            raise InputError(f"{self._where()}: {TOO_LARGE}") from None
        self.end = wrapper.end()
        self.in_array = True
        self.in_wrapper = True


# Parquet and Arrow

ARROW_BATCH = 256  # rows that are turned into Python objects at a time


def _read_columnar(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as stream:
            magic = stream.read(6)
            stream.seek(0)
            if format_of(path) == ".parquet":
                batches = pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20).iter_batches(
                    batch_size=ARROW_BATCH
                )
            elif magic == b"ARROW1":
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            yield from read_arrow_batches(batches, str(path))
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def read_arrow_batches(batches: Iterable[Any], name: str) -> Iterator[Record]:
    """Yield the rows of Arrow batches. `name` is their file's or their data set's."""
    import pyarrow as pa

    number = 0
    for batch in batches:
        row_type = pa.struct(batch.schema)
        is_nested = re.search(r"arrow\.json|.struct<", str(row_type))
        for start in range(0, len(batch), ARROW_BATCH):
            rows = batch.slice(start, ARROW_BATCH).to_pylist()
            if is_nested:
                rows = _decode_arrow(rows, pa.list_(row_type))
            for row in rows:
                number += 1
                yield Record(f"{name}, row {number}", row)


def _decode_arrow(rows: list[Any], rows_type: Any) -> list[Any]:
    """Return rows with their structs marked as such, and their JSON fields parsed.

    `datasets` stores values of mixed shape, such as messages with and without tool calls, as JSON.
    """
    import pyarrow as pa

    def decode(value: Any, arrow_type: Any) -> Any:
        if isinstance(value, dict) and pa.types.is_struct(arrow_type):
            return Struct({key: decode(value[key], arrow_type.field(key).type) for key in value})
        if isinstance(value, list) and hasattr(arrow_type, "value_type"):
            return [decode(item, arrow_type.value_type) for item in value]
        if value is not None and isinstance(arrow_type, pa.JsonType):
            return json.loads(value)
        return value

    return decode(rows, rows_type)
