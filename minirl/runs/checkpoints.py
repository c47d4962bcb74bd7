"""A run's checkpoints. Each appears all at once, and its checksums are verified before use."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from minirl import console, files
from minirl.errors import MinirlError, first_line
from minirl.runs import migrations
from minirl.runs.record import FORMAT, Record, relocated

STATE = "state.json"
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")  # what file managers leave behind


def is_checkpoint(path: Path) -> bool:
    return (path / STATE).is_file()


def read_checkpoint(folder: Path) -> Record:
    """Return a checkpoint's state. Raise `files.Damaged` if a file is not as it was written."""
    files.verify(folder)
    state = migrations.upgraded(json.loads((folder / STATE).read_bytes()), folder)
    return relocated(state, folder.absolute().parent.parent)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._spared: set[int] = set()  # from pruning

    def path(self, step: int) -> Path:
        """Return a step's folder. Step 0 has one only while it is the best, and is not resumed."""
        return self.folder / (f"step-{step:06d}" if step else "start")

    def steps(self) -> list[int]:
        numbers = [path.name.removeprefix("step-") for path in self.folder.glob("step-*")]
        return sorted(int(number) for number in numbers if number.isdigit())

    def newest(self) -> tuple[Path, Record] | None:
        """Return the newest whole checkpoint and its state, or None if there is no checkpoint.

        Another process may be training the run. If it prunes one meanwhile, the search starts anew.
        """
        steps = self.steps()
        damaged = []
        for path in map(self.path, reversed(steps)):
            if not path.exists():
                continue
            try:
                state = read_checkpoint(path)
            except (files.Damaged, FileNotFoundError) as error:
                if not path.exists():
                    return self.newest()
                damaged.append(f"{path} is damaged: {error}")
                continue
            for message in damaged:
                console.warn(f"{message}. Continuing from {path.name}")
            return path, state
        if damaged:
            raise MinirlError(f"{damaged[0]}. No earlier checkpoint is whole. To start again, use another output_dir")
        return None if steps == self.steps() else self.newest()

    def manifest(self, step: int) -> dict[str, str]:
        """Return the checksums of a checkpoint's files by name, or none if they are lost."""
        try:
            return dict(json.loads((self.path(step) / files.MANIFEST).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def save(self, parts: Mapping[str, Any], state: Record, *, writes: bool) -> None:
        """Have each part save itself into a folder of its name.

        Every process takes part, since weights may be sharded, and only one `writes`.
        """
        path = self.path(state["step"])
        if not writes:
            for part in parts.values():
                part.save(None)
            return
        try:
            with files.write_sealed(path) as folder:
                for name, part in parts.items():
                    part.save(folder / name)
                (folder / STATE).write_text(json.dumps({"format": FORMAT, **state}, indent=1))
        except Exception as error:
            # Compiled libraries raise their own kinds for a full disk. tokenizers raises Exception.
            if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
                raise
            raise MinirlError(
                f"cannot write {path}: {first_line(error)}. Earlier checkpoints are whole. "
                "If the disk is full, make room and run the same command again"
            ) from error

    def copy_from(self, others: "Checkpoints", step: int) -> None:
        """Take a copy of another run's checkpoint, which that run can then not prune."""
        if not self.path(step).exists():
            with files.write_folder(self.path(step)) as folder:
                files.copy_folder(others.path(step), folder)

    def set_aside_after(self, step: int) -> None:
        """Rename later checkpoints, which are damaged, or pruning would keep them as the newest."""
        for later in self.steps():
            if later > step:
                aside = self.path(later).with_suffix(".damaged")
                files.remove_folder(aside)
                self.path(later).rename(aside)

    def prune(self, keep: int, best_step: int | None) -> None:
        """Remove all but the newest, the best, and those to which the user has added a file."""
        for step in 0, *self.steps()[:-keep]:
            if step == best_step or step in self._spared:
                continue
            added = self._added_files(step)
            if added:
                self._spared.add(step)
                console.note(f"{self.path(step)} is not pruned, since it holds your {added[0]}")
            else:
                files.remove_folder(self.path(step))

    def _added_files(self, step: int) -> list[str]:
        ours = self.manifest(step)
        if not ours:
            return []
        found = set()
        for path in self.path(step).rglob("*"):
            if not path.is_dir() and not _LITTER.fullmatch(path.name):
                found.add(path.relative_to(self.path(step)).as_posix())
        return sorted(found - {*ours, files.MANIFEST})
