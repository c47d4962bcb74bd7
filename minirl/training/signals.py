"""The first Ctrl-C or SIGTERM asks the run to stop after its step. A second Ctrl-C stops it at once."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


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
        if not received:
            os.write(2, b"\nstopping after this step. Press Ctrl-C again to stop at once\n")  # print is not reentrant
        received.append(number)

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
