"""Checkpoints: written aside, synced, renamed, and checked against their checksums before they are trusted."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from minirl import console, files
from minirl.config import saved
from minirl.errors import InputError, MinirlError, first_line

# Format 1 lacks `pins` and `columns`, which `Pins.of` makes up. Format 2 lacks `paths` and `folder`, as `saved` knows.
FORMAT = 3
STATE = "state.json"
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")


def check_format(found: object, where: Path) -> None:
    if found not in range(1, FORMAT + 1):
        raise InputError(f"{where} has format {found}, and this minirl reads formats up to {FORMAT}. Upgrade minirl")


def read(folder: Path) -> dict[str, Any]:
    """A checkpoint's state, or `files.Damaged` if a file is not as it was written."""
    files.verify(folder)
    state = json.loads((folder / STATE).read_bytes())
    check_format(state.get("format"), folder)
    return saved.opened(state, folder.absolute().parent.parent)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self._spared = folder, set[int]()

    def path(self, step: int) -> Path:
        """Step 0 is saved only while no later one has evaluated better. It is never resumed from."""
        return self.folder / (f"step-{step:06d}" if step else "start")

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest whole checkpoint and its state."""
        damaged = []
        for path in filter(Path.exists, map(self.path, reversed(steps := self.steps()))):
            try:
                state = read(path)
            except (files.Damaged, FileNotFoundError) as error:
                if not path.exists():  # the run is going on, and has pruned it
                    return self.newest()
                damaged.append(f"{path} is damaged: {error}")
                continue
            for message in damaged:
                console.warn(f"{message}. Continuing from {path.name}")
            return path, state
        if damaged:
            raise MinirlError(f"{damaged[0]}. No earlier checkpoint is whole. To start again, use another output_dir")
        return None if steps == self.steps() else self.newest()

    def set_aside_after(self, step: int) -> None:
        """Damaged checkpoints must not count as the newest when others are pruned."""
        for path in (self.path(later) for later in self.steps() if later > step):
            files.remove_folder(path.with_suffix(".damaged"))
            path.rename(path.with_suffix(".damaged"))

    def save(self, step: int, parts: Mapping[str, Any], state: dict, *, is_main: bool) -> None:
        """Each part saves itself into the folder of its name. Every process calls this; the main one writes."""
        try:
            with files.write_sealed(self.path(step)) if is_main else contextlib.nullcontext() as folder:
                for name, part in parts.items():
                    part.save(None if folder is None else folder / name)
                if folder is not None:
                    (folder / STATE).write_text(json.dumps({"format": FORMAT, **state}, indent=1))
        except Exception as error:
            # Compiled libraries report a full disk in kinds of their own; tokenizers uses Exception itself.
            if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
                raise
            raise MinirlError(
                f"cannot write {self.path(step)}: {first_line(error)}. Earlier checkpoints are whole. "
                "If the disk is full, make room and run the same command again"
            ) from error

    def prune(self, keep: int, best_step: int | None) -> None:
        for step in 0, *self.steps()[:-keep]:
            if step == best_step or step in self._spared:
                continue
            if added := self._added_files(step):
                self._spared.add(step)
                console.note(f"{self.path(step)} is not pruned, since it holds your {added[0]}")
            else:
                files.remove_folder(self.path(step))

    def manifest(self, step: int) -> dict[str, str]:
        """Empty if it is lost."""
        try:
            return dict(json.loads((self.path(step) / files.MANIFEST).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _added_files(self, step: int) -> list[str]:
        """Without those that a file manager leaves by itself."""
        folder, ours = self.path(step), self.manifest(step)
        found = (path for path in folder.rglob("*") if not path.is_dir() and not _LITTER.fullmatch(path.name))
        names = {path.relative_to(folder).as_posix() for path in found}
        return sorted(names - {*ours, files.MANIFEST}) if ours else []
