"""Finding a run's model in order to read it, while the run may be training and pruning its checkpoints."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from minirl import console, files
from minirl.config.overrides import literal
from minirl.errors import InputError
from minirl.files import cache_dir
from minirl.models.source import ModelSource
from minirl.pins import Pins
from minirl.runs import checkpoints
from minirl.runs.checkpoints import Checkpoints
from minirl.runs.former_models import source_class
from minirl.runs.run_folder import read_record


def trained_model(path: Path, reading: contextlib.ExitStack) -> tuple[Path, dict[str, Any]]:
    """Return a run's or a checkpoint's model, and what is known of it. An unfinished run's is its latest.

    The model's files last until `reading` is closed.
    """
    while True:
        home, record = _locate(path)
        try:
            if (home / checkpoints.STATE).is_file():
                return _held(home, reading), record | {"chosen": None}
            if name := next((name for name in ("policy", "reward") if (home / name).is_dir()), None):
                return home / name, record
        except FileNotFoundError:
            if home.exists():
                raise
        if home.exists():
            raise InputError(f"{path} has no model yet")


def start_of(record: dict[str, Any], trust_remote_code: bool, moved_to: str | None = None) -> ModelSource:
    """Return the model that a saved run started from. Other weights are refused."""
    model = record["config"]["model"]
    pins = Pins.of(record)
    make_source = source_class(pins)
    if moved_to is None:
        name = literal(model["name"])
        revision = model.get("revision")
        named = make_source(name, "the run's model.name", trust_remote_code, revision, pins)
    else:
        named = make_source(moved_to, "--base", trust_remote_code, pins=pins)
    is_pinned = f"{named.name}@{named.revision or 'main'}" in pins.commits
    if is_pinned and not os.path.isdir(named.name):  # noqa: PTH112
        return named  # a commit cannot change
    found = named.having(record["identity"]["model.name"])
    if found:
        return found
    try:
        cause = f"{named.key}: {named.location} has changed since the run started from it"
    except InputError as error:
        cause = str(error)
    raise InputError(f"{cause}. Say where the starting model is now with --base PATH")


def _locate(path: Path) -> tuple[Path, dict[str, Any]]:
    if (path / checkpoints.STATE).is_file():
        try:
            return path, checkpoints.read(path)
        except files.Damaged as error:
            raise InputError(f"{path} is damaged: {error}" if path.exists() else f"{path} has been pruned") from error
    record = read_record(path)
    saved = Checkpoints(path / "checkpoints")
    if saved.steps()[-1:] not in ([], [record.get("published")]) and (newest := saved.newest()):
        console.note(f"{path} has not finished: using {newest[0].name}")
        return newest[0], record
    return path, record


def _held(checkpoint: Path, reading: contextlib.ExitStack) -> Path:
    """Return the checkpoint's model as links to its files, or as copies where the cache is on another disk."""
    names = list(json.loads((checkpoint / files.MANIFEST).read_bytes()))
    model = "policy" if any(name.startswith("policy/") for name in names) else "reward"
    try:
        folder = Path(reading.enter_context(tempfile.TemporaryDirectory(dir=cache_dir("reading")))) / checkpoint.name
        for name in (name for name in names if name.startswith(f"{model}/")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(checkpoint / name, folder / name)
            except OSError:
                shutil.copyfile(checkpoint / name, folder / name)
    except FileNotFoundError:
        raise
    except OSError:  # with no room for a copy, it is read where it lies
        return checkpoint / model
    return folder / model
