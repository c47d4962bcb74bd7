"""The token cache: a source's examples on disk, and the account of how they were made.

An entry is written once, checked when it is opened, and read through a memory map, so memory does
not grow with the data. Beside each example lie the hashes by which rows are compared and held out.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from minirl import files, images
from minirl.config.settings import RowKind
from minirl.data.batch import Example
from minirl.errors import MinirlError
from minirl.text import normalise_name

# The fields of an `Example` that are trained on, each of which has a column in the table.
TRAINED_FIELDS = ("prompt", "completions", "trained", "label")
# Its other fields share one column of JSON, since Arrow would force one type on each user's column.
_CONTEXT_FIELDS = tuple(each.name for each in fields(Example) if each.name not in TRAINED_FIELDS)

_IMAGE_TOKENS = "image_tokens"  # a further key there
_PICTURE = f"{images.MARK}picture"  # the only key of an object that stands for one

_READ_BATCH = 1024  # rows
_WRITE_BATCH = 2048

# One row of the cache's table, by the names in `_schema`.
TableRow = dict[str, Any]


class Rows:
    """Some rows of a memory-mapped data set, in order."""

    def __init__(self, dataset: Any, kind: RowKind, positions: np.ndarray | None = None) -> None:
        self.kind = kind
        self._dataset = dataset
        self._positions = np.arange(len(dataset)) if positions is None else positions

    @classmethod
    def concatenated(cls, parts: Sequence["Rows"]) -> "Rows":
        """Return the rows of all `parts`, one part after another. No tokens are copied."""
        import datasets

        positions = []
        offset = 0
        for part in parts:
            positions.append(part._positions + offset)
            offset += len(part._dataset)
        dataset = parts[0]._dataset
        if len(parts) > 1:
            dataset = datasets.concatenate_datasets([part._dataset for part in parts])
        return cls(dataset, parts[0].kind, np.concatenate(positions))

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), _READ_BATCH):
            stop = min(start + _READ_BATCH, len(self))
            yield from self.take(range(start, stop))

    def take(self, indices: Sequence[int]) -> list[Example]:
        """Return the examples at these indices, which may repeat."""
        positions = self._positions[np.asarray(indices, dtype=np.int64)]
        table = self._dataset[positions.tolist()]
        examples = []
        for index, context in enumerate(table["context"]):
            trained_on = {name: table[name][index] for name in TRAINED_FIELDS}
            examples.append(_example(trained_on, context))
        return examples

    def select(self, keep: np.ndarray) -> "Rows":
        """Return the rows that a mask keeps, or those at some indices, which may repeat."""
        return Rows(self._dataset, self.kind, self._positions[keep])

    def column(self, name: str) -> np.ndarray:
        """Return one of the columns that hold a number for each row, as `origin` or `digest`."""
        return self._dataset.data.column(name).to_numpy()[self._positions]

    @cached_property
    def lengths(self) -> np.ndarray:
        """For each row, the number of tokens in its prompt and all its completions."""
        return self.column("length")

    @cached_property
    def labels(self) -> np.ndarray | None:
        """For each row, whether it is desirable. None unless the rows are `labelled`."""
        return self.column("label") if self.kind == "labelled" else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what is trained on, in order. Checkpoints hold it, so it must never change."""
        return files.digest(self.column("digest").astype("<u8").tobytes())

    @cached_property
    def context_fingerprint(self) -> str:
        """A hash of all else that a recipe can read in the rows. Checkpoints hold it too."""
        return files.digest(self.column("context_digest").astype("<u8").tobytes())


