"""Examples on disk: written once, checked when opened, and read through a memory map."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from minirl import console, paths
from minirl.data.prepare import Prepared, Tally
from minirl.data.records import fold
from minirl.data.sources import checksum
from minirl.errors import MinirlError
from minirl.example import Example, RowKind


class Rows:
    """Some rows of a memory-mapped data set, in order."""

    def __init__(self, dataset: Any, kind: RowKind, positions: np.ndarray | None = None) -> None:
        self._dataset, self._kind = dataset, kind
        self._positions = np.arange(len(dataset)) if positions is None else positions

    def __len__(self) -> int:
        return len(self._positions)

    def take(self, indices: Sequence[int]) -> list[Example]:
        batch = self._dataset[self._positions[np.asarray(indices, dtype=np.int64)].tolist()]
        fields = zip(*(batch[name] for name in ("prompt", "completions", "trained", "label", "context")), strict=True)
        return [Example(*tokens, **json.loads(context)) for *tokens, context in fields]

    def select(self, keep: np.ndarray) -> "Rows":
        return Rows(self._dataset, self._kind, self._positions[keep])

    def column(self, name: str) -> np.ndarray:
        """One of the columns that hold a number for each row."""
        return self._dataset.data.column(name).to_numpy()[self._positions]

    @cached_property
    def lengths(self) -> np.ndarray:
        """For each row, the tokens in its prompt and all its completions."""
        return self.column("length")

    @cached_property
    def labels(self) -> np.ndarray | None:
        return self.column("label") if self._kind == "labelled" else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what is trained on, in order. Checkpoints hold it, so its definition must not change."""
        return xxhash.xxh3_128_hexdigest(self.column("digest").astype("<u8").tobytes())


def digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(_canonical(value).encode())


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=str)


def cached(key: Any, kind: RowKind, examples: Iterable[Prepared], tally: Tally) -> tuple[Rows, Tally]:
    """The rows stored under `key`. If there are none, `examples` is run, which fills `tally`."""
    import datasets

    try:
        data = paths.cache_dir("data") / f"{xxhash.xxh3_128_hexdigest(_canonical(key).encode())}.arrow"
        manifest, partial = data.with_suffix(".json"), data.with_suffix(".partial")
        with FileLock(data.with_suffix(".lock")):
            stored = _verified(data, manifest)
            if stored is None:
                # The manifest vouches for the data, so it goes first and comes back last.
                manifest.unlink(missing_ok=True)
                try:
                    _write(partial, kind, examples)
                    partial.replace(data)
                    account = asdict(tally)
                    partial.write_text(json.dumps({"tally": account, "seal": digest([checksum(data), account])}))
                    partial.replace(manifest)
                finally:
                    partial.unlink(missing_ok=True)
            return Rows(datasets.Dataset.from_file(str(data)), kind), stored or tally
    except OSError as error:
        raise MinirlError(f"the data cache cannot be used: {error}. Set MINIRL_CACHE to another folder") from error


def _verified(data: Path, manifest: Path) -> Tally | None:
    if not manifest.exists():
        return None
    try:
        stored = json.loads(manifest.read_bytes())
        if stored["seal"] == digest([checksum(data), stored["tally"]]):
            return Tally(**stored["tally"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    console.warn(f"the cached data {data} is damaged, and is being prepared again")
    return None


def _write(path: Path, kind: RowKind, examples: Iterable[Prepared]) -> None:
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
            "topic": pa.uint64(),
            "digest": pa.uint64(),
        }
    )
    rows = (_stored(prepared, kind) for prepared in examples)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        while batch := list(islice(rows, 2048)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


def _stored(prepared: Prepared, kind: RowKind) -> dict[str, Any]:
    example = prepared.example
    tokens = {name: getattr(example, name) for name in ("prompt", "completions", "trained", "label")}
    content = list(tokens.values())
    if kind == "prompts":  # reward functions read these. Columnar formats cannot tell a null from a missing key
        spare = {(fold(name), _canonical(value)) for name, value in example.columns.items() if value is not None}
        content += [example.source, sorted(spare)]
    if kind == "pairs" and (margin := example.columns.get("margin")) not in (None, ""):  # the reward recipe reads it
        content.append(str(margin).removesuffix(".0"))
    return tokens | {
        "context": json.dumps({"source": example.source, "columns": example.columns}, default=str),
        "length": len(example.prompt) + sum(map(len, example.completions)),
        "origin": prepared.origin,
        "topic": digest(prepared.topic),
        "digest": digest(content),
    }
