"""Publishing a run's model in the place of an earlier one, which other runs may have started from."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from minirl import console, files
from minirl.runs.run_folder import RunFolder

_CARD = "README.md"


@contextlib.contextmanager
def replacing(run: RunFolder, name: str) -> Iterator[Path]:
    """A folder to fill. What was there is renamed, unless only its card differs, and that is as a run wrote it."""
    written: dict[str, str] = {}

    def retire(old: Path) -> None:
        if not (old.exists() or old.is_symlink()):
            return
        held = {} if old.is_symlink() else files.checksums(old)
        if held.get(_CARD) in run.record["written"] and held | {_CARD: written[_CARD]} == written:
            files.remove_folder(old)
            return
        places = (old.with_name(f"{name}-earlier-{number}") for number in itertools.count(1))
        kept = old.rename(next(place for place in places if not place.exists()))
        console.note(f"what was in {old} is kept in {kept}")

    with files.write_folder(run.path / name, retire) as new:
        yield new
        written |= files.checksums(new)
        run.update_record(written=sorted({*run.record.get("written", ()), written[_CARD]}))
