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
from typing import IO, Any

from minirl.data.encoding import detect_encoding, open_text
from minirl.data.records import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Record, fold
from minirl.errors import InputError, first_line

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
HEADER_WITHIN = 20  # rows

_CHUNK = 1 << 16
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # files joined end to end keep their marks of start and end
_MESSAGE_CELL = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")
_ONE_COLUMN = "\0"  # a delimiter that no text file holds


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, names: Collection[str]) -> Iterator[Record]:
    """The file's rows. `names` are the folded column names by which a table's header is recognised."""
    suffix = format_of(path)
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: cannot tell the format. The name must end in one of {', '.join(SUFFIXES)}")
    try:
        if suffix in (".parquet", ".arrow"):
            yield from _columnar(path)
            return
        encoding = detect_encoding(path)
        notes = ("not UTF-8, read as Windows-1252",) if encoding == "cp1252" else ()
        reopen = partial(open_text, path, encoding)
        with reopen() as stream:
            if suffix == ".txt":
                records = _text(stream, path)
            elif suffix in (".csv", ".tsv"):
                records = _table(reopen, path, names)
            else:
                records = _json(stream, path, names)
            for record in records:
                yield record._replace(notes=record.notes + notes)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def numbered(batches: Iterable[Any], name: object) -> Iterator[Record]:
    """The rows of Arrow batches."""
    import pyarrow as pa

    def decoded(value: Any, type: Any) -> Any:
        # `datasets` stores values of mixed shape, such as messages with and without tool calls, as JSON strings.
        if isinstance(value, dict) and pa.types.is_struct(type):
            return {key: decoded(item, type.field(key).type) for key, item in value.items()}
        if isinstance(value, list) and hasattr(type, "value_type"):
            return [decoded(item, type.value_type) for item in value]
        return json.loads(value) if value is not None and isinstance(type, pa.JsonType) else value

    def rows(batch: Any) -> list[dict[str, Any]]:
        type = pa.struct(batch.schema)
        return decoded(batch.to_pylist(), pa.list_(type)) if "arrow.json" in str(type) else batch.to_pylist()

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


def _lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        if line != "\x1a":  # DOS's end-of-file mark
            yield line.removeprefix("\ufeff")


def _text(stream: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(stream, path), 1):
        if line.strip():
            yield Record(f"{path}, line {number}", {"text": line.removesuffix("\n")})


def _json(stream: IO[str], path: Path, names: Collection[str]) -> Iterator[Record]:
    for where, value in _json_values(stream, path):
        rows = [(where, value)]
        if isinstance(value, dict) and not any(fold(key) in names for key in value):
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            if len(lists) == 1 and any(fold(key) in names for key in lists[0][0]):  # as in {"data": [...]}
                rows = [(f"{path}, row {number}", row) for number, row in enumerate(lists[0], 1)]
        for where, row in rows:
            if not isinstance(row, dict | str):
                raise InputError(f"{where}: a row must be a JSON object or a string, not {json.dumps(row)[:40]}")
            yield Record(where, row if isinstance(row, dict) else {"text": row})


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return values


def _json_values(stream: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Top-level values, or the items of top-level arrays, holding about one in memory at a time."""
    decode = json.JSONDecoder(object_pairs_hook=_unique).raw_decode
    text, at, line, row, in_array = "", 0, 1, 1, False
    while True:
        end = _BLANK.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, end), end
        if at == len(text):
            text, at = stream.read(_CHUNK), 0
            if not text:
                break
        elif text[at] == ",":
            at += 1
        elif text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            where = f"{path}, row {row}" + (f" (line {line})" if line != row else "")
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                # A row that the buffer cuts off fails in its last string, or within a literal's length of the end.
                if error.msg.startswith("Unterminated") or len(text) - error.pos < 16:
                    if len(text) - at > MAX_CHARACTERS:
                        raise InputError(f"{where}: {TOO_LARGE}") from None
                    if more := stream.read(max(_CHUNK, len(text) - at)):
                        text, at = text[at:] + more, 0
                        continue
                line += text.count("\n", at, error.pos)
                near = text[max(at, error.pos - 20) : error.pos + 20]
                raise InputError(f"{where}: not valid JSON: {error.msg} on line {line}, near {near!r}") from None
            except RecursionError:
                raise InputError(f"{where}: {TOO_DEEP}") from None
            except ValueError as error:
                raise InputError(f"{where}: {first_line(error)}") from None
            yield where, value
            line, at, row = line + text.count("\n", at, end), end, row + 1
    if in_array:
        raise InputError(f"{path}, row {row}: the file ends before its closing ], so it was cut short")


def _table(reopen: Callable[[], IO[str]], path: Path, names: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))

    def rows(**dialect: Any) -> Iterator[tuple[int, list[str]]]:
        with reopen() as stream:
            reader = csv.reader(_lines(stream, path), **dialect)
            line = 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                cause = TOO_LARGE if "limit" in str(error) else "a quote is not closed, or not doubled inside its cell"
                raise InputError(f"{path}, line {line}: {cause}") from None

    # The header is the early row that names the most columns, under whichever delimiter makes it so.
    candidates = [
        (len({fold(cell.strip(' "')) for cell in cells}.intersection(names)), line, delimiter, cells)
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
    folded = [fold(name) for name in header]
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
        if line <= start or all(fold(cell) == name for cell, name in zip_longest(cells, folded, fillvalue="")):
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
