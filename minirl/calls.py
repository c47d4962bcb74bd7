"""Calling the user's functions, which may be async, fork, hang, exit or change the working directory."""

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
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from minirl import console

PATIENCE = 15.0  # seconds before a line says what the run is waiting for. It doubles with each line about the same

left_running = threading.Event()  # a call has timed out, and threads of its own may keep the process from ending
_patience: dict[str, float] = defaultdict(lambda: PATIENCE)
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process


class TimedOut(BaseException):
    """Raised inside a call. It is no `Exception`, so that the call's own handlers let it pass."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"no result within rollout.timeout={seconds:g} seconds")
        left_running.set()


class Call(NamedTuple):
    what: str  # for messages
    function: Callable[[], Any]  # if its result is awaitable, that is awaited
    discard: Callable[[Any], Any] | None = None  # is given a result that has come too late


class Result(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a module's semaphores and clients stay bound to the first they meet."""
    if os.getpid() in _loops:
        return _loops[os.getpid()]
    if (first := _loops.setdefault(os.getpid(), loop := asyncio.new_event_loop())) is not loop:
        loop.close()  # another thread was quicker
        return first

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # the task that raised it has it as its result
                loop.run_forever()

    threading.Thread(target=run, name="minirl-async", daemon=True).start()
    return loop


async def _awaited(awaitable: Awaitable, process: int) -> Result:
    try:
        return Result(await awaitable)
    except BaseException as error:
        _end_forked_child(process, error)
        return Result(error=error)


def _end_forked_child(process: int, error: BaseException | None) -> None:
    """A child of `os.fork` that comes back here must not go on as a second trainer."""
    if os.getpid() != process:
        os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else error is not None)


def _invoke(function: Callable[[], Any], timeout: float | None) -> Any:
    if not inspect.isawaitable(value := function()):
        return value
    future = asyncio.run_coroutine_threadsafe(_awaited(value, os.getpid()), _event_loop())
    try:
        value, error = future.result(timeout)
    except TimeoutError:
        raise TimedOut(timeout) from None
    finally:
        future.cancel()
    if error is not None:
        raise error
    return value


def _result(function: Callable[[], Any], timeout: float | None) -> Result:
    process = os.getpid()
    try:
        result = Result(_invoke(function, timeout))
    except BaseException as error:
        result = Result(error=error)
    _end_forked_child(process, result.error)
    return result


def _tell_of_wait(what: str, waited: float) -> None:
    if waited >= _patience[what]:
        _patience[what] *= 2
        console.note(f"waiting for {what}, {waited:.0f} s so far. rollout.timeout sets a limit")


@contextlib.contextmanager
def preserved_process() -> Iterator[None]:
    """Afterwards, the working directory and the standard streams are as they were."""
    with contextlib.chdir(Path.cwd()), contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
        yield


def call_here(call: Call, timeout: float | None) -> Result:
    """On the caller's thread, where the function may set signal handlers. A timeout interrupts it by a signal."""
    if timeout is not None and not (threading.current_thread() is threading.main_thread() and os.name == "posix"):
        with preserved_process(), contextlib.closing(CallPool(timeout)) as pool:
            pool.start(None, call)
            return pool.finished(wait=True)[0][1]
    over, overdue, start, caller = threading.Event(), threading.Event(), time.monotonic(), threading.get_ident()

    def watch() -> None:
        while not over.wait(min(timeout or 0.5, 0.5)):
            _tell_of_wait(call.what, waited := time.monotonic() - start)
            if timeout is not None and waited >= timeout:  # again and again, since a clean-up can hang too
                overdue.set()
                signal.pthread_kill(caller, signal.SIGURG)  # which does nothing where it has no handler

    def interrupt(number: int, frame: Any) -> None:
        if overdue.is_set() and any(each.f_code is _invoke.__code__ for each, _ in traceback.walk_stack(frame)):
            raise TimedOut(timeout)

    with preserved_process(), contextlib.ExitStack() as undo:
        if timeout is not None:
            undo.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, interrupt))
        undo.callback(over.set)
        threading.Thread(target=watch, daemon=True).start()
        result = _result(call.function, timeout)
    if isinstance(result.error, KeyboardInterrupt):
        raise result.error
    return Result(error=TimedOut(timeout)) if overdue.is_set() else result


