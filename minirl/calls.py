"""Running coroutines, and calling the user's functions, which may be async, hang, fork or exit.

A rollout's episodes are coroutines, which `run` puts on an event loop in another thread. Work that
belongs to the main thread, such as torch's, goes back there through `on_main_thread`. An episode
calls the user's code through its `Caller`, and the main thread does so through `call_here`.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import math
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from minirl import console, plugins

T = TypeVar("T")
Work = Callable[[], None]
Discard = Callable[[Any], Any]  # cleans up after a result that nobody waits for any more
Clock = Callable[[], float]
Outcome = tuple[Any, BaseException | None]  # a result and None, or None and what was raised

# Seconds before a line says what the run is waiting for. It doubles with each line about the same.
PATIENCE = 15.0
# Set once a call has timed out, since threads of its own may keep the process from ending.
left_running = threading.Event()
# Set while a run is stopping for a signal, which may also have ended the programs that users' code ran.
signalled = threading.Event()

_POLL_SECONDS = 0.5
_patience: dict[str, float] = defaultdict(lambda: PATIENCE)
_user_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process
_main_thread: contextvars.ContextVar[tuple[queue.SimpleQueue, asyncio.Lock]] = contextvars.ContextVar("main_thread")


class TimedOut(BaseException):
    """Raised inside a call. It is no `Exception`, so that the call's own handlers let it pass."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"no result within rollout.timeout={seconds:g} seconds")
        left_running.set()


class CallFailed(Exception):
    """The user's function raised `error`, which may be of any kind, or ran out of time."""

    def __init__(self, what: str, error: BaseException) -> None:
        self.error = error
        self.timed_out = isinstance(error, TimedOut)
        how = f"gave {error}" if self.timed_out else f"raised {plugins.describe(error)}"
        super().__init__(f"{what} {how}")
        self.__cause__ = error


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on an event loop in another thread, and return its result.

    The calling thread, here called the main one, meanwhile does what `on_main_thread` asks of it.
    It cannot run the loop itself, since a notebook has one running there already, and a user's
    function may want to start one.
    """
    jobs: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
    context = contextvars.copy_context()
    context.run(_main_thread.set, (jobs, asyncio.Lock()))
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=context)

    def run_loop() -> None:
        try:
            # As it closes, the runner cancels any tasks that are left over.
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            jobs.put(None)

    thread = threading.Thread(target=run_loop, name="minirl-rollout", daemon=True)
    try:
        thread.start()
        _do_jobs(jobs, poll=_POLL_SECONDS)
    except BaseException:  # such as Ctrl-C
        with contextlib.suppress(RuntimeError):  # the loop has closed already
            loop.call_soon_threadsafe(task.cancel)
        raise
    finally:
        if thread.is_alive():
            thread.join()
    return task.result()


def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines at the same time, as `run` does one, and return their results in order."""

    async def together() -> list[T]:
        return await asyncio.gather(*coroutines)

    return run(together())


def _do_jobs(jobs: queue.SimpleQueue, poll: float | None = None) -> None:
    """Call the jobs as they come, until None does.

    The main thread must `poll`, since a wait without a limit does not notice Ctrl-C on Windows, or
    a signal that another thread has received.
    """
    while True:
        try:
            job = jobs.get(timeout=poll)
        except queue.Empty:
            continue
        if job is None:
            return
        job()


async def on_main_thread(function: Callable[[], T]) -> T:
    """Return `function()`, called on the thread that waits in `run`."""
    jobs, turn = _main_thread.get()
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def job() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    # With one job at a time, a coroutine reaches its next `await` before the next job begins. The
    # order of events then does not depend on which of the two threads is quicker.
    async with turn:
        jobs.put(job)
        return await asyncio.wrap_future(future)


class Caller:
    """Makes one episode's calls of the user's code, one at a time.

    They are all made on one thread, since objects such as a database connection belong to the
    thread that made them. That is the main thread, unless the caller is `parallel`. Then the
    timeout goes by `clock`.
    """

    def __init__(self, timeout: float | None, *, parallel: bool = True, clock: Clock = time.monotonic) -> None:
        self.timeout = timeout
        self._clock = clock
        self.parallel = parallel
        self._jobs: queue.SimpleQueue[Work | None] | None = None  # of its thread, while it has one

    async def call(self, what: str, function: Callable[[], Any], discard: Discard | None = None) -> Any:
        """Return the function's result, or raise `CallFailed`.

        `discard` gets a result that comes after the timeout, or after this call was cancelled.
        """
        if not self.parallel:
            return await on_main_thread(partial(call_here, what, function, self.timeout))

        start = self._clock()
        deadline = start + (self.timeout or math.inf)
        # Either the thread claims this future for its outcome, or it is cancelled here first. So a
        # call that was in time counts, however late a busy event loop comes to look.
        outcome: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
        arrival = asyncio.wrap_future(outcome)
        self._submit(partial(self._make_call, function, deadline, outcome, discard))
        try:
            while not arrival.done() and self._clock() < deadline:
                now = self._clock()
                _tell_of_wait(what, now - start)
                await asyncio.wait([arrival], timeout=min(_POLL_SECONDS, deadline - now))
        finally:
            is_given_up = outcome.cancel()
            arrival.cancel()
            if is_given_up:  # a thread cannot be stopped, so the next call gets a new one
                self.close()

        if is_given_up:
            raise CallFailed(what, TimedOut(self.timeout))
        value, error = outcome.result()
        if error is not None:
            raise CallFailed(what, error)
        return value

    def _make_call(
        self,
        function: Callable[[], Any],
        deadline: float,
        outcome: concurrent.futures.Future[Outcome],
        discard: Discard | None,
    ) -> None:
        value, error = _attempt(function, self.timeout, self._clock)
        if self._clock() <= deadline and outcome.set_running_or_notify_cancel():
            outcome.set_result((value, error))
        elif error is None and discard is not None:
            _attempt(partial(discard, value), self.timeout)

    def _submit(self, job: Work) -> None:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_do_jobs, args=(self._jobs,), name="minirl-call", daemon=True).start()
        self._jobs.put(job)

    def close(self) -> None:
        """Let its thread end, once that has finished any call."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def call_here(what: str, function: Callable[[], Any], timeout: float | None) -> Any:
    """Return the function's result, or raise `CallFailed`. It runs on this thread if it can."""
    can_be_interrupted = threading.current_thread() is threading.main_thread() and os.name == "posix"
    if timeout is not None and not can_be_interrupted:
        with preserved_process(), contextlib.closing(Caller(timeout)) as caller:
            return run(caller.call(what, function))
    with preserved_process(), _watched(what, timeout) as overdue:
        value, error = _attempt(function, timeout)
    if isinstance(error, KeyboardInterrupt):
        raise error
    if overdue.is_set():
        error = TimedOut(timeout)
    if error is not None:
        raise CallFailed(what, error)
    return value