@dataclass
class RowCounts:
    """What became of a source's rows. It is cached as JSON, so all its keys are strings."""

    layout: str = ""
    read: int = 0
    reasons: dict[str, int] = field(default_factory=dict)  # rows, by why they are reported
    first: dict[str, int] = field(default_factory=dict)  # each reason's first row
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # histograms, before any cut
    cut: int = 0  # tokens of running text that were truncated or dropped
    unshown: int = 0  # rows that were dropped since the chat template leaves a part of them out
    added: list[int] = field(default_factory=list)  # the added tokens that the rows hold
    largest: int = 0  # the highest token id in the rows
    images: bool = False  # whether any row has one
    image_files: str = ""  # a hash of their sizes and dates, and of how they were processed
    dropped_images: list[str] = field(default_factory=list)  # their paths, which count in that hash too
    by_working_directory: bool = False  # whether an image may have been found from there
    calls: bool = False  # whether any row has a tool call

    def add(self, reason: str) -> None:
        """Count the row that was read last under `reason`."""
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        self.first.setdefault(reason, self.read)

    def measure(self, example: Example) -> None:
        """Add an example's lengths to the histograms."""
        lengths = [len(completion) for completion in example.completions]
        sizes = {"prompt": len(example.prompt)}
        if lengths:
            sizes["completion"] = max(lengths)
            sizes["together"] = len(example.prompt) + max(lengths)
        if len(lengths) == 2:
            sizes["difference"] = lengths[0] - lengths[1]
        for name, size in sizes.items():
            histogram = self.sizes.setdefault(name, {})
            histogram[str(size)] = histogram.get(str(size), 0) + 1

    def lines(self) -> list[str]:
        """Return a line of the report for each reason, and advice if rows were too long."""
        lines = []
        for reason in sorted(self.reasons):
            lines.append(f"  {self.reasons[reason]:,} {reason} (first: row {self.first[reason]})")
        if self.cut:
            total = sum(int(size) * count for size, count in self.sizes["together"].items())
            share = f"{self.cut:,} of the text's {total:,} tokens ({self.cut / total:.0%})"
            lines.append(f"  {share} are cut. data.overlong=auto keeps them all")
        elif any(reason.endswith(" tokens") or "truncat" in reason for reason in self.reasons):
            lines.append("  a higher data.max_length keeps more, up to the model's context")
        return lines


def load_or_write(
    key: Any, kind: RowKind, table: Iterable[TableRow], counts: RowCounts, processor_digest: Callable[[], str]
) -> tuple[Rows, RowCounts]:
    """Return the rows and the counts that are cached under `key`.

    If there are none, they are written first: `table` is lazy, and fills `counts` as it is read. Of
    several processes that want the same entry, one writes it while the others wait for the lock.
    Rows with images are written again if an image's file or the processor has changed.
    """
    import datasets

    def rows_in(folder: Path) -> Rows:
        return Rows(datasets.Dataset.from_file(str(folder / "rows.arrow")), kind)

    def counts_in(folder: Path) -> RowCounts:
        return RowCounts(**json.loads((folder / "counts.json").read_bytes()))

    try:
        entry = files.cache_dir("data") / files.digest(_canonical_json(key).encode())
        with FileLock(entry.with_suffix(".lock")):
            is_cached = files.is_cached(entry)
            stamp = counts_in(entry).image_files if is_cached else ""
            if stamp and stamp != _stamp(rows_in(entry), counts_in(entry), processor_digest()):
                shutil.rmtree(entry)
                is_cached = False
            if not is_cached:
                with files.write_sealed(entry) as folder:
                    _write_table(folder / "rows.arrow", iter(table))
                    if counts.images:
                        counts.image_files = _stamp(rows_in(folder), counts, processor_digest())
                    (folder / "counts.json").write_text(json.dumps(asdict(counts)))
            return rows_in(entry), counts_in(entry)
    except OSError as error:
        advice = "Set MINIRL_CACHE to another folder"
        raise MinirlError(f"the data cache cannot be used: {error}. {advice}") from error


def _stamp(rows: Rows, counts: RowCounts, processor_digest: str) -> str:
    def paths() -> Iterator[str]:
        yield from counts.dropped_images
        for example in rows:
            shown = [token.picture for _, _, token in _image_tokens(example)]
            # An agent's rows have no tokens.
            yield from (picture.path for picture in shown or images.pictures_of(example.source))

    stamp = xxhash.xxh3_128(processor_digest.encode())
    if counts.by_working_directory:
        stamp.update(bytes(Path.cwd()))
    for path in paths():
        with contextlib.suppress(OSError):  # a file that is gone then changes the hash too
            status = Path(path).stat()
            stamp.update(f"{status.st_size} {status.st_mtime_ns} ".encode())
    return stamp.hexdigest()


