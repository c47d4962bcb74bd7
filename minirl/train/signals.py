"""Turning a signal that would end the process into a stop after the current step.

The run can then save a whole step. If the step hangs, it is abandoned by an exception, but only at
a moment when the weights are still those of the step before.
"""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from minirl import calls

# Seconds for a step to finish. Whoever sends SIGTERM may send SIGKILL after ten, and saving takes
# time too.
GRACE = 3.0

_ALWAYS_DEFERRED = (signal.SIGINT, signal.SIGTERM)
# These are deferred only where they would be fatal, so that nohup and the caller's own handlers
# keep working. They are names, since not every system has them all.
_DEFERRED_IF_FATAL = (
    "SIGHUP",
    "SIGQUIT",
    "SIGUSR1",
    "SIGUSR2",
    "SIGALRM",
    "SIGVTALRM",
    "SIGPROF",
    "SIGXCPU",
    "SIGPOLL",
    "SIGPWR",
    "SIGSTKFLT",
    "SIGBREAK",
)
# While signals are deferred, the earlier handlers that a forked child must get back.
_handlers_for_children: dict[int, Any] = {}


class Abandoned(KeyboardInterrupt):
    """Raised inside work that a signal will not wait for. `except Exception` lets it pass."""


def ending_signals() -> list[int]:
    """Return the signals that end a process by default, can be caught, and mean no crash."""
    named = [getattr(signal, name) for name in _DEFERRED_IF_FATAL if hasattr(signal, name)]
    real_time = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
    return [*_ALWAYS_DEFERRED, *named, *real_time]


class Stop:
    """A request to stop. `signal` is the first signal that came, or None.

    Ctrl-C waits for the step, and a second Ctrl-C abandons it. Any other signal abandons it after
    `GRACE` seconds.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deadline = math.inf  # from which on the work may be abandoned
        self._pid = os.getpid()
        self._is_safe: Callable[[], bool] | None = None

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this, a signal sets `self.signal` instead of ending the process."""
        if threading.current_thread() is not threading.main_thread():  # only it can set handlers
            yield
            return
        _restore_handlers_in_children()
        earlier_handlers = {}
        for number in ending_signals():
            if number in _ALWAYS_DEFERRED or signal.getsignal(number) == signal.SIG_DFL:
                earlier_handlers[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        _handlers_for_children.update(earlier_handlers)
        # A terminal sends Ctrl-C to forked workers too, and they must finish their work.
        del _handlers_for_children[signal.SIGINT]

        finished = threading.Event()
        watchdog = threading.Thread(
            target=self._interrupt_past_deadline,
            args=(finished, threading.get_ident()),
            daemon=True,
        )
        watchdog.start()
        try:
            yield
        finally:
            finished.set()
            calls.signalled.clear()
            watchdog.join()
            _handlers_for_children.clear()
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def abandonable(self, is_safe: Callable[[], bool]) -> Iterator[None]:
        """Within this alone, a signal may raise `Abandoned` while `is_safe()` is true."""
        self._is_safe = is_safe
        try:
            yield
        finally:
            self._is_safe = None

    def _handle(self, number: int, frame: object) -> None:
        now = time.monotonic()
        is_first = self.signal is None
        if is_first:
            self.signal = number
            calls.signalled.set()

        # Under a launcher, which passes signals on, one key press can give two SIGINTs.
        by_hand = number == signal.SIGINT and "RANK" not in os.environ
        if not by_hand:
            self._deadline = min(self._deadline, now + GRACE)
        elif not is_first:
            self._deadline = min(self._deadline, now)

        if is_first and os.getpid() == self._pid:  # a forked worker says nothing
            hint = b". Ctrl-C again gives the step up" if by_hand else b""
            with contextlib.suppress(OSError):  # not `print`, which is not reentrant
                os.write(2, b"\nstopping after this step" + hint + b"\n")
        if now >= self._deadline and self._is_safe is not None and self._is_safe():
            raise Abandoned

    def _interrupt_past_deadline(self, finished: threading.Event, main_thread: int) -> None:
        """Signal the main thread each second after the deadline, since a clean-up can hang too."""
        while not finished.wait(1):
            if time.monotonic() >= self._deadline and os.name == "posix":
                signal.pthread_kill(main_thread, signal.SIGTERM)


@functools.cache
def _restore_handlers_in_children() -> None:
    """Arrange, once, that a forked child gets back the handlers from before `Stop.deferring`.

    A pool ends its workers by SIGTERM, and a worker may end itself by an alarm, so they must defer
    neither. The signals are blocked across the fork, since Python forgets one that reaches a child
    before its first instruction.
    """
    masks: dict[int, Any] = {}  # by the thread that is forking

    def block() -> None:
        if _handlers_for_children:
            numbers = list(_handlers_for_children)
            masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        mask = masks.pop(threading.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def restore() -> None:
        while _handlers_for_children:
            number, handler = _handlers_for_children.popitem()
            owner = getattr(signal.getsignal(number), "__self__", None)
            if isinstance(owner, Stop):  # the user's code may have set a handler of its own since
                signal.signal(number, handler)
        unblock()

    if os.name == "posix":
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
