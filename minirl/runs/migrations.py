"""Opening the runs of earlier releases. Only this file and the `former_` ones know their formats.

A record is brought up to date whenever it is read, and is saved so when its run goes on. A run's
weights rest on how its release read models and rows, so its `Origin` keeps to that for good.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minirl.config import Job, schema
from minirl.config.overrides import escaped, literal
from minirl.config.parsing import scalar
from minirl.config.settings import Config
from minirl.errors import InputError
from minirl.files import shipped_recipes
from minirl.pins import Pins
from minirl.runs.former_models import Format1Source, Format2Source
from minirl.runs.former_rows import Format1Preparer, Format2Preparer
from minirl.runs.record import FORMAT, Origin, Record


def upgraded(record: Record, where: Path) -> Record:
    """Return a run's record or a checkpoint's state as today's format has it."""
    saved_in = record.get("format")
    if saved_in not in range(1, FORMAT + 1):
        raise InputError(f"{where} has format {saved_in}, and this minirl reads formats up to {FORMAT}. Upgrade minirl")
    if saved_in == 1:
        record = _from_format_1(record)
    if saved_in in (1, 2):
        record = _from_format_2(record)
    return record | {"format": FORMAT}


def _from_format_1(record: Record) -> Record:
    added: Record = {"pins": {"format_1": True}}
    if "published" in record:
        added["finished"] = {"files": []}
    return added | record


def _from_format_2(record: Record) -> Record:
    record = {"columns": None, **record}
    if "step" in record:  # a checkpoint's state, which may lack these
        tokens = record["best"]["of"][2]
        record.setdefault("held_out", {"digests": [tokens]} if tokens else None)
        record.setdefault("evaluation_due", False)
        record.setdefault("loss_scale", None)

    pins = dict(record.get("pins", {}))
    record["began_in_format"] = 1 if pins.pop("format_1", False) else 2
    record["pins"] = asdict(Pins(**pins))
    record["code"] = {}  # it was hashed in another way, so a change since then cannot be told

    if record.get("held_out"):
        held_out = dict(record["held_out"])
        digests = held_out.pop("digests")
        record["held_out"] = held_out | dict(zip(("tokens", "columns"), digests, strict=False))
    if isinstance(record.get("config"), dict):
        # The folder was noted only as it was named, which may be from the project's folder.
        record["folder"] = literal(str(record["config"].get("output_dir", "")))
        record["paths"] = _paths_in(record["config"])
        record["config"] = schema.map_leaves(record["config"], _with_escaped_args)
    return record


def _paths_in(config: dict[str, Any]) -> list[str]:
    """Return the values that name files, which a record did not list."""
    paths = []
    for place, value in schema.leaves(config).items():
        if place[0] in schema.fields(Config):
            may_be_path = schema.find(Config, place).rule.path
        else:
            may_be_path = config.get("recipe") in shipped_recipes()
        if may_be_path and isinstance(value, str) and Path(value).is_absolute():
            paths.append(value)
    return paths


def _with_escaped_args(place: tuple[str, ...], value: Any) -> Any:
    """A `${` in the text of `args` was saved as it stood, and would now be read as a reference."""
    is_text_in_args = isinstance(value, str) and "args" in place[:-1]
    return escaped(value) if is_text_in_args and "${oc." not in value else value


class _Format2Origin(Origin):
    format = 2
    source_class = Format2Source
    preparer = Format2Preparer
    always_truncates = True
    evaluates_trained_rows = True
    rows_choose_tools = False
    takes_doubtful_answers = True

    def with_earlier_types(self, job: Job, earlier: Job) -> Job:
        """In `args`, `no` was text, and `'007'` or a variable's value was a number."""
        was = schema.leaves(earlier.tree())
        kept = {}
        for path, now in schema.leaves(job.tree()).items():
            is_untyped = path[0] == job.name or "args" in path[:-1] or "chat_template_kwargs" in path[:-1]
            if not is_untyped or path not in was or type(now) is type(was[path]):
                continue
            if _readings(now) & _readings(was[path]):
                kept[".".join(path)] = literal(was[path]) if isinstance(was[path], str) else was[path]

        references = dict(job.references)
        for path, value in schema.leaves(replace(job, references={}).tree()).items():
            is_number = isinstance(value, str) and scalar(value) != value
            if is_number and "args" in path[:-1] and path in references:
                kept[".".join(path)] = scalar(value)
                references[path] = f"${{oc.decode:{references[path]}}}"
        return replace(job.changed(kept), references=references)


def _readings(value: Any) -> set[Any]:
    """Return what a value may have been read as, by one release or another."""
    if not isinstance(value, str):
        return {value}
    return {value, scalar(value), scalar(value.lstrip("0"))}


class _Format1Origin(_Format2Origin):
    format = 1
    source_class = Format1Source
    preparer = Format1Preparer


def origin_class(record: Record) -> type[Origin]:
    former: dict[int, type[Origin]] = {1: _Format1Origin, 2: _Format2Origin}
    return former.get(record["began_in_format"], Origin)