class _Running(NamedTuple):
    call: Call
    start: float


class CallPool:
    """Calls that go on while the caller works. Each owner makes one at a time, all on a thread of its own."""

    def __init__(self, timeout: float | None, *, parallel: bool = True) -> None:
        """Without `parallel`, each call is made at once on the caller's thread."""
        self._timeout, self.parallel = timeout, parallel
        self._inboxes: dict[Hashable, queue.SimpleQueue] = {}
        self._running: dict[Hashable, _Running] = {}
        self._results: queue.SimpleQueue[tuple[Hashable, _Running, Result]] = queue.SimpleQueue()

    def start(self, owner: Hashable, call: Call) -> None:
        if owner in self._running:
            self._abandon(owner)
        self._running[owner] = running = _Running(call, time.monotonic())
        if not self.parallel:
            self._results.put((owner, running, call_here(call, self._timeout)))
            return
        if owner not in self._inboxes:
            self._inboxes[owner] = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(owner, self._inboxes[owner]), daemon=True).start()
        self._inboxes[owner].put(running)

    def _serve(self, owner: Hashable, inbox: queue.SimpleQueue) -> None:
        for running in iter(inbox.get, None):
            result = _result(running.call.function, self._timeout)
            # The caller may have been busy, and whether a call was in time must not depend on that.
            late = time.monotonic() - running.start > (self._timeout or math.inf)
            self._results.put((owner, running, Result(error=TimedOut(self._timeout)) if late else result))
            if late and result.error is None and running.call.discard:
                _result(partial(running.call.discard, result.value), self._timeout)

    def _abandon(self, owner: Hashable) -> None:
        """A thread cannot be stopped. It ends when its call does, and the owner's next call gets a new one."""
        del self._running[owner]
        if owner in self._inboxes:
            self._inboxes.pop(owner).put(None)

    def finished(self, *, wait: bool) -> list[tuple[Any, Result]]:
        """The calls that have returned, raised or timed out. With `wait`, at least one if any is running."""
        found: list[tuple[Any, Result]] = []
        while True:
            now, idle = time.monotonic(), wait and self._running and not found
            try:
                owner, running, result = self._results.get(timeout=0.05) if idle else self._results.get_nowait()
            except queue.Empty:
                for owner, (call, start) in list(self._running.items()):
                    _tell_of_wait(call.what, now - start)
                    if now - start > (self._timeout or math.inf):
                        self._abandon(owner)
                        found.append((owner, Result(error=TimedOut(self._timeout))))
                if found or not idle:
                    return found
                continue
            if self._running.get(owner) is running:
                del self._running[owner]
                found.append((owner, result))

    def close(self) -> None:
        for inbox in self._inboxes.values():
            inbox.put(None)


T = TypeVar("T")
_main_thread: contextvars.ContextVar[tuple[queue.SimpleQueue, asyncio.Lock]] = contextvars.ContextVar("main_thread")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on an event loop in another thread, and return its result.

    The calling thread, here called the main one, meanwhile does what `on_main_thread` asks of it. It cannot run the
    loop itself, since a notebook has one running there, and a user's function may want to start one.
    """
    jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
    context = contextvars.copy_context()
    context.run(_main_thread.set, (jobs, asyncio.Lock()))
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=context)

    def run_loop() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which cancels the tasks that are left over
                runner.run(asyncio.wait([task]))
        finally:
            jobs.put(None)

    thread = threading.Thread(target=run_loop, name="minirl-rollout", daemon=True)
    thread.start()
    try:
        for job in iter(jobs.get, None):
            job()
    except BaseException:  # such as Ctrl-C
        with contextlib.suppress(RuntimeError):  # the loop has closed already
            loop.call_soon_threadsafe(task.cancel)
        thread.join()
        raise
    return task.result()


async def on_main_thread(function: Callable[[], T]) -> T:
    """Return `function()`, called on the thread that waits in `run`. Signals and torch's modes belong to that one."""
    jobs, turn = _main_thread.get()
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    # With one job at a time, a coroutine reaches its next `await` before the next job begins. The order of events then
    # does not depend on which of the two threads is quicker.
    async with turn:
        jobs.put(job)
        return await asyncio.wrap_future(future)
