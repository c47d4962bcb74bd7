"""The config in a run's record, once the run's folder or its whole project may have moved."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from minirl.config import schema
from minirl.config.job import exists, split_name
from minirl.config.overrides import escaped, literal
from minirl.config.settings import Config
from minirl.errors import InputError
from minirl.files import CONFIGS, shipped_recipes

Record = dict[str, Any]


def opened(record: Record, folder: Path) -> Record:
    """Return a run's record or a checkpoint's state, with its paths as they are for a run that is in `folder` now."""
    if not isinstance(record.get("config"), dict):
        return record
    if "paths" not in record:
        record = _with_paths(record)
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 - Path.absolute keeps ".."
    moves = {}
    for saved in record["paths"]:
        path, name = split_name(literal(saved))
        moves[saved] = escaped(_found(path, record, folder) + name)
    config = schema.map_leaves(record["config"], lambda _, value: moves.get(value, value))
    moved = {"config": config, "paths": sorted(moves.values()), "folder": str(folder)}
    if "branched_from" in record:
        moved["branched_from"] = _found(record["branched_from"], record, folder)
    return record | moved


def _found(path: str, record: Record, folder: Path) -> str:
    return next(filter(exists, _places(PurePath(path), record, folder)), path)


def _places(path: PurePath, record: Record, folder: Path) -> Iterator[str]:
    """Where a file may be, the likeliest first. A copy of a project reads its own files, and not the original's."""
    began = PurePath(record.get("folder") or literal(str(record["config"].get("output_dir", ""))))
    if began.is_absolute() and began.drive == folder.drive:
        yield os.path.normpath(folder / os.path.relpath(path, began))
    yield str(path)
    if path.parent.name == "inputs":
        yield str(folder / "inputs" / path.name)
    if path.parts[-3:-1] == ("configs", "data"):  # of an earlier installation
        yield str(CONFIGS / "data" / path.name)
    # Before format 3, a run noted its folder only as it was named, relative to the project's.
    if not began.is_absolute() and began.parts and folder.parts[-len(began.parts) :] == began.parts:
        project = folder.parents[len(began.parts) - 1]
        yield from (str(project.joinpath(*path.parts[start:])) for start in range(1, len(path.parts)))


def _with_paths(record: Record) -> Record:
    """Before format 3, a record did not list its paths, and did not escape `${` inside lists and mappings."""
    config, paths = record["config"], []
    shared = schema.fields(Config)
    began = record.get("format") in (1, 2)

    def migrated(place: tuple[str, ...], value: Any) -> Any:
        if not isinstance(value, str):
            return value
        rule = schema.find(Config, place).rule
        if (rule.path if place[0] in shared else config.get("recipe") in shipped_recipes()) and os.path.isabs(value):  # noqa: PTH117
            paths.append(value)
        return escaped(value) if began and "args" in place[:-1] and "${oc." not in value else value

    return record | {"config": schema.map_leaves(config, migrated), "paths": paths}


def require_files(record: Record, overrides: Iterable[tuple[str, Any]] = ()) -> None:
    """Refuse a saved config whose files are gone, and name them all. What is overridden is not needed."""
    replaced = [f"{key}." for key, _ in overrides]
    missing = [
        f"\n  {'.'.join(place)}: {literal(value)}"
        for place, value in schema.leaves(record["config"]).items()
        if value in record["paths"]
        and not exists(split_name(literal(value))[0])
        and not f"{'.'.join(place)}.".startswith(tuple(replaced))
    ]
    if missing:
        raise InputError(f"the run's files are not where they were:{''.join(missing)}\nGive each as KEY=PATH")
