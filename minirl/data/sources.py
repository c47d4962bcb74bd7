"""Finds what a data path stands for: files, a saved data set, or one on the hub."""

import difflib
import glob
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl import hub
from minirl.data.readers import SUFFIXES, Record, format_of, numbered, read_file
from minirl.errors import InputError
from minirl.files import digest_file, locate
from minirl.pins import Pins
from minirl.text import find_encoding

HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state")


@dataclass(frozen=True)
class DataSource:
    name: str
    files: tuple[Path, ...] = ()
    dataset: Any = None  # a `datasets.Dataset` from the hub

    def records(
        self, names: Collection[str], encoding: str | None, detect: Callable[[Path], str] = find_encoding
    ) -> Iterator[Record]:
        if self.dataset is not None:
            yield from numbered(self.dataset.with_format("arrow").iter(256), self.name)
        for file in self.files:
            yield from read_file(file, names, encoding, detect)

    def identity(self) -> list[str]:
        """Changes whenever the content does, whatever the files' names and dates."""
        if self.dataset is not None:
            return [self.name, self.dataset._fingerprint]
        try:
            return [format_of(file) + digest_file(file) for file in self.files]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}") from error


def find(
    path: str, subset: str | None = None, split: str | None = None, *, held_out: bool = False, pins: Pins | None = None
) -> DataSource:
    """Without `split`, data that has splits gives `train`, or if `held_out` its validation or test split."""
    if not path.strip():
        raise InputError("the data path is empty")
    local = Path(locate(path))
    if local.is_dir():
        return _folder(local / subset if subset else local, split, held_out)
    matches = [local] if local.is_file() else sorted(map(Path, glob.glob(str(local), recursive=True)))  # noqa: PTH207
    if files := tuple(match for match in matches if match.is_file()):
        if subset or split:
            raise InputError(f"{path} names files, so it has no {subset or split!r}: subsets and splits need a folder")
        return DataSource(path, files)

    siblings = [str(sibling) for sibling in local.parent.glob("*")]
    near = difflib.get_close_matches(str(local), siblings, n=1, cutoff=0.8)
    missing = f"{path}: there is no such file or folder" + (f" (did you mean {near[0]}?)" if near else "")
    if not _HUB_NAME.fullmatch(path) or format_of(local) in SUFFIXES:
        raise InputError(missing)
    import datasets

    try:
        dataset = datasets.load_dataset(path, subset, split=split, revision=hub.dataset_commit(path, pins or Pins()))
    except Exception as error:  # the hub client, the network and the builders each have errors of their own
        raise InputError(f"{missing}, and it did not load from the hub: {hub.cause(error)}") from error
    if split is None:
        split = _default_split(path, list(dataset), held_out)
        dataset = dataset[split]
    return DataSource(f"{path} ({split})", dataset=dataset)


def _default_split(name: object, splits: list[str], held_out: bool) -> str:
    for split in (*HELD_OUT, *(splits if len(splits) == 1 else ())) if held_out else ("train",):
        if split in splits:
            return split
    raise InputError(f"{name}: set data.{'eval_split' if held_out else 'split'} to one of {', '.join(splits)}")


def _folder(folder: Path, split: str | None, held_out: bool) -> DataSource:
    """A folder's data files. Their paths name their splits, which also covers `save_to_disk` folders."""
    names = {
        file: str(file.relative_to(folder)).lower()
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and format_of(file) in SUFFIXES
        and file.stem.lower() not in _NOT_DATA
        # `datasets` leaves the results of `map` and `filter` beside the data.
        and not file.match("cache-*.arrow")
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    }
    if not names:
        raise InputError(f"{folder}: no data files ({', '.join(SUFFIXES)}) are there")

    def files_of(split: str) -> tuple[Path, ...]:
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        return tuple(file for file, name in names.items() if word.search(name))

    splits = [name for name in ("train", *HELD_OUT) if files_of(name)]
    if split is None and not splits:
        return DataSource(str(folder), tuple(names))
    if split is None:
        placed = {file for name in splits for file in files_of(name)}
        stray = [file for file in names if file not in placed]
        if stray and not (folder / "dataset_dict.json").exists():
            raise InputError(f"{folder} has splits, but {stray[0]} is in none. Set data.split, or give a glob")
        split = _default_split(folder, splits, held_out)
    files = files_of(split)
    if not files:
        raise InputError(f"{folder}: no file is named for the split {split!r}. It has {', '.join(names.values()):.300}")
    if len(places := sorted({str(file.parent) for file in files})) > 1:  # subsets, or `train_sft` and `train_prefs`
        raise InputError(f"{split!r} is in both {places[0]} and {places[1]}. Give one of them, or a glob, as the path")
    return DataSource(f"{folder} ({split})", files)
