"""Finds what a data path stands for, and reads its rows.

A path is a file, a glob, a folder with or without splits, or the name of a data set on the hub.
"""

import difflib
import glob
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from minirl import hub
from minirl.config.settings import DataSettings, RowKind
from minirl.data import readers
from minirl.data.columns import Columns, column_names, has_images
from minirl.data.layouts import LABELS, Row, parse_row
from minirl.data.readers import SUFFIXES, Record, format_of
from minirl.errors import InputError
from minirl.files import digest_file, locate
from minirl.pins import Pins
from minirl.text import check_limits, find_encoding, normalise_name

_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state")
_SAMPLE = 100  # rows that show what `label` holds, and whether there are images


@dataclass(frozen=True)
class DataSource:
    """Local files, or one split of a data set from the hub."""

    name: str
    files: tuple[Path, ...] = ()
    dataset: Any = None  # a `datasets.Dataset`

    def records(self, settings: DataSettings, detect: Callable[[Path], str] = find_encoding) -> Iterator[Record]:
        """Return the first `settings.limit` records. `detect` finds a file's encoding."""
        records: Iterator[Record]
        if self.dataset is not None:
            batches = self.dataset.with_format("arrow").iter(readers.ARROW_BATCH)
            records = readers.read_arrow_batches(batches, self.name)
        else:
            names = column_names(settings)
            encoding = settings.encoding
            records = (
                record._replace(folder=file.parent)
                for file in self.files
                for record in readers.read_file(file, names, encoding, detect)
            )
        return islice(records, settings.limit)

    def identity(self) -> list[str]:
        """Return a key that changes with the content, and not with the files' names or dates."""
        if self.dataset is not None:
            return [self.name, self.dataset._fingerprint]
        try:
            return [format_of(file) + digest_file(file) for file in self.files]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}") from error


# Finding a source


def find_source(
    path: str,
    subset: str | None = None,
    split: str | None = None,
    *,
    held_out: bool = False,
    pins: Pins | None = None,
) -> DataSource:
    """Return the source that `path` names. What is on disk comes before what is on the hub.

    Without `split`, data that has splits gives `train`, or if `held_out` its validation or test
    split. `pins` holds the hub commits that the run has settled on.
    """
    if not path.strip():
        raise InputError("the data path is empty")
    local = Path(locate(path))
    if local.is_dir():
        return _find_in_folder(local / subset if subset else local, split, held_out)

    files = _matching_files(local)
    if files and (subset or split):
        advice = "subsets and splits need a folder"
        raise InputError(f"{path} names files, so it has no {subset or split!r}: {advice}")
    if files:
        return DataSource(path, files)

    missing = f"{path}: there is no such file or folder"
    siblings = [str(sibling) for sibling in local.parent.glob("*")]
    similar = difflib.get_close_matches(str(local), siblings, n=1, cutoff=0.8)
    if similar:
        missing += f" (did you mean {similar[0]}?)"
    if not _HUB_NAME.fullmatch(path) or format_of(local) in SUFFIXES:
        raise InputError(missing)

    import datasets

    try:
        commit = hub.dataset_commit(path, pins or Pins())
        dataset = datasets.load_dataset(path, subset, split=split, revision=commit)
    except Exception as error:  # the hub client, the network and the builders share no base class
        cause = hub.cause(error)
        raise InputError(f"{missing}, and it did not load from the hub: {cause}") from error
    if split is None:
        split = _default_split(path, list(dataset), held_out)
        dataset = dataset[split]
    return DataSource(f"{path} ({split})", dataset=dataset)


def _matching_files(pattern: Path) -> tuple[Path, ...]:
    if pattern.is_file():  # its name may hold brackets, which a glob would misread
        return (pattern,)
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return tuple(match for match in sorted(matches) if match.is_file())


def _default_split(name: str, splits: list[str], held_out: bool) -> str:
    if held_out and len(splits) == 1:
        return splits[0]
    preferred = _HELD_OUT_SPLITS if held_out else ("train",)
    for split in preferred:
        if split in splits:
            return split
    setting = "data.eval_split" if held_out else "data.split"
    raise InputError(f"{name}: set {setting} to one of {', '.join(splits)}")


