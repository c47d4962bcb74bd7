"""Terminal output. Progress and notes go to standard error, results to standard output."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

T = TypeVar("T")

# Control characters other than tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SILENT = os.environ.get("RANK", "0") != "0"  # of several processes, only the first speaks

out = Console(markup=False, highlight=False, emoji=False, quiet=_SILENT)
err = Console(markup=False, highlight=False, emoji=False, quiet=_SILENT, stderr=True)


def plain(text: str, style: str = "") -> Text:
    """`text` as something a terminal shows and does not act on."""
    return Text(_CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text), style)


def show(text: str, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


def note(text: str) -> None:
    err.print(plain(text), soft_wrap=True)


def warn(text: str) -> None:
    err.print(plain(f"warning: {text}", "yellow"), soft_wrap=True)


def fail(text: str) -> None:
    """From any process, since the one that fails may be the only one to know why."""
    Console(stderr=True).print(plain(text, "red"), soft_wrap=True)


def progress() -> Progress:
    """A bar whose tasks have a `status` field. Without a terminal it draws nothing."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=err,
        disable=not err.is_terminal,
    )


def track(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """`items`, with a progress bar."""
    with progress() as bar:
        task = bar.add_task(description, total=total, status="")
        for item in items:
            yield item
            bar.advance(task)
