"""Terminal output. Progress and notes go to standard error, results to standard output."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

T = TypeVar("T")
LINE_SECONDS = 10  # between lines of progress, where there is no terminal for a bar

# Control characters other than tab and newline, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SILENT = os.environ.get("RANK", "0") != "0"  # of several processes, only the first speaks

out = Console(markup=False, highlight=False, emoji=False, quiet=_SILENT)
err = Console(markup=False, highlight=False, emoji=False, quiet=_SILENT, stderr=True)


class _Unfailing:
    """A stream that goes quiet when its reader, its terminal or its disk has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., Any], *args: str) -> None:
        try:
            action(*args)
        except BlockingIOError:  # the reader is only slow
            pass
        except OSError:
            silence(self._stream)


def silence(stream: Any) -> None:
    """At the descriptor, so that libraries, child processes and Python's flush at its exit do not fail either."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def unfailing() -> Iterator[None]:
    """Inside, a failed print stops nothing, whether it is ours or a reward function's."""
    with (
        contextlib.redirect_stdout(sys.stdout and _Unfailing(sys.stdout)),
        contextlib.redirect_stderr(sys.stderr and _Unfailing(sys.stderr)),
    ):
        try:
            yield
        finally:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()


def escaped(text: str) -> str:
    """With its control characters spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plain(text: str, style: str = "") -> Text:
    """`text` as something a terminal shows and does not act on."""
    return Text(escaped(text), style)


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
    """`items`, with a progress bar, or without a terminal a line now and then."""
    with progress() as bar:
        task, due = bar.add_task(description, total=total, status=""), time.monotonic() + LINE_SECONDS
        for done, item in enumerate(items):
            if bar.disable and (time.monotonic() >= due or (total and not done)):
                note(f"{description}: {done:,}{f' of {total:,}' if total else ''} done")
                due = time.monotonic() + LINE_SECONDS
            yield item
            bar.advance(task)
