"""Terminal output. Results go to standard output, and progress and notes to standard error.

What is printed often comes from data or from a model, so nothing in it is taken for markup or sent
to the terminal as a control character.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

T = TypeVar("T")

LINE_SECONDS = 10  # between lines of progress, where there is no terminal for a bar

# Control characters other than tab and newline, the marks that reorder text, and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET = os.environ.get("RANK", "0") != "0"  # of several processes, only the first prints

out = Console(markup=False, highlight=False, emoji=False, quiet=_QUIET)
err = Console(markup=False, highlight=False, emoji=False, quiet=_QUIET, stderr=True)


# Messages


def show(text: str, style: str = "") -> None:
    """Print a result to standard output."""
    out.print(plain(text, style), soft_wrap=True)


def note(text: str) -> None:
    """Print a remark to standard error."""
    err.print(plain(text), soft_wrap=True)


def warn(text: str) -> None:
    """Print a warning to standard error."""
    err.print(plain(f"warning: {text}", "yellow"), soft_wrap=True)


class WarnOnce:
    """Prints only the first warning of each kind."""

    def __init__(self) -> None:
        self._kinds: set[Hashable] = set()

    def __call__(self, kind: Hashable, text: str) -> None:
        if kind not in self._kinds:
            self._kinds.add(kind)
            warn(text)


def fail(text: str) -> None:
    """Print an error from any process, since the one that fails may be alone in knowing why."""
    Console(stderr=True).print(plain(text, "red"), soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Return `text` as something that a terminal shows and does not act on."""
    return Text(escaped(text), style)


def escaped(text: str) -> str:
    """Return `text` with its control characters spelled out, as in a Python string."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


# Progress


def progress() -> Progress:
    """Return a progress bar whose tasks have a `status`. Without a terminal it draws nothing."""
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
    """Yield `items` under a progress bar. Without a terminal, print a line now and then instead."""
    of_total = f" of {total:,}" if total else ""
    with progress() as bar:
        task = bar.add_task(description, total=total, status="")
        next_line = time.monotonic() + LINE_SECONDS
        for done, item in enumerate(items):
            announce = total and done == 0  # work of a known size says so at its start
            if bar.disable and (announce or time.monotonic() >= next_line):
                note(f"{description}: {done:,}{of_total} done")
                next_line = time.monotonic() + LINE_SECONDS
            yield item
            bar.advance(task)


# Output that can no longer be written


@contextlib.contextmanager
def unfailing() -> Iterator[None]:
    """Inside, a failed print stops nothing, whether it is ours or a reward function's.

    A run of many hours should outlive its terminal, or the reader at the end of its pipe.
    """
    # A stream is None if it was closed when Python started.
    stdout = sys.stdout and _UnfailingStream(sys.stdout)
    stderr = sys.stderr and _UnfailingStream(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                if stream:
                    stream.flush()


def silence(stream: Any) -> None:
    """Send all further writes to `stream` to the null device.

    The file descriptor itself is redirected, so that libraries, child processes and Python's flush
    at its exit do not fail either.
    """
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _UnfailingStream:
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
        except BlockingIOError:  # the reader is only slow, so later writes may reach it
            pass
        except OSError:
            silence(self._stream)
