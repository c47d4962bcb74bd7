"""The first Ctrl-C or SIGTERM asks the run to stop after its step. A second Ctrl-C stops it at once."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_outer: list[Any] = []  # what SIGTERM did before, while it is deferred


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Gives a list that holds the signal once one has come."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # only there can handlers be set
        yield received
        return

    def handle(number: int, frame: object) -> None:
        if received and number == signal.SIGINT and "RANK" not in os.environ:  # launchers pass each signal on again
            raise KeyboardInterrupt
        if not received and os.getpid() == process:  # a forked worker gets Ctrl-C too, and must finish its work
            os.write(2, b"\nstopping after this step. Press Ctrl-C again to stop at once\n")  # print is not reentrant
        received.append(number)

    _watch_forks()
    process = os.getpid()
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    _outer.append(before[signal.SIGTERM])
    try:
        yield received
    finally:
        _outer.clear()
        for number, handler in before.items():
            signal.signal(number, handler)


@functools.cache
def _watch_forks() -> None:
    """A pool ends its workers by SIGTERM, so they must not defer it.

    It is blocked across the fork, since Python forgets a signal that reaches a child before its first instruction.
    """
    masks: dict[int, Any] = {}

    def block() -> None:
        if _outer:
            masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        if (mask := masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def in_child() -> None:
        if _outer:
            signal.signal(signal.SIGTERM, _outer.pop() or signal.SIG_DFL)
        unblock()

    if os.name == "posix":
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
