"""The reference of the offline recipes: the policy before step 1, scored once and never held as a second model."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from minirl import console
from minirl.batch import Batch
from minirl.errors import MinirlError
from minirl.example import Example
from minirl.files import digest
from minirl.learner import Learner
from minirl.models.policy import Policy
from minirl.paths import cache_dir

_CHECKSUM = 32  # characters before each entry's log-probs


class Reference:
    """Per-token log-probs, kept on disk by weights, precision, prompt and completion, and shared between runs."""

    def __init__(self, policy: Policy, learner: Learner, identity: str, also: Callable[[Batch], Batch] | None) -> None:
        self._policy, self._learner, self.also = policy, learner, also
        self.path: Path = cache_dir("reference") / f"{digest(identity.encode())}.sqlite"
        self._damaged = 0

    def logprobs(self, batch: Batch) -> Tensor:
        """[N, T], for a step's batch, the evaluation batch, a part of either, or what `also` makes of them."""
        out = np.zeros((len(batch.index), batch.width), np.float32)
        for row, key in zip(out, (key for example in batch.examples for key in _keys(example)), strict=True):
            if (logps := self._get(key)) is None:
                raise MinirlError(
                    f"the reference has no scores for these rows in {self.path}. If the file was damaged, "
                    "the same command scores them again. A recipe that makes rows of its own must name them with `also`"
                )
            row[: len(logps)] = logps
        return batch.tensor(out)

    def prepare(self, batches: Iterable[Batch], total: int) -> None:
        """Score what is not yet known, batch by batch as it will be trained on, so that the rounding is the same."""
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):  # a full disk or a lock, not damage
                raise MinirlError(f"cannot use the reference cache {self.path}: {error}") from error
            console.warn(f"the reference cache {self.path} is damaged ({error}): scoring again")
            self._db.close()
            self.path.unlink(missing_ok=True)
            self._open()
        scored = 0
        for batch in console.track(batches, "reference", total):
            for planned in [batch, self.also(batch)] if self.also else [batch]:
                scored += self._score(planned)
        if self._damaged:
            console.warn(f"the reference cache {self.path} had damaged entries, which were scored again")
        console.note(f"reference: scored {scored:,} rows" if scored else "reference: all rows were in the cache")

    def close(self) -> None:
        if hasattr(self, "_db"):
            self._db.close()

    def _open(self) -> None:
        self._db = sqlite3.connect(self.path, timeout=600)
        self._db.execute("CREATE TABLE IF NOT EXISTS logps (key TEXT PRIMARY KEY, value BLOB)")
        if (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)

    def _get(self, key: str) -> np.ndarray | None:
        found = self._db.execute("SELECT value FROM logps WHERE key = ?", (key,)).fetchone()
        if found is None:
            return None
        if not isinstance(found[0], bytes) or found[0] != _entry(key, found[0][_CHECKSUM:]):
            self._damaged += 1
            with self._db:
                self._db.execute("DELETE FROM logps WHERE key = ?", (key,))
            return None
        return np.frombuffer(found[0], "<f4", offset=_CHECKSUM)

    def _score(self, batch: Batch) -> int:
        missing = [row for row, e in enumerate(batch.examples) if sum(self._get(key) is None for key in _keys(e))]
        if not (missing := sorted(set(self._learner.runtime.gather(missing)))):
            return 0
        part = batch.rows(missing)
        logps = self._learner.score(part, self._policy.logprobs, per="row").cpu().numpy().astype("<f4")
        keyed = (pair for e in part.examples for pair in zip(_keys(e), e.completions, strict=True))
        entries = [(key, _entry(key, row[: len(c)].tobytes())) for (key, c), row in zip(keyed, logps, strict=True)]
        try:
            with self._db:  # an entry never changes, so another run cannot alter what this one has trained on
                self._db.executemany("INSERT OR IGNORE INTO logps VALUES (?, ?)", entries)
        except sqlite3.Error as error:
            raise MinirlError(f"cannot write the reference cache {self.path}: {error}") from error
        return len(missing)


def _keys(example: Example) -> list[str]:
    trained: Sequence = example.trained or [None] * len(example.completions)
    return [digest(repr((example.prompt, *own)).encode()) for own in zip(example.completions, trained, strict=True)]


def _entry(key: str, logps: bytes) -> bytes:
    return digest(key.encode() + logps).encode() + logps
