"""A signal that would end the process asks the run to stop at its next whole step."""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

GRACE = 3.0  # seconds for a step to finish. Whoever sends SIGTERM may send SIGKILL after ten, and saving takes time too

_ALWAYS = signal.SIGINT, signal.SIGTERM
# These are taken over only where they would be fatal, so that nohup and the caller's own handlers keep working.
_OTHERS = "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU SIGPOLL SIGPWR SIGSTKFLT SIGBREAK"
_outer: dict[int, Any] = {}  # what each signal did before, while it is deferred


class Abandoned(KeyboardInterrupt):
    """Raised inside work that a signal will not wait for. Users' handlers of `Exception` let it pass."""


def ending_signals() -> list[int]:
    """Those that end a process by default, can be caught, and do not tell of a crash."""
    real_time = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
    return [*_ALWAYS, *(getattr(signal, name) for name in _OTHERS.split() if hasattr(signal, name)), *real_time]


class Stop:
    """Ctrl-C waits for the step, and a second one gives it up. Any other signal gives it up after `GRACE`."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deadline, self._process = math.inf, os.getpid()
        self._is_safe: Callable[[], bool] = bool

    @contextlib.contextmanager
    def abandonable(self, is_safe: Callable[[], bool]) -> Iterator[None]:
        """Around work that may be given up whenever `is_safe()`. Nothing else ever is."""
        self._is_safe = is_safe
        try:
            yield
        finally:
            self._is_safe = bool

    def _handle(self, number: int, frame: object) -> None:
        now, first = time.monotonic(), self.signal is None
        self.signal = self.signal or number
        by_hand = number == signal.SIGINT and "RANK" not in os.environ  # launchers pass each signal on again
        self._deadline = min(self._deadline, (math.inf if first else now) if by_hand else now + GRACE)
        if first and os.getpid() == self._process:  # a forked worker gets Ctrl-C too, and must finish its work
            with contextlib.suppress(OSError):  # print is not reentrant
                os.write(2, b"\nstopping after this step" + b". Ctrl-C again gives the step up" * by_hand + b"\n")
        if now >= self._deadline and self._is_safe():
            raise Abandoned

    def _insist(self, over: threading.Event, main: int) -> None:
        """Again and again, since a clean-up can hang too."""
        while not over.wait(1):
            if time.monotonic() >= self._deadline and os.name == "posix":
                signal.pthread_kill(main, signal.SIGTERM)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only there can handlers be set
            yield
            return
        _watch_forks()
        numbers = [each for each in ending_signals() if each in _ALWAYS or signal.getsignal(each) == signal.SIG_DFL]
        before = {number: signal.signal(number, self._handle) or signal.SIG_DFL for number in numbers}
        _outer.update({number: handler for number, handler in before.items() if number != signal.SIGINT})
        over = threading.Event()
        watcher = threading.Thread(target=self._insist, args=(over, threading.get_ident()), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
            _outer.clear()
            for number, handler in before.items():
                signal.signal(number, handler)


@functools.cache
def _watch_forks() -> None:
    """A pool ends its workers by SIGTERM, and a worker may end itself by an alarm, so they must defer neither.

    Signals are blocked across the fork, since Python forgets one that reaches a child before its first instruction.
    """
    masks: dict[int, Any] = {}

    def block() -> None:
        if _outer:
            masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, list(_outer))

    def unblock() -> None:
        if (mask := masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def in_child() -> None:
        while _outer:
            number, handler = _outer.popitem()
            if isinstance(getattr(signal.getsignal(number), "__self__", None), Stop):  # the user may have set another
                signal.signal(number, handler)
        unblock()

    if os.name == "posix":
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
