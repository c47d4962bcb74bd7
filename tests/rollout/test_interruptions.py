"""However a rollout ends, every environment is closed, no thread stays, and the next one works."""

import _thread
import itertools
import signal
import threading
import time

import numpy as np
import pytest

from minirl.errors import Interrupted
from tests.rollout import worlds
from tests.scripted import ScriptedGenerator


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """It does not in a process that a shell has put in the background."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def hang():
    """An event for the user's code to wait on, which is set when the test ends at the latest."""
    event = threading.Event()
    yield event
    event.set()


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def disturb(monkeypatch, method, number, action):
    """Call `action` within the call of the environments' `method` that has this number, from 1."""
    counter = itertools.count(1)

    def in_method(name):
        if name == method and next(counter) == number:
            action()

    monkeypatch.setattr(worlds.Disturbed, "disturb", staticmethod(in_method))


def collect(trainer):
    collector = trainer.run.samplers[0].collector
    groups = collector.collect(trainer.batch(1).examples, 2, np.random.RandomState(0))
    return [trajectory.tokens for group in groups for trajectory in group]


def assert_all_is_cleaned_up(threads_before):
    deadline = time.monotonic() + 30
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(deadline - time.monotonic())
        assert not thread.is_alive()
    assert worlds.LOG.count("made") == worlds.LOG.count("closed") > 1


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("method", ["constructor", "reset", "step"])
def test_ctrl_c_in_a_call_that_hangs(trainer_in, monkeypatch, hang, method, parallel):
    trainer = trainer_in("Disturbed", f"rollout.parallel_calls={parallel}", "train.batch_size=2")
    undisturbed = collect(trainer)
    threads = set(threading.enumerate())
    returned = []

    def interrupt_and_hang():
        press_ctrl_c()
        returned.append(hang.wait(60))

    worlds.LOG.clear()
    disturb(monkeypatch, method, 3, interrupt_and_hang)
    with pytest.raises(KeyboardInterrupt):
        collect(trainer)
    assert not returned
    assert worlds.LOG.count("made") == worlds.LOG.count("closed")
    hang.set()  # an environment that is made only now is closed too
    assert_all_is_cleaned_up(threads)
    assert collect(trainer) == undisturbed


def test_an_interruption_that_wakes_no_thread_is_noticed(trainer_in, monkeypatch, hang):
    """That is how Ctrl-C arrives on Windows."""
    trainer = trainer_in("Disturbed", "train.batch_size=1", generator=ScriptedGenerator(["Yes"]))
    returned = []

    def interrupt_and_hang():
        time.sleep(0.1)  # until the main thread waits
        _thread.interrupt_main()
        returned.append(hang.wait(20))

    disturb(monkeypatch, "step", 1, interrupt_and_hang)
    with pytest.raises(KeyboardInterrupt):
        collect(trainer)
    assert not returned


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_error_in_the_middle_of_decoding(trainer_in, error, parallel):
    trainer = trainer_in("Disturbed", f"rollout.parallel_calls={parallel}", "train.batch_size=2")
    undisturbed = collect(trainer)
    threads = set(threading.enumerate())
    passes = itertools.count()

    def fail(*_):
        if next(passes) == 15:
            raise error("in the model")

    hook = trainer.learner.policy.model.get_input_embeddings().register_forward_hook(fail)
    with pytest.raises(error, match="in the model"):
        collect(trainer)
    hook.remove()
    assert_all_is_cleaned_up(threads)
    assert collect(trainer) == undisturbed


def test_an_error_in_one_episode_frees_the_caches_of_all(trainer_in):
    generator = ScriptedGenerator(lambda context, turn: "Yes" if len(generator.contexts) < 6 else 1 / 0)
    trainer = trainer_in("Disturbed", "train.batch_size=2", generator=generator)
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        collect(trainer)
    assert not generator.kept
    assert_all_is_cleaned_up(threads)


def test_a_second_ctrl_c_gives_up_a_step_whose_environment_hangs_and_saves_the_one_before(
    play, monkeypatch, hang, tmp_path
):
    def interrupt_twice_and_hang():
        press_ctrl_c()
        time.sleep(0.5)  # or the two would count as one
        press_ctrl_c()
        hang.wait(60)

    # One episode is opened at the start, and three in each step.
    disturb(monkeypatch, "reset", 1 + 3 + 2, interrupt_twice_and_hang)
    with pytest.raises(Interrupted, match="stopped after step 1"):
        play("Disturbed", "train.batch_size=1", "train.steps=3")
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()
    assert worlds.LOG.count("made") == worlds.LOG.count("closed") == 1 + 3 + 2