@contextlib.contextmanager
def _watched(what: str, timeout: float | None) -> Iterator[threading.Event]:
    """Tell of a long call, and interrupt it at the timeout. The event is set if it got that far."""
    over = threading.Event()
    overdue = threading.Event()
    start = time.monotonic()
    calling_thread = threading.get_ident()

    def watch() -> None:
        while not over.wait(min(timeout or _POLL_SECONDS, _POLL_SECONDS)):
            waited = time.monotonic() - start
            _tell_of_wait(what, waited)
            # The signal is sent again and again, since the call's clean-up can hang too. SIGURG
            # does nothing where it has no handler.
            if timeout is not None and waited >= timeout:
                overdue.set()
                signal.pthread_kill(calling_thread, signal.SIGURG)

    def interrupt(number: int, frame: Any) -> None:
        in_call = any(each.f_code is _invoke.__code__ for each, _ in traceback.walk_stack(frame))
        if overdue.is_set() and in_call:
            raise TimedOut(timeout)

    with contextlib.ExitStack() as undo:
        if timeout is not None:
            previous_handler = signal.signal(signal.SIGURG, interrupt)
            undo.callback(signal.signal, signal.SIGURG, previous_handler)
        undo.callback(over.set)
        threading.Thread(target=watch, daemon=True).start()
        yield overdue


def _tell_of_wait(what: str, waited: float) -> None:
    if waited >= _patience[what]:
        _patience[what] *= 2
        console.note(f"waiting for {what}, {waited:.0f} s so far. rollout.timeout sets a limit")


@contextlib.contextmanager
def preserved_process() -> Iterator[None]:
    """Restore the working directory and the standard streams afterwards."""
    with (
        contextlib.chdir(Path.cwd()),
        contextlib.redirect_stdout(sys.stdout),
        contextlib.redirect_stderr(sys.stderr),
    ):
        yield


def _attempt(function: Callable[[], Any], timeout: float | None, clock: Clock = time.monotonic) -> Outcome:
    """Return the function's result and None, or None and whatever it raised."""
    process = os.getpid()
    try:
        value = _invoke(function, timeout, clock)
    except BaseException as error:
        _end_forked_child(process, error)
        return None, error
    _end_forked_child(process, None)
    return value, None


def _invoke(function: Callable[[], Any], timeout: float | None, clock: Clock) -> Any:
    """Return the function's result, which is awaited on the users' event loop if it is awaitable."""
    value = function()
    if not inspect.isawaitable(value):
        return value
    future = asyncio.run_coroutine_threadsafe(_awaited(value, os.getpid()), _user_loop())
    deadline = clock() + (timeout or math.inf)
    try:
        while not concurrent.futures.wait([future], min(_POLL_SECONDS, deadline - clock())).done:
            if clock() >= deadline:
                raise TimedOut(timeout)
        value, error = future.result()
    finally:
        future.cancel()
    if error is not None:
        raise error
    return value


async def _awaited(awaitable: Awaitable, process: int) -> Outcome:
    try:
        return await awaitable, None
    except BaseException as error:
        _end_forked_child(process, error)
        return None, error


def _end_forked_child(process: int, error: BaseException | None) -> None:
    """End this process if the user's code has forked it, or it would go on as a second trainer."""
    if os.getpid() == process:
        return
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        os._exit(error.code)
    os._exit(0 if error is None else 1)


def _user_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop for the users' async functions.

    It lasts as long as the process, since a module's semaphores and clients stay bound to the first
    loop that they meet. It is not the episodes' loop, which a function that blocks would then stall.
    """
    if os.getpid() in _user_loops:
        return _user_loops[os.getpid()]
    loop = asyncio.new_event_loop()
    if _user_loops.setdefault(os.getpid(), loop) is not loop:  # another thread was quicker
        loop.close()
        return _user_loops[os.getpid()]

    def run_forever() -> None:
        while True:
            # A task that raises one of these has it as its result, and the loop can go on.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run_forever, name="minirl-async", daemon=True).start()
    return loop
