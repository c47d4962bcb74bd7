"""A run's folder: who may write to it, whether it may be continued, and its logs."""

import contextlib
import itertools
import json
import math
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from minirl import files
from minirl.config import saved
from minirl.config.parsing import dump_yaml
from minirl.errors import InputError
from minirl.files import RUN_FILE
from minirl.runs import checkpoints
from minirl.runs.checkpoints import Checkpoints

METRICS, SAMPLES, COMPARISON, EVALUATION = "metrics.jsonl", "samples.jsonl", "comparison.json", "evaluation.json"
EARLIER = "earlier_evaluations.jsonl"  # lines of the logs whose held-out rows the run no longer has
MODELS = "policy", "value", "reward"
_OURS = "config.yaml", "checkpoints", "report.html", METRICS, SAMPLES, COMPARISON, EVALUATION, *MODELS


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A log's records, one at a time, without a last line that a kill cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate((line for line in file if line.endswith(b"\n")), 1):
            try:
                record = json.loads(line)
                int(record["step"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path}, line {number} is damaged. Delete that line to go on") from error
            yield record


def read_list(path: Path) -> list[dict[str, Any]]:
    """The records of a file that the end of a run writes, or none if the run has not got there."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else []
    except ValueError as error:
        raise InputError(f"{path} is damaged. Delete it, and run the config again") from error


def _line(record: dict[str, Any]) -> str:
    """Strict JSON has no NaN."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(finite) + "\n"


def is_evaluation(line: dict[str, Any]) -> bool:
    """For a line of either log."""
    return "lr" not in line and line.get("split") != "train"


def is_run(path: Path) -> bool:
    return (path / RUN_FILE).is_file()


def read_record(path: Path) -> dict[str, Any]:
    """What the run in `path` says of itself."""
    if not is_run(path):
        raise InputError(f"{path} is not a run's folder: it has no {RUN_FILE}")
    try:
        record = json.loads((path / RUN_FILE).read_bytes())
        checkpoints.check_format(record.get("format"), path)
    except (json.JSONDecodeError, UnicodeError, AttributeError) as error:
        mend = 'Replace its text with {"format": 1}, and run the config again'
        raise InputError(f"{path / RUN_FILE} is damaged. {mend}") from error
    return saved.opened(record, path)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record: dict[str, Any] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """If the run is refused before it begins, no folder is left behind."""
        made = [path for path in [self.path, *self.path.parents] if not path.exists()]
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"output_dir: another process is training in {self.path}") from None
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()
            if not is_run(self.path):
                with contextlib.suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    for path in made:
                        path.rmdir()

    def find_start(self, resume: str) -> tuple[Path | None, dict[str, Any] | None]:
        """The checkpoint to continue from, and the state that the new settings must agree with."""
        if is_run(self.path):
            self.record = read_record(self.path)
        elif taken := [name for name in _OURS if (self.path / name).exists()]:
            raise InputError(f"output_dir: {self.path} is no run, and a run would overwrite its {taken[0]}")
        trained = sum(line["step"] > 0 for line in read_lines(self.path / METRICS)) or self.checkpoints.steps()
        if resume == "never" and trained:
            raise InputError(f"resume is never, and {self.path} holds a run. Choose another output_dir")
        own = self.checkpoints.newest()
        if own and own[1]["step"] < self.record.get("branch_step", 0):  # only the best of the run that this one left
            own = None
        if resume not in ("auto", "never"):
            given = Path(resume).expanduser().resolve()
            if own and (given == own[0].resolve() or self._branched_from(given)):
                return own
            if trained and not self._branched_from(given):
                raise InputError(f"resume: going on from {resume} would overwrite {self.path}. Give a new output_dir")
            try:
                state = checkpoints.read(given)
            except (files.Damaged, NotADirectoryError) as error:
                raise InputError(f"resume must be auto, never or a whole checkpoint; {resume}: {error}") from error
            self.record["branched_from"] = str(given)
            return given, state
        if own is None and "branched_from" in self.record:
            return self.find_start(self.record["branched_from"])
        if own is None and (models := [name for name in MODELS if (self.path / name).exists()]):
            raise InputError(f"output_dir: {self.path} has a finished {models[0]}/ and no checkpoint. Choose another")
        return own or (None, self.record if trained and "config" in self.record else None)

    def _branched_from(self, checkpoint: Path) -> bool:
        """The checkpoint may have been pruned since, and then cannot be followed through a move."""
        origin = Path(self.record.get("branched_from", ""))
        return origin.resolve() == checkpoint or (not origin.exists() and origin.parts[-3:] == checkpoint.parts[-3:])

    def history(self, start: Path | None) -> Path:
        """The run whose logs lead up to the checkpoint: this one, or the one that it branches from."""
        return start.parent.parent if start and is_run(start.parent.parent) else self.path

    def begin(self, description: dict[str, Any], start: Path | None, step: int, *, evaluation_due: bool) -> None:
        """Note what the run is, and cut its logs back to `step`."""
        record = {"id": uuid.uuid4().hex[:12], **self.record, "format": checkpoints.FORMAT, "finished": None}
        self.update_record(**record | description)
        tree = {key: value for key, value in description["config"].items() if key != "output_dir"}
        files.write_text(self.path / "config.yaml", dump_yaml(tree))
        for folder in self.path, self.checkpoints.folder:
            files.remove_leftovers(folder)
        self.checkpoints.set_aside_after(step)
        if start is None:  # an attempt that took no step may have had another model
            files.remove_folder(self.checkpoints.path(0))
        for name in EVALUATION, COMPARISON:  # they are of the model as it was when the run last ended
            (self.path / name).unlink(missing_ok=True)
        for name in METRICS, SAMPLES:
            if (log := self.history(start) / name).exists():
                kept = (line for line in read_lines(log) if start and line["step"] <= step)
                kept = (line for line in kept if not (evaluation_due and line["step"] == step and is_evaluation(line)))
                files.write_text(self.path / name, map(_line, kept))

    def replace_evaluations(self, first: list[dict[str, Any]], was: dict[str, Any]) -> None:
        """Move the logs' evaluations aside, each with the settings that it `was` made with. `first` is step 0's."""
        for name in METRICS, SAMPLES:
            if (log := self.path / name).exists():
                self.append(EARLIER, (line | was for line in read_lines(log) if is_evaluation(line)))
                steps = (line for line in read_lines(log) if not is_evaluation(line))
                files.write_text(log, map(_line, itertools.chain(first if name == METRICS else (), steps)))

    def update_record(self, **changes: Any) -> None:
        self.record |= changes
        files.write_json(self.path / RUN_FILE, self.record)

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(map(_line, records))

    def sync_logs(self) -> None:
        for name in METRICS, SAMPLES:
            if (self.path / name).exists():
                files.sync(self.path / name)
