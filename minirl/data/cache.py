"""Examples on disk: written once, checked when opened, and read through a memory map."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from minirl import files
from minirl.config.settings import RowKind
from minirl.data.batch import Example
from minirl.data.prepare import Prepared, RowCounts, trained_on
from minirl.errors import MinirlError
from minirl.text import normalise_name

_UNTOKENISED = "source", "columns", "chat_template_kwargs"


class Rows:
    """Some rows of a memory-mapped data set, in order."""

    def __init__(self, dataset: Any, kind: RowKind, positions: np.ndarray | None = None) -> None:
        self._dataset, self.kind = dataset, kind
        self._positions = np.arange(len(dataset)) if positions is None else positions

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), 1024):
            yield from self.take(range(start, min(start + 1024, len(self))))

    def take(self, indices: Sequence[int]) -> list[Example]:
        batch = self._dataset[self._positions[np.asarray(indices, dtype=np.int64)].tolist()]
        fields = zip(*(batch[name] for name in ("prompt", "completions", "trained", "label", "context")), strict=True)
        return [Example(*tokens, **json.loads(context)) for *tokens, context in fields]

    @classmethod
    def concatenated(cls, parts: Sequence["Rows"]) -> "Rows":
        import datasets

        starts = np.cumsum([0, *(len(part._dataset) for part in parts[:-1])])
        positions = np.concatenate([part._positions + start for part, start in zip(parts, starts, strict=True)])
        whole = datasets.concatenate_datasets([part._dataset for part in parts]) if parts[1:] else parts[0]._dataset
        return cls(whole, parts[0].kind, positions)

    def select(self, keep: np.ndarray) -> "Rows":
        """By a mask, or by indices, which may repeat."""
        return Rows(self._dataset, self.kind, self._positions[keep])

    def column(self, name: str) -> np.ndarray:
        """One of the columns that hold a number for each row."""
        return self._dataset.data.column(name).to_numpy()[self._positions]

    @cached_property
    def lengths(self) -> np.ndarray:
        """For each row, the tokens in its prompt and all its completions."""
        return self.column("length")

    @cached_property
    def labels(self) -> np.ndarray | None:
        return self.column("label") if self.kind == "labelled" else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what is trained on, in order. Checkpoints hold it, so its definition must not change."""
        return files.digest(self.column("digest").astype("<u8").tobytes())

    @cached_property
    def context_fingerprint(self) -> str:
        """Likewise, of all else that a recipe can read in a row."""
        return files.digest(self.column("context_digest").astype("<u8").tobytes())


def row_hash(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(_canonical(value).encode())


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)


def cached(
    key: Any, kind: RowKind, columns: Sequence[str], examples: Iterable[Prepared], counts: RowCounts
) -> tuple[Rows, RowCounts]:
    """The rows stored under `key`. If there are none, `examples` is run, which fills `counts`."""
    import datasets

    try:
        entry = files.cache_dir("data") / files.digest(_canonical([key, kind, columns]).encode())
        with FileLock(entry.with_suffix(".lock")):
            if not files.is_cached(entry):
                with files.write_sealed(entry) as folder:
                    _write(folder / "rows.arrow", (_stored(prepared, kind, columns) for prepared in examples))
                    (folder / "counts.json").write_text(json.dumps(asdict(counts)))
            rows = Rows(datasets.Dataset.from_file(str(entry / "rows.arrow")), kind)
            return rows, RowCounts(**json.loads((entry / "counts.json").read_bytes()))
    except OSError as error:
        raise MinirlError(f"the data cache cannot be used: {error}. Set MINIRL_CACHE to another folder") from error


def _write(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    import pyarrow as pa

    ids = pa.list_(pa.int32())
    schema = pa.schema(
        {
            "prompt": ids,
            "completions": pa.list_(ids),
            "trained": pa.list_(pa.list_(pa.bool_())),
            "label": pa.bool_(),
            "context": pa.string(),  # as JSON, since Arrow would force one type on each of the user's columns
            "length": pa.int64(),
            "origin": pa.int64(),
            "split_key": pa.uint64(),
            "question": pa.uint64(),
            "digest": pa.uint64(),
            "context_digest": pa.uint64(),
        }
    )
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        while batch := list(islice(rows, 2048)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


def _stored(prepared: Prepared, kind: RowKind, columns: Sequence[str]) -> dict[str, Any]:
    example = prepared.example
    return trained_on(example) | {
        "context": json.dumps({name: getattr(example, name) for name in _UNTOKENISED}, default=str),
        "length": len(example.prompt) + sum(map(len, example.completions)),
        "origin": prepared.origin,
        "split_key": row_hash(prepared.split_key),
        "question": row_hash(prepared.question),
        "digest": _digest(prepared.fingerprinted or example, kind, columns),
        "context_digest": row_hash(_context(example)),
    }


def _context(example: Example) -> list[Any]:
    """Columnar formats cannot tell a null from a missing key."""
    extra = {(normalise_name(name), _canonical(value)) for name, value in example.columns.items() if value is not None}
    return [example.source, sorted(extra)]


def _digest(example: Example, kind: RowKind, columns: Sequence[str]) -> int:
    content = [*trained_on(example).values(), *(_context(example) if kind == "prompts" else ())]  # rewards read that
    declared = ("" if (value := example.columns.get(name)) is None else str(value) for name in columns)
    if values := "\0".join(value.removesuffix(".0") for value in declared).rstrip("\0"):
        content.append(values)
    return row_hash(content)
