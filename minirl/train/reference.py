"""The reference of the offline recipes: the policy before step 1, scored once and never held as a second model."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from torch import Tensor

from minirl import console, files
from minirl.data.batch import Batch, Example
from minirl.errors import MinirlError
from minirl.files import cache_dir
from minirl.models.policy import Policy
from minirl.train.learner import Learner

FLUSH_SECONDS = 60  # of scoring, which is the most that a kill can lose


class LogprobCache:
    """Arrays by key, in sealed shards. An entry never changes, so no run can alter what another has trained on."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.pending = folder, dict[int, np.ndarray]()
        self._shards: dict[Path, tuple[np.ndarray, np.ndarray]] = {}  # sorted keys, and where their values start
        folder.mkdir(parents=True, exist_ok=True)
        self.flush()

    def __contains__(self, key: int) -> bool:
        return key in self.pending or self._locate(key) is not None

    def get(self, key: int) -> np.ndarray | None:
        if (found := self._locate(key)) is None:
            return self.pending.get(key)
        shard, start, stop = found
        return np.fromfile(shard / "logprobs", "<f4", stop - start, offset=4 * start)

    def _locate(self, key: int) -> tuple[Path, int, int] | None:
        for shard, (keys, starts) in self._shards.items():
            if (i := keys.searchsorted(np.uint64(key))) < len(keys) and keys[i] == key:
                return shard, starts[i], starts[i + 1]
        return None

    def flush(self) -> None:
        """Take in other processes' shards, and write what is pending and in none of them as a new one."""
        with FileLock(self.folder / ".lock"):
            files.remove_leftovers(self.folder)
            self._read_shards()
            pending, self.pending = self.pending, {}
            if keys := sorted(key for key in pending if key not in self):
                with files.write_sealed(self.folder / files.digest(repr(keys).encode())) as shard:
                    starts = np.cumsum([0, *(len(pending[key]) for key in keys)])
                    np.savez(shard / "index.npz", keys=np.array(keys, np.uint64), starts=starts)
                    np.concatenate([pending[key] for key in keys]).astype("<f4").tofile(shard / "logprobs")
                self._read_shards()

    def _read_shards(self) -> None:
        for shard in filter(files.is_cached, sorted(set(self.folder.glob("[!.]*")) - set(self._shards))):
            with np.load(shard / "index.npz") as index:
                self._shards[shard] = index["keys"], index["starts"]


class Reference:
    """Per-token log-probs, kept on disk by weights, precision, prompt and completion, and shared between runs."""

    def __init__(self, policy: Policy, learner: Learner, identity: str, also: Callable[[Batch], Batch] | None) -> None:
        self._policy, self._learner, self._identity, self.also = policy, learner, identity, also
        self._cache: LogprobCache | None = None

    def logprobs(self, batch: Batch) -> Tensor:
        """[N, T], for a step's batch, the evaluation batch, a part of either, or what `also` makes of them."""
        out = np.zeros((len(batch.index), batch.width), np.float32)
        for row, key in zip(out, (key for example in batch.examples for key in _keys(example)), strict=True):
            if (logps := self._cache.get(key) if self._cache else None) is None:
                raise MinirlError(
                    "the reference has no scores for these rows. A recipe that makes rows of its own must name them "
                    "with `also`"
                )
            row[: len(logps)] = logps
        return batch.tensor(out)

    def prepare(self, batches: Iterable[Batch], total: int, root: Path | None = None) -> None:
        """Score what is not yet known, batch by batch as it will be trained on, so that the rounding is the same."""
        cache = self._cache = LogprobCache((root or cache_dir("reference")) / files.digest(self._identity.encode()))
        scored, flushed = 0, time.monotonic()
        try:
            for batch in console.track(batches, "reference, in batches", total):
                planned = [batch, self.also(batch)] if self.also else [batch]
                # In float32, rounding is too small to be taken for learning, so the two may share their prompts.
                for together in [[each] for each in planned] if self._policy.is_half() else [planned]:
                    scored += self._score(together, cache)
                if time.monotonic() > flushed + FLUSH_SECONDS:
                    cache.flush()
                    flushed = time.monotonic()
        finally:
            cache.flush()
        console.note(f"reference: scored {scored:,} rows" if scored else "reference: all rows were in the cache")

    def _score(self, batches: list[Batch], cache: LogprobCache) -> int:
        rows = [example for batch in batches for example in batch.examples]
        missing = [row for row, e in enumerate(rows) if any(key not in cache for key in _keys(e))]
        if not (missing := sorted(set(self._learner.runtime.all_gather(missing)))):
            return 0
        groups: dict[tuple, list[Example]] = {}  # a row, and the one that `also` made of it
        for row in missing:
            groups.setdefault((row % len(batches[0]), *rows[row].prompt), []).append(rows[row])
        part = Batch([_joined(group) for group in groups.values()], batches[0].device)
        logps = self._learner.score(part, self._policy.logprobs, per="row").cpu().numpy()
        examples = (example for group in groups.values() for example in group)
        keyed = (pair for e in examples for pair in zip(_keys(e), e.completions, strict=True))
        for (key, completion), row in zip(keyed, logps, strict=True):
            cache.pending.setdefault(key, row[: len(completion)].copy())
        return len(missing)


def _joined(examples: list[Example]) -> Example:
    """One row, from several that have the same prompt."""
    trained = [flags for e in examples for flags in e.trained or [[True] * len(c) for c in e.completions]]
    return Example(examples[0].prompt, [c for e in examples for c in e.completions], trained=trained)


def _keys(example: Example) -> list[int]:
    trained: Sequence = example.trained or [None] * len(example.completions)
    rows = zip(example.completions, trained, strict=True)
    return [xxhash.xxh3_64_intdigest(repr((example.prompt, *row)).encode()) for row in rows]
