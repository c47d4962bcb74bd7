"""Reads one file into records. Text formats are parsed here because `datasets` guesses types and so changes text."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from minirl.core.errors import InputError, first_line
from minirl.core.text import find_encoding, first_undecodable, open_text
from minirl.data.records import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Record, Struct, checked_lines, normalise_name
from minirl.data.tables import read_table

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
