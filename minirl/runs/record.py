"""A run's record says what the run is. `run.json` holds one, and so does each checkpoint's state.

This file has what the rest of minirl takes from a record: what the run settled when it began, and
where its files are, now that its folder or its whole project may have moved.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

from minirl.config import Job, schema
from minirl.config.job import exists, split_name
from minirl.config.overrides import escaped, literal
from minirl.config.settings import ModelSettings
from minirl.data.prepare import Preparer
from minirl.errors import InputError
from minirl.files import CONFIGS
from minirl.models.source import ModelSource
from minirl.pins import Pins

FORMAT = 3
Record = dict[str, Any]


class Origin:
    """What a run settled when it began, and keeps to: its pins, and how it reads models and rows.

    A run that began under an earlier release has a subclass, which `migrations.py` defines.
    """

    format = FORMAT
    source_class = ModelSource
    preparer = Preparer
    always_truncates = False  # reward models and episodes cut long text, whatever the config says
    evaluates_trained_rows = False  # the curves keep held-out rows whose prompts are trained on
    rows_choose_tools = True  # in episodes, by their column `tools`
    takes_doubtful_answers = False  # built-in rewards leave those unrated, and do not refuse them

    def __init__(self, pins: Pins | None = None) -> None:
        self.pins = pins or Pins()

    def start(self, settings: ModelSettings) -> ModelSource:
        """Return the model that the run starts from."""
        return self.source_class.start(settings, self.pins)

    def source(self, name: str, key: str, trust_remote_code: bool, revision: str | None = None) -> ModelSource:
        return self.source_class(name, key, trust_remote_code, revision, self.pins)

    def with_earlier_types(self, job: Job, earlier: Job) -> Job:
        """Return the job with its values read as the types that the `earlier` one gave them."""
        return job

    def state_dict(self) -> Record:
        return {"began_in_format": self.format, "pins": asdict(self.pins)}


def relocated(record: Record, folder: Path) -> Record:
    """Return a record with its paths as they are for a run that is in `folder` now."""
    if not isinstance(record.get("config"), dict):
        return record
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 - Path.absolute keeps ".."
    moves = {}
    for saved in record["paths"]:
        path, name = split_name(literal(saved))
        moves[saved] = escaped(_found(path, record, folder) + name)
    config = schema.map_leaves(record["config"], lambda _, value: moves.get(value, value))
    changes = {"config": config, "paths": sorted(moves.values()), "folder": str(folder)}
    if "branched_from" in record:
        changes["branched_from"] = _found(record["branched_from"], record, folder)
    return record | changes


def _found(path: str, record: Record, folder: Path) -> str:
    """Return where a file is now, or where it was if it is nowhere."""
    return next(filter(exists, _places(PurePath(path), PurePath(record["folder"]), folder)), path)


def _places(path: PurePath, old_folder: PurePath, folder: Path) -> Iterator[str]:
    """Yield where a file may be, the likeliest first."""
    # Its place as seen from the run comes first, so that a copy of a project reads its own files.
    if old_folder.is_absolute() and old_folder.drive == folder.drive:
        yield os.path.normpath(folder / os.path.relpath(path, old_folder))
    yield str(path)
    if path.parent.name == "inputs":
        yield str(folder / "inputs" / path.name)
    if path.parts[-3:-1] == ("configs", "data"):  # of another installation of minirl
        yield str(CONFIGS / "data" / path.name)

    # An earlier format noted the run's folder relative to its project. That says where the project
    # is now, but not where it was, so each tail of the path is tried under it.
    depth = len(old_folder.parts)
    if not old_folder.is_absolute() and depth and folder.parts[-depth:] == old_folder.parts:
        project = folder.parents[depth - 1]
        for start in range(1, len(path.parts)):
            yield str(project.joinpath(*path.parts[start:]))


def require_files(config: dict[str, Any], paths: list[str], overrides: Iterable[tuple[str, Any]] = ()) -> None:
    """Refuse a saved config whose `paths` are gone and not overridden, and name them all."""
    overridden = tuple(f"{key}." for key, _ in overrides)
    missing = []
    for place, value in schema.leaves(config).items():
        key = ".".join(place)
        if value not in paths or f"{key}.".startswith(overridden):
            continue
        file, _ = split_name(literal(value))
        if not exists(file):
            missing.append(f"\n  {key}: {literal(value)}")
    if missing:
        listed = "".join(missing)
        raise InputError(f"the run's files are not where they were:{listed}\nGive each as KEY=PATH")
