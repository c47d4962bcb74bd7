"""A run's folder: who may write to it, where the run goes on from, its logs and its final models.

All reading of saved runs passes through here, and comes out in today's format.
"""

import contextlib
import copy
import itertools
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from minirl import config, console, files
from minirl.config import Job
from minirl.config.overrides import Overrides, as_pairs, escaped
from minirl.config.parsing import can_be_path, dump_yaml
from minirl.errors import InputError
from minirl.files import RUN_FILE
from minirl.pins import Pins
from minirl.runs import migrations
from minirl.runs.checkpoints import Checkpoints, read_checkpoint
from minirl.runs.record import FORMAT, Origin, Record, relocated, require_files

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
COMPARISON = "comparison.json"
EVALUATION = "evaluation.json"
REPORT = "report.html"
CONFIG = "config.yaml"
CARD = "README.md"
MODELS = "policy", "value", "reward"
_OURS = CONFIG, "checkpoints", REPORT, METRICS, SAMPLES, COMPARISON, EVALUATION, *MODELS

Line = dict[str, Any]  # of a log


def is_run(path: Path) -> bool:
    return (path / RUN_FILE).is_file()


def is_evaluation(line: Line) -> bool:
    """Return whether a line of either log belongs to an evaluation."""
    if line.get("split") == "eval":  # a sample
        return True
    return all(name == "step" or name.startswith("eval/") for name in line)


def origin_of(record: Record) -> Origin:
    """Return what a saved run has settled. Without a record, that is nothing yet."""
    if "pins" not in record:
        return Origin()
    return migrations.origin_class(record)(Pins(**copy.deepcopy(record["pins"])))


def load_job(source: str | os.PathLike | Mapping[str, Any], overrides: Overrides = ()) -> Job:
    """Return the job of a config, which here may also be a run's folder or its config.yaml."""
    if isinstance(source, Mapping) or not can_be_path(os.fspath(source)):
        return config.load(source, overrides)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path would raise for an unknown user
    folder = path.parent if path.name == CONFIG else path
    if not is_run(folder) or not (folder / CONFIG).is_file():
        return config.load(source, overrides)
    pairs = as_pairs(overrides)
    return config.load(RunStore(folder).saved_config(pairs), pairs)


class StartingPoint(NamedTuple):
    """Where a run goes on from. A new one has only its `folder`."""

    folder: Path
    checkpoint: Path | None
    # What the new settings must agree with: the checkpoint's state or, if the run was stopped
    # before its first checkpoint, its record.
    state: Record
    history: Record  # the record of the run whose logs lead up to the checkpoint
    is_branch: bool  # the checkpoint is another run's
    branched_from: str | None  # the checkpoint that this run left another at, now or earlier

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.state["step"] if self.checkpoint else 0


class RunStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record: Record = {}

    # Reading.

    @classmethod
    def open(cls, path: Path) -> "RunStore":
        """Return the store of a run that exists, with its record read."""
        if not is_run(path):
            raise InputError(f"{path} is not a run's folder: it has no {RUN_FILE}")
        store = cls(path)
        store.record = relocated(migrations.upgraded(store._raw_record(), path), path)
        return store

    def _raw_record(self) -> Record:
        with contextlib.suppress(ValueError):
            record = json.loads((self.path / RUN_FILE).read_bytes())
            if isinstance(record, dict):
                return record
        mend = 'Replace its text with {"format": 1}, and run the config again'
        raise InputError(f"{self.path / RUN_FILE} is damaged. {mend}")

    def saved_config(self, overrides: list[tuple[str, Any]]) -> dict[str, Any]:
        """Return the run's config.yaml, with the user's edits, and its paths as they are now."""
        tree = config.read_file(self.path / CONFIG)
        record = self._raw_record()
        with contextlib.suppress(KeyError, TypeError):  # an earlier format finds its paths by this
            tree["output_dir"] = record["config"]["output_dir"]
        record = migrations.upgraded(record | {"config": tree}, self.path)
        record = relocated(record, self.path)
        require_files(record["config"], record["paths"], overrides)
        return record["config"] | {"output_dir": escaped(str(self.path))}

    def lines(self, name: str) -> Iterator[Line]:
        """Yield the lines of a log, without a last one that a kill has cut short."""
        path = self.path / name
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):
                    return
                try:
                    line = json.loads(text)
                    int(line["step"])  # every line has one
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(f"{path}, line {number} is damaged. Delete that line to go on") from error
                yield line

    def results(self, name: str) -> list[dict[str, Any]]:
        """Return the records of a file that the end of a run writes, or none before that."""
        path = self.path / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else []
        except ValueError as error:
            raise InputError(f"{path} is damaged. Delete it, and run the config again") from error

    # Starting.

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. A run that is refused before it begins leaves no folder."""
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

    def starting_point(self, resume: str) -> StartingPoint:
        """Return where the run goes on from, under the setting `resume`. Nothing is written yet."""
        if is_run(self.path):
            self.record = RunStore.open(self.path).record
        else:
            for name in _OURS:
                if (self.path / name).exists():
                    raise InputError(f"output_dir: {self.path} is no run, and a run would overwrite its {name}")
        logged_steps = [line["step"] for line in self.lines(METRICS)]
        has_trained = any(logged_steps) or bool(self.checkpoints.steps())
        if resume == "never" and has_trained:
            raise InputError(f"resume is never, and {self.path} holds a run. Choose another output_dir")

        found = self._find_checkpoint(resume, has_trained)
        branched_from = self.record.get("branched_from")
        if found is None:
            state = self.record if has_trained and "config" in self.record else {}
            return StartingPoint(self.path, None, state, {}, False, branched_from)
        checkpoint, state = found
        history = {"held_out": state["held_out"]}  # for a checkpoint with no record around it
        folder = self._history(checkpoint).path
        if is_run(folder):
            history |= RunStore.open(folder).record
        is_branch = checkpoint.resolve() != self.checkpoints.path(state["step"]).resolve()
        return StartingPoint(self.path, checkpoint, state, history, is_branch, branched_from)

    def _find_checkpoint(self, resume: str, has_trained: bool) -> tuple[Path, Record] | None:
        """Return the checkpoint to go on from and its state, or None to begin at step 1."""
        own = self.checkpoints.newest()
        if own and own[1]["step"] < self.record.get("branch_step", 0):
            own = None  # it is only a copy of the best step of the run that this one left
        if resume in ("auto", "never"):
            if own:
                return own
            if "branched_from" in self.record:
                return self._other_checkpoint(self.record["branched_from"])
            models = [name for name in MODELS if (self.path / name).exists()]
            if models:
                problem = f"{self.path} has a finished {models[0]}/ and no checkpoint"
                raise InputError(f"output_dir: {problem}. Choose another")
            return None

        named = Path(resume).expanduser().resolve()
        is_same_branch = self._has_branched_from(named)
        if own and (named == own[0].resolve() or is_same_branch):
            return own
        if has_trained and not is_same_branch:
            raise InputError(f"resume: going on from {resume} would overwrite {self.path}. Give a new output_dir")
        return self._other_checkpoint(resume)

    def _other_checkpoint(self, name: str) -> tuple[Path, Record]:
        """Return another run's checkpoint and its state, and note that this run branches there."""
        path = Path(name).expanduser().resolve()
        try:
            state = read_checkpoint(path)
        except (files.Damaged, NotADirectoryError) as error:
            raise InputError(f"resume must be auto, never or a whole checkpoint; {name}: {error}") from error
        self.record["branched_from"] = str(path)
        return path, state

    def _has_branched_from(self, checkpoint: Path) -> bool:
        origin = Path(self.record.get("branched_from", ""))
        if origin.resolve() == checkpoint:
            return True
        # It may have been pruned since, and then cannot be followed through a move.
        return not origin.exists() and origin.parts[-3:] == checkpoint.parts[-3:]

    def _history(self, checkpoint: Path | None) -> "RunStore":
        """Return the run whose logs lead up to a checkpoint: this one, or the one that it left."""
        if checkpoint and is_run(checkpoint.parent.parent):
            return RunStore(checkpoint.parent.parent)
        return self

    def was_evaluated(self, start: StartingPoint) -> bool:
        """Return whether the logs have an evaluation of the checkpoint's step."""
        lines = self._history(start.checkpoint).lines(METRICS)
        return any(is_evaluation(line) and line["step"] == start.step for line in lines)

    def begin(
        self,
        start: StartingPoint,
        description: Record,
        *,
        evaluation_due: bool = False,
        new_evaluations: list[Line] | None = None,
    ) -> None:
        """Write down what the run is, and cut its logs back to where it goes on.

        With `evaluation_due`, the step's own evaluation is cut too, since it will be made again. If
        the held-out rows have changed, `new_evaluations` take the place of all earlier ones.
        """
        record = {"id": uuid.uuid4().hex[:12], **self.record}
        record |= {"format": FORMAT, "finished": None, **description}
        if new_evaluations is not None:
            record["held_out"] = {}  # it names the new rows only once the logs are free of the old
        self.update_record(**record)
        tree = {key: value for key, value in description["config"].items() if key != "output_dir"}
        files.write_text(self.path / CONFIG, dump_yaml(tree))

        files.remove_leftovers(self.path)
        files.remove_leftovers(self.checkpoints.folder)
        self.checkpoints.set_aside_after(start.step)
        if start.checkpoint is None:  # an attempt that took no step may have had another model
            files.remove_folder(self.checkpoints.path(0))
        for name in EVALUATION, COMPARISON:  # they are of the model that the run last ended with
            (self.path / name).unlink(missing_ok=True)

        self._cut_logs(start, evaluation_due, new_evaluations)
        if new_evaluations is not None:
            self.update_record(held_out=description["held_out"])

    def _cut_logs(self, start: StartingPoint, evaluation_due: bool, new_evaluations: list[Line] | None) -> None:
        """Make this run's logs of the lines that lead up to the starting point."""

        def is_kept(line: Line) -> bool:
            if start.checkpoint is None or line["step"] > start.step:
                return False
            if not is_evaluation(line):
                return True
            return new_evaluations is None and not (evaluation_due and line["step"] == start.step)

        history = self._history(start.checkpoint)
        for name in METRICS, SAMPLES:
            if not (history.path / name).exists():
                continue
            lines: Iterable[Line] = filter(is_kept, history.lines(name))
            if new_evaluations is not None:
                shutil.copyfile(history.path / name, self._earlier(name))
                lines = itertools.chain(new_evaluations if name == METRICS else (), lines)
            files.write_text(self.path / name, map(_json_line, lines))

    def _earlier(self, name: str) -> Path:
        """Return a free place to keep an old file or folder in, such as `policy-earlier-1`."""
        path = self.path / name
        places = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
        return next(place for place in places if not place.exists())

    # Writing.

    def update_record(self, **changes: Any) -> None:
        self.record |= changes
        files.write_json(self.path / RUN_FILE, self.record)

    def log(self, name: str, lines: Iterable[Line]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(map(_json_line, lines))

    def save(self, parts: Mapping[str, Any], state: Record, *, writes: bool) -> None:
        """Save a checkpoint. Every process calls this, and only one `writes`."""
        for name in METRICS, SAMPLES:  # a checkpoint must not be ahead of the logs
            if writes and (self.path / name).exists():
                files.sync(self.path / name)
        self.checkpoints.save(parts, state, writes=writes)

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """Give a folder to fill, which then becomes the final model `name`.

        Other runs may have started from the model that was there, and the user may have added files
        to it. It is therefore renamed, unless only its card differs and that is as a run wrote it.
        """
        new_files: dict[str, str] = {}

        def retire(old: Path) -> None:
            if not old.exists() and not old.is_symlink():
                return
            old_files = {} if old.is_symlink() else files.checksums(old)
            has_our_card = old_files.get(CARD) in self.record["written"]
            is_same_model = old_files | {CARD: new_files[CARD]} == new_files
            if has_our_card and is_same_model:
                files.remove_folder(old)
                return
            kept = old.rename(self._earlier(name))
            console.note(f"what was in {old} is kept in {kept}")

        with files.write_folder(self.path / name, retire) as folder:
            yield folder
            new_files |= files.checksums(folder)
            our_cards = {*self.record.get("written", ()), new_files[CARD]}
            self.update_record(written=sorted(our_cards))


def _json_line(line: Line) -> str:
    """Return a line of strict JSON, which has null in the place of NaN and infinity."""
    strict = {}
    for name, value in line.items():
        is_no_number = isinstance(value, float) and not math.isfinite(value)
        strict[name] = None if is_no_number else value
    return json.dumps(strict) + "\n"
