"""Replacing a run's final model, in a folder where its user may have added files or edited ours."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from minirl.core import console, files
from minirl.outputs.run_folder import RunFolder


@contextlib.contextmanager
def replacing(run: RunFolder, name: str) -> Iterator[Path]:
    """A folder to fill. Only files that are still as a run wrote them are deleted."""
    path, kept = run.path / name, list[Path]()

    def retire(old: Path) -> None:
        if any(_is_users(file, run) for file in old.rglob("*")) or old.is_symlink():
            places = (old.with_name(f"{name}-earlier-{number}") for number in itertools.count(1))
            kept.append(old.rename(next(place for place in places if not place.exists())))
        else:
            files.remove_folder(old)

    with files.write_folder(path, retire) as new:
        yield new
        # Noted before the folders change places, so that after a kill the files of both are known to be ours.
        run.update_record(written=sorted({*run.record.get("written", ()), *files.checksums(new).values()}))
    for old in kept:
        if not old.is_symlink():
            _carry_over(old, path, run)
        if old.exists():
            console.warn(f"what you changed in {path} has given way to the new model's files, and is kept in {old}")


def _is_users(path: Path, run: RunFolder) -> bool:
    return path.is_symlink() or (path.is_file() and files.digest_file(path) not in run.record.get("written", ()))


def _carry_over(old: Path, new: Path, run: RunFolder) -> None:
    carried = []
    for item in sorted(old.iterdir()):
        if not any(_is_users(file, run) for file in [item, *item.rglob("*")]):
            files.remove_folder(item) if item.is_dir() else item.unlink()
        elif not (new / item.name).exists():
            carried.append(item.rename(new / item.name).name)
    with contextlib.suppress(OSError):
        old.rmdir()
    if carried:
        console.note(f"{new} has been written again, and still holds your {', '.join(carried)} from before")
