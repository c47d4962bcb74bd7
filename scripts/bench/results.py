"""What the learning benchmarks share: files of rows and of measurements, and the cells of their tables."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def write_rows(path: Path, rows: Iterable[dict]) -> str:
    """Write `rows` as JSON Lines, and return the path as a config takes it."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def measured_once(path: Path, measure: Callable[..., dict], *case: Any) -> dict:
    """Return `measure(*case)`, from the file at `path` if it is there. A new result is added to the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    for record in map(json.loads, path.read_text("utf-8").splitlines()):
        if record.get("case") == list(case):
            return record
    record = {"case": list(case)} | measure(*case)
    with path.open("a") as file:
        print(json.dumps(record), file=file)
    return record


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """Return the mean of `values`, and their range if there are several."""
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"
