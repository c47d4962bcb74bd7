"""Reads one file into records. Text formats are parsed here because `datasets` guesses types and so changes text."""

import ast
import csv
import json
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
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


class Record(NamedTuple):
    where: str  # the file and row, for messages
    values: dict[str, Any]
    notes: tuple[str, ...] = ()  # what the reader had to decide, to be counted and reported
    refusal: str | None = None  # why the row is not what it seems


def checked_lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: a zero byte, so the file is damaged or is not text")
        if line != "\x1a":  # DOS's end-of-file mark
            yield line.removeprefix("\ufeff")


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


SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")

_GUESSES = {"cp1252": "Windows-1252", "utf-16-le": "UTF-16", "utf-16-be": "UTF-16"}  # no byte order mark confirms these
_ARRAYS = (
    "the file's rows are arrays, whose items have no names. Write each row as an object, as "
    '{"prompt": ..., "completion": ...} or {"messages": [...]}. A file that is one array of texts must end in .json'
)
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]")  # files joined end to end keep their marks of start and end

_MAX_JSON = 12 * MAX_CHARACTERS  # as a file spells a row, where one character may be two escapes
_SCALAR_FIELD = r'"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*'
_WRAPPER = re.compile(rf'\{{\s*(?:{_SCALAR_FIELD}){{0,100}}"([^"]*)"\s*:\s*\[(?=\s*\{{)')  # {"version": 1, "data": [


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(
    path: Path, names: Collection[str], encoding: str | None = None, detect: Callable[[Path], str] = find_encoding
) -> Iterator[Record]:
    """The file's rows. `names` are the folded column names by which a table's header is recognised."""
    suffix = format_of(path)
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: cannot tell the format. The name must end in one of {', '.join(SUFFIXES)}")
    try:
        if suffix in (".parquet", ".arrow"):
            yield from _columnar(path)
            return
        found = encoding or detect(path)
        guess = None if encoding else _GUESSES.get(found)
        notes = (f"not UTF-8, read as {guess}. data.encoding names another",) if guess else ()
        reopen = partial(open_text, path, found)
        with reopen() as stream:
            if suffix == ".txt":
                records = _text(stream, path)
            elif suffix in (".csv", ".tsv"):
                records = read_table(reopen, path, names)
            else:
                records = _json(stream, path, names)
            for record in records:
                yield record._replace(notes=record.notes + notes)
    except UnicodeError as error:
        advice = "Name its encoding in data.encoding or, if it is a workbook, save it as CSV. " + _misnamed(path)
        raise InputError(f"{path} cannot be read: {first_undecodable(path, found)}. {advice}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _misnamed(path: Path) -> str:
    return f"It is read as {format_of(path)} because of its name, so rename it if it has another format"


def numbered(batches: Iterable[Any], name: object) -> Iterator[Record]:
    """The rows of Arrow batches."""
    import pyarrow as pa

    def decoded(value: Any, type: Any) -> Any:
        # `datasets` stores values of mixed shape, such as messages with and without tool calls, as JSON strings.
        if isinstance(value, dict) and pa.types.is_struct(type):
            return Struct({key: decoded(item, type.field(key).type) for key, item in value.items()})
        if isinstance(value, list) and hasattr(type, "value_type"):
            return [decoded(item, type.value_type) for item in value]
        return json.loads(value) if value is not None and isinstance(type, pa.JsonType) else value

    def rows(batch: Any) -> list[dict[str, Any]]:
        type = pa.struct(batch.schema)
        nested = re.search(r"arrow\.json|.struct<", str(type))
        return decoded(batch.to_pylist(), pa.list_(type)) if nested else batch.to_pylist()

    pieces = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    for number, row in enumerate(chain.from_iterable(map(rows, pieces)), 1):
        yield Record(f"{name}, row {number}", row)


def _columnar(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as stream:
            magic = stream.read(6)
            stream.seek(0)
            if format_of(path) == ".parquet":
                batches = pq.ParquetFile(stream).iter_batches(batch_size=256)
            elif magic == b"ARROW1":
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            yield from numbered(batches, path)
    except pa.ArrowException as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _text(stream: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(checked_lines(stream, path), 1):
        if line.strip():
            yield Record(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def _json(stream: IO[str], path: Path, names: Collection[str]) -> Iterator[Record]:
    for where, value, in_line in _json_values(stream, path, names):
        rows = [(where, value)]
        if isinstance(value, dict) and not any(normalise_name(key) in names for key in value):
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            if len(lists) == 1 and any(normalise_name(key) in names for key in lists[0][0]):  # as in {"data": [...]}
                rows = [(f"{path}, row {number}", row) for number, row in enumerate(lists[0], 1)]
        for where, row in rows:
            if not isinstance(row, dict | str):
                cause = f"a row must be a JSON object or a string, not {json.dumps(row)[:40]}"
                raise InputError(f"{where}: {_ARRAYS if in_line else cause}")
            is_item = in_line and (
                isinstance(row, str) or {"role", "content"} <= set(row) or {"from", "value"} <= set(row)
            )
            yield Record(where, row if isinstance(row, dict) else {"text": row}, refusal=_ARRAYS if is_item else None)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return values


def _json_values(stream: IO[str], path: Path, names: Collection[str]) -> Iterator[tuple[str, Any, bool]]:
    """Top-level values, or the items of top-level arrays, each with whether its array is one line of JSON Lines.

    Little more than one value is held in memory at a time.
    """
    decode = json.JSONDecoder(object_pairs_hook=_unique).raw_decode
    row = line = 1
    in_array = in_line = wrapped = False
    next_line = partial(stream.readline, MAX_CHARACTERS)
    for text in iter(next_line, ""):
        start = end = 0
        while found := _NEXT_VALUE.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            if found[0] == ("]" if in_array else "["):
                if wrapped:
                    return
                end, in_array = start + 1, not in_array
                one_line = text.rstrip(" ,\n").endswith("]") or len(text) == MAX_CHARACTERS
                in_line = in_array and (row > 1 or format_of(path) != ".json") and one_line
                continue
            where = f"{path}, row {row}" + (f" (line {line})" if line != row else "")
            try:
                value, end = decode(text, start)
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                if unfinished and len(text) - start > _MAX_JSON:
                    wrapper = None if in_array or row > 1 else _WRAPPER.match(text, start)
                    if not wrapper or normalise_name(wrapper[1]) in names:
                        raise InputError(f"{where}: {TOO_LARGE}") from None
                    end, in_array, wrapped = wrapper.end(), True, True
                    continue
                if unfinished and (rest := stream.read(len(text) - start) + next_line()):
                    text = text[start:] + rest
                    start = end = 0
                    continue
                line += text.count("\n", start, error.pos)
                near = text[max(start, error.pos - 20) : error.pos + 20]
                cause = f"{error.msg} on line {line}, near {near!r}" + f". {_misnamed(path)}" * (row == 1)
                raise InputError(f"{where}: not valid JSON: {cause}") from None
            except RecursionError:
                raise InputError(f"{where}: {TOO_DEEP}") from None
            except ValueError as error:
                raise InputError(f"{where}: {first_line(error)}") from None
            yield where, value, in_line
            row += 1
        line += text.count("\n", start)
    if in_array:
        raise InputError(f"{path}, row {row}: the file ends before its closing ], so it was cut short")
