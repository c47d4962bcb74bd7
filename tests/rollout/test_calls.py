"""Calls of the user's code that are late, slow or async, apart from any episode."""

import asyncio
import contextlib
import threading
import time

import pytest

from minirl import calls
from minirl.calls import Caller, CallFailed


def call(caller, function, discard=None):
    return calls.run(caller.call("a tool", function, discard))


def test_a_late_result_is_discarded_and_the_next_call_does_not_wait_for_it():
    may_return = threading.Event()
    discarded = threading.Event()
    with contextlib.closing(Caller(0.05)) as caller:
        with pytest.raises(CallFailed, match=r"a tool gave no result within rollout\.timeout=0\.05") as caught:
            call(caller, lambda: may_return.wait(30) and discarded, lambda late: late.set())
        assert caught.value.timed_out
        caller.timeout = 30
        assert call(caller, lambda: "next") == "next"
        assert not discarded.is_set()
        may_return.set()
        assert discarded.wait(30)


@pytest.mark.parametrize(("seconds", "is_late"), [(0.05, False), (0.6, True)])
def test_whether_a_call_was_in_time_does_not_depend_on_a_busy_loop(monkeypatch, seconds, is_late):
    wait = asyncio.wait

    async def blocking_wait(futures, timeout=None):
        """Hold the loop up between two looks at the call, as another episode's long observation may."""
        if timeout is None:
            return await wait(futures)
        time.sleep(0.8)

    monkeypatch.setattr(asyncio, "wait", blocking_wait)
    expected = pytest.raises(CallFailed, match="no result") if is_late else contextlib.nullcontext()
    with contextlib.closing(Caller(0.5)) as caller, expected:
        call(caller, lambda: time.sleep(seconds))


def test_a_caller_keeps_to_one_thread_of_its_own():
    with contextlib.closing(Caller(None)) as one, contextlib.closing(Caller(None)) as other:
        first, second, third = (call(caller, threading.current_thread) for caller in (one, other, one))
    assert first is third
    assert len({first, second, threading.current_thread()}) == 3


@pytest.mark.parametrize("parallel", [True, False])
def test_an_async_call_that_times_out_is_cancelled(parallel):
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with contextlib.closing(Caller(0.3, parallel=parallel)) as caller, pytest.raises(CallFailed, match="no result"):
        call(caller, hang)
    assert cancelled.wait(30)


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("error", [StopIteration, TimeoutError, asyncio.CancelledError, SystemExit])
def test_errors_that_mean_something_to_asyncio_are_only_the_calls_own(error, parallel):
    def fail():
        raise error

    with contextlib.closing(Caller(30, parallel=parallel)) as caller, pytest.raises(CallFailed) as caught:
        call(caller, fail)
    assert (type(caught.value.error), caught.value.timed_out) == (error, False)


@pytest.mark.parametrize("parallel", [True, False])
def test_a_long_wait_is_explained(monkeypatch, parallel):
    what = f"a slow tool, {parallel=}"
    said = threading.Event()
    monkeypatch.setattr(calls, "PATIENCE", 0.01)
    monkeypatch.setattr("minirl.console.note", lambda text: f"waiting for {what}" in text and said.set())
    with contextlib.closing(Caller(None, parallel=parallel)) as caller:
        assert calls.run(caller.call(what, lambda: said.wait(30)))


def test_threads_that_make_their_first_async_call_together_share_one_loop(monkeypatch):
    async def own_loop():
        return asyncio.get_running_loop()

    together = threading.Barrier(4)
    make = asyncio.new_event_loop

    def make_together():
        if threading.current_thread() is not threading.main_thread():
            together.wait(30)
        return make()

    monkeypatch.setattr(calls, "_user_loops", {})
    monkeypatch.setattr(asyncio, "new_event_loop", make_together)
    callers = [Caller(None) for _ in range(4)]
    loops = calls.run_all(caller.call("a tool", own_loop) for caller in callers)
    assert set(loops) == {call(callers[0], own_loop)}
    for caller in callers:
        caller.close()