def _schema() -> Any:
    import pyarrow as pa

    token_ids = pa.list_(pa.int32())
    columns = {
        "prompt": token_ids,
        "completions": pa.list_(token_ids),
        "trained": pa.list_(pa.list_(pa.bool_())),
        "label": pa.bool_(),
        "context": pa.string(),
        "length": pa.int64(),
        "digest": pa.uint64(),  # of what is trained on
        "context_digest": pa.uint64(),  # of the rest
        # These describe the source's row, of which there may be several examples.
        "origin": pa.int64(),  # its number
        "split_key": pa.uint64(),  # rows that share it stay on one side of a held-out split
        "question": pa.uint64(),  # the prompt's words, which find a held-out row in other files
    }
    return pa.schema(columns)


def _write_table(path: Path, table: Iterator[TableRow]) -> None:
    import pyarrow as pa

    schema = _schema()
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        while batch := list(islice(table, _WRITE_BATCH)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


def table_row(example: Example, kind: RowKind, columns: Sequence[str]) -> TableRow:
    """Return the table's columns that describe an example. `columns` count towards its digest."""
    row = {name: getattr(example, name) for name in TRAINED_FIELDS}
    context = {name: getattr(example, name) for name in _CONTEXT_FIELDS}
    placed = [[part, place, token.picture, token.grid] for part, place, token in _image_tokens(example)]
    if placed:
        context[_IMAGE_TOKENS] = placed
    row["context"] = json.dumps(context, default=_to_json)
    row["length"] = len(example.prompt) + sum(map(len, example.completions))
    row["digest"] = _digest(example, kind, columns)
    row["context_digest"] = row_hash(_hashed_context(example))
    return row


def _image_tokens(example: Example) -> list[tuple[int, int, images.ImageToken]]:
    """Return each image's token with its place in its part, of which the prompt is the first."""
    parts = enumerate([example.prompt, *example.completions])
    return [(part, place, token) for part, tokens in parts for place, token in images.image_tokens(tokens)]


def _to_json(value: Any) -> Any:
    return {_PICTURE: [value.digest, value.size, value.path]} if hasattr(value, "to_pil") else str(value)


def _from_json(value: dict[str, Any]) -> Any:
    if _PICTURE not in value:
        return value
    from minirl.vision.pictures import Picture

    digest, size, path = value[_PICTURE]
    return Picture(digest, tuple(size), path)


def _example(trained_on: dict[str, Any], context: str) -> Example:
    others = json.loads(context, object_hook=_from_json)
    parts = [trained_on["prompt"], *trained_on["completions"]]
    for part, place, picture, grid in others.pop(_IMAGE_TOKENS, ()):
        tokens = parts[part]
        tokens[place] = images.ImageToken(tokens[place], picture, tuple(grid) if grid else None)
    return Example(**trained_on, **others)


def row_hash(value: Any) -> int:
    """Return a 64-bit hash of a value that JSON can hold, the same on every machine."""
    return xxhash.xxh3_64_intdigest(_canonical_json(value).encode())


def _canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)


def _digest(example: Example, kind: RowKind, columns: Sequence[str]) -> int:
    """Return a hash of all in an example that decides what is learned from it."""
    content = [getattr(example, name) for name in TRAINED_FIELDS]
    content += [str(token.picture) for _, _, token in _image_tokens(example)]
    if kind == "prompts":  # reward functions can read any column
        content += _hashed_context(example)

    # As text and without ".0", so that a number hashes alike from CSV, JSON and Parquet.
    spellings = []
    for name in columns:
        value = example.columns.get(name)
        spellings.append("" if value is None else str(value).removesuffix(".0"))
    declared = "\0".join(spellings).rstrip("\0")
    if declared:
        content.append(declared)
    return row_hash(content)


def _hashed_context(example: Example) -> list[Any]:
    """Return the prompt's text and the other columns, in a form that no file format changes."""
    columns = set()
    for name, value in example.columns.items():
        if value is not None:  # columnar formats cannot tell a null from a missing key
            columns.add((normalise_name(name), _canonical_json(value)))
    return [example.source, sorted(columns)]
