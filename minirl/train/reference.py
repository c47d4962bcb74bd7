"""The reference of the offline recipes: the log-probs that the policy gave the data before step 1.

The rows are known in advance, so they are scored once and kept on disk, and no second model is held
in memory. Runs with the same weights and precision share the cache.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from torch import Tensor

from minirl import console, files
from minirl.data.batch import Batch, Example
from minirl.errors import MinirlError
from minirl.models.policy import Policy
from minirl.train.learner import Learner

FLUSH_SECONDS = 60  # of scoring, which is the most that a kill can lose
_FLOAT = np.dtype("<f4")  # of the log-probs on disk


class Reference:
    """The starting policy's per-token log-probs, once `prepare` has computed them.

    `identity` names the weights and the precision. `also` makes further rows of a batch, which are
    scored too.
    """

    def __init__(
        self,
        policy: Policy,
        learner: Learner,
        identity: str,
        also: Callable[[Batch], Batch] | None,
    ) -> None:
        self.also = also
        self._policy = policy
        self._learner = learner
        self._identity = identity
        self._cache: LogprobCache | None = None

    def logprobs(self, batch: Batch) -> Tensor:
        """Return [N, T] for training or held-out rows, or for what `also` makes of them."""
        keys = [key for example in batch.examples for key in _completion_keys(example)]
        padded = np.zeros((len(keys), batch.width), np.float32)
        for row, key in zip(padded, keys, strict=True):
            logps = None if self._cache is None else self._cache.get(key)
            if logps is None:
                raise MinirlError(
                    "the reference has no scores for these rows. "
                    "A recipe that makes rows of its own must name them with `also`"
                )
            row[: len(logps)] = logps
        return batch.tensor(padded)

    def prepare(self, batches: Iterable[Batch], total: int, root: Path | None = None) -> None:
        """Score the rows of `total` batches that the cache under `root` does not have yet.

        They are scored in the batches in which they will be trained on, so that the policy and the
        reference round alike.
        """
        root = root or files.cache_dir("reference")
        cache = LogprobCache(root / files.digest(self._identity.encode()))
        self._cache = cache
        scored = 0
        last_flush = time.monotonic()
        try:
            for batch in console.track(batches, "reference, in batches", total):
                if self.also is None:
                    scored += self._score([batch], cache)
                elif self._policy.is_half():
                    further = self.also(batch)
                    scored += self._score([batch], cache)
                    scored += self._score([further], cache)
                else:
                    # In float32, rounding is too small to be taken for learning, so the two batches
                    # may share one pass over their prompts.
                    scored += self._score([batch, self.also(batch)], cache)
                if time.monotonic() > last_flush + FLUSH_SECONDS:
                    cache.flush()
                    last_flush = time.monotonic()
        finally:
            cache.flush()
        if scored:
            console.note(f"reference: scored {scored:,} rows")
        else:
            console.note("reference: all rows were in the cache")

    def _score(self, batches: list[Batch], cache: "LogprobCache") -> int:
        """Add the rows of `batches` that `cache` lacks to it, and return how many those were."""
        rows = [example for batch in batches for example in batch.examples]
        missing = []
        for index, example in enumerate(rows):
            if any(key not in cache for key in _completion_keys(example)):
                missing.append(index)
        # The processes score together, so they must agree, though their caches may differ.
        missing = sorted(set(self._learner.runtime.all_gather(missing)))
        if not missing:
            return 0

        # A row and the one that `also` made of it become one row, if they have the same prompt.
        groups: dict[tuple[int, int], list[Example]] = {}
        for index in missing:
            position = index % len(batches[0])
            prompt_key = cache_key(rows[index], completion=[], trained=None)
            groups.setdefault((position, prompt_key), []).append(rows[index])
        joined = Batch([_join(group) for group in groups.values()], batches[0].device)
        logps = self._learner.score(joined, self._policy.logprobs, per="row").cpu().numpy()

        examples = [example for group in groups.values() for example in group]
        keys = [key for example in examples for key in _completion_keys(example)]
        lengths = [len(completion) for example in examples for completion in example.completions]
        for key, length, row in zip(keys, lengths, logps, strict=True):
            cache.pending.setdefault(key, row[:length].copy())
        return len(missing)


def cache_key(example: Example, completion: list[int], trained: list[bool] | None) -> int:
    """Return what identifies one completion of a row in the cache.

    It must cover all of the row that the log-probs depend on. Caches on disk, and the copies that
    saved runs keep, hold these keys, so the key of a row that could exist before must not change.
    """
    identity = (example.prompt, completion, trained)
    return xxhash.xxh3_64_intdigest(repr(identity).encode())


def _completion_keys(example: Example) -> list[int]:
    """Return the `cache_key` of each of a row's completions."""
    keys = []
    for index, completion in enumerate(example.completions):
        trained = example.trained[index] if example.trained else None
        keys.append(cache_key(example, completion, trained))
    return keys


def _join(examples: list[Example]) -> Example:
    """Return one row with the completions of several that have the same prompt."""
    completions: list[list[int]] = []
    trained: list[list[bool]] = []
    for example in examples:
        completions += example.completions
        trained += example.trained or [[True] * len(ids) for ids in example.completions]
    return replace(examples[0], completions=completions, trained=trained)


class LogprobCache:
    """Arrays by key, on disk in sealed shards that any number of runs may read and add to.

    An entry never changes, so no run can alter what another has trained on. New entries wait in
    `pending` until `flush`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pending: dict[int, np.ndarray] = {}
        # For each shard: its sorted keys, and where each key's log-probs start in its file.
        self._shards: dict[Path, tuple[np.ndarray, np.ndarray]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self.flush()

    def __contains__(self, key: int) -> bool:
        return key in self.pending or self._locate(key) is not None

    def get(self, key: int) -> np.ndarray | None:
        """Return the array under `key`, or None. An entry on disk wins over a pending one."""
        location = self._locate(key)
        if location is None:
            return self.pending.get(key)
        shard, start, stop = location
        return np.fromfile(shard / "logprobs", _FLOAT, stop - start, offset=_FLOAT.itemsize * start)

    def flush(self) -> None:
        """Take in other processes' shards, and write the pending entries that none of them has."""
        with FileLock(self.folder / ".lock"):
            files.remove_leftovers(self.folder)
            self._read_new_shards()
            pending = self.pending
            self.pending = {}
            keys = sorted(key for key in pending if key not in self)
            if keys:
                self._write_shard(keys, [pending[key] for key in keys])
                self._read_new_shards()

    def _locate(self, key: int) -> tuple[Path, int, int] | None:
        """Return the shard that has `key`, and where its log-probs start and stop."""
        for shard, (keys, starts) in self._shards.items():
            place = keys.searchsorted(np.uint64(key))
            if place < len(keys) and keys[place] == key:
                return shard, starts[place], starts[place + 1]
        return None

    def _write_shard(self, keys: list[int], arrays: list[np.ndarray]) -> None:
        name = files.digest(repr(keys).encode())
        starts = np.cumsum([0, *map(len, arrays)])
        with files.write_sealed(self.folder / name) as shard:
            np.savez(shard / "index.npz", keys=np.array(keys, np.uint64), starts=starts)
            np.concatenate(arrays).astype(_FLOAT).tofile(shard / "logprobs")

    def _read_new_shards(self) -> None:
        for shard in sorted(self.folder.glob("[!.]*")):
            if shard not in self._shards and files.is_cached(shard):
                with np.load(shard / "index.npz") as index:
                    self._shards[shard] = (index["keys"], index["starts"])