def _find_in_folder(folder: Path, split: str | None, held_out: bool) -> DataSource:
    """Return a folder's data files. Their paths name their splits, as `save_to_disk` has it too."""
    every = [file for file in sorted(folder.rglob("*")) if _is_data_file(file, folder)]
    if not every:
        raise InputError(f"{folder}: no data files ({', '.join(SUFFIXES)}) are there")
    names = {file: str(file.relative_to(folder)).lower() for file in every}

    def files_of(split: str) -> tuple[Path, ...]:
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        return tuple(file for file in every if word.search(names[file]))

    if split is None:
        splits = [name for name in ("train", *_HELD_OUT_SPLITS) if files_of(name)]
        if not splits:
            return DataSource(str(folder), tuple(every))
        in_a_split = set(chain.from_iterable(map(files_of, splits)))
        stray = [file for file in every if file not in in_a_split]
        # In a saved `DatasetDict`, such files are splits with names of their own.
        if stray and not (folder / "dataset_dict.json").exists():
            advice = "Set data.split, or give a glob"
            raise InputError(f"{folder} has splits, but {stray[0]} is in none. {advice}")
        split = _default_split(str(folder), splits, held_out)

    files = files_of(split)
    if not files:
        listed = ", ".join(names.values())[:300]
        raise InputError(f"{folder}: no file is named for the split {split!r}. It has {listed}")
    parents = sorted({str(file.parent) for file in files})
    if len(parents) > 1:  # several subsets, or `train_sft` beside `train_prefs`
        advice = "Give one of them, or a glob, as the path"
        raise InputError(f"{split!r} is in both {parents[0]} and {parents[1]}. {advice}")
    return DataSource(f"{folder} ({split})", files)


def _is_data_file(file: Path, folder: Path) -> bool:
    if not file.is_file() or format_of(file) not in SUFFIXES or file.stem.lower() in _NOT_DATA:
        return False
    if file.match("cache-*.arrow"):  # `datasets` leaves the results of `map` beside the data
        return False
    return not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)


# Reading its rows


@contextmanager
def errors_at(where: str) -> Iterator[None]:
    """Put a row's place before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def read_rows(
    source: DataSource, kind: RowKind, settings: DataSettings, columns_class: type[Columns] = Columns
) -> Iterator[Row]:
    """Return the source's first `settings.limit` rows, as a recipe of this kind sees them."""
    records = source.records(settings)
    sample = list(islice(records, _SAMPLE))
    records = chain(sample, records)
    if any(has_images(record, settings) for record in sample):
        settings = replace(settings, as_chat=True)  # also for the rows that have no image
        records = (record._replace(among_images=True) for record in records)
    is_mapped = settings.columns or settings.prompt_template is not None
    if kind == "completions" and is_mapped and _label_is_a_class(sample, settings):
        settings = replace(settings, columns=settings.columns | {"label": ""})
    return parse_records(records, kind, settings, columns_class)


def parse_records(
    records: Iterable[Record],
    kind: RowKind,
    settings: DataSettings,
    columns_class: type[Columns] = Columns,
) -> Iterator[Row]:
    """Yield each record as a row. All must have the layout of the first."""
    layout = None
    for record in records:
        with errors_at(record.where):
            check_limits(record.values)
            row = parse_row(columns_class(record, settings), kind)
            layout = layout or row.layout
            # Otherwise a row that lacks its prompt would pass as a pair whose prompt is implicit.
            if row.layout != layout:
                raise InputError(_layout_mismatch(row.layout, layout))
        yield row


def _layout_mismatch(layout: str, expected: str) -> str:
    message = f"the row's layout is ({layout}), but earlier rows have ({expected})"
    same_columns = layout.partition(",")[0] == expected.partition(",")[0]
    return f"{message}. Set data.as_chat=true" if same_columns else message


def _label_is_a_class(sample: Sequence[Record], settings: DataSettings) -> bool:
    """Return whether `label` is a class, as in sentiment data, and no verdict on the reply.

    Read as a verdict, it would drop every row of class 0. It can be a class only where the user has
    chosen the prompt or the completion, and has not named `label`.
    """
    mapping = {}
    for ours, theirs in settings.columns.items():
        mapping[normalise_name(ours)] = normalise_name(theirs)
    maps_text = "prompt" in mapping or "completion" in mapping
    if "label" in mapping or not (maps_text or settings.prompt_template is not None):
        return False

    rows = []
    for record in sample:
        with suppress(InputError):  # it is raised again when the row is read
            rows.append(Columns(record, settings))
    rows = [row for row in rows if str(row.values.get("label", "")).strip() not in ("", "None")]
    if not rows:
        return False

    completion_column = mapping.get("completion", "")
    if completion_column.startswith("label"):  # the model is to write the class's name
        return True
    labels = [str(row.values["label"]).strip().lower() for row in rows]
    if any(label in LABELS and label.isalpha() for label in labels):  # as `true` or `no`
        return False
    if not set(labels) <= set(LABELS):
        return True

    # 0 and 1 are verdicts, unless they decide the completion or stand beside a `text` to classify.
    completions = [str(row.values.get("completion")) for row in rows]
    combinations = set(zip(labels, completions, strict=True))
    decides_completion = len(combinations) == len(set(labels)) < len(rows)
    classifies_text = "text" in rows[0].original and completion_column != "text"
    return decides_completion or classifies_text
