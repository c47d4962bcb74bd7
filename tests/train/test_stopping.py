"""However a run ends, its last whole step is saved."""

import contextlib
import functools
import os
import re
import signal
import sys
import time

import pytest
import torch
import yaml

import minirl
from minirl import MinirlError, console
from minirl.cli import main
from minirl.engine import weights
from minirl.eval.evaluator import Evaluator
from minirl.train import signals
from minirl.train.optimizer import Optimizer
from minirl.train.trainer import Trainer
from tests import toys
from tests.toys import assert_same_run, lines, saved


@pytest.fixture
def command(toy, tmp_path):
    """`command(recipe, *overrides)` gives the status of `minirl run`, for five steps."""

    def command(recipe, *overrides):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(toys.config(toy, recipe, tmp_path / "run")))
        return main(["run", str(tmp_path / "mine.yaml"), "train.steps=5", *overrides])

    return command


@pytest.fixture(scope="module")
def straight(toy, tmp_path_factory):
    """`straight(recipe)` gives the undisturbed run of five steps."""
    root = tmp_path_factory.mktemp("straight")
    return functools.cache(lambda recipe: minirl.run(toys.config(toy, recipe, root / recipe), ["train.steps=5"]))


@pytest.fixture
def handled_by():
    """`handled_by(number, handler)` holds for this test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("SIGINT", "ppo"), ("SIGTERM", "sft"), ("SIGHUP", "sft"), ("SIGQUIT", "sft"), ("SIGUSR1", "sft")],
)
def test_a_signal_finishes_the_step_and_saves(command, straight, tmp_path, at_step, handled_by, capsys, name, recipe):
    handled_by(number := getattr(signal, name), signal.SIG_DFL)
    at_step(3, lambda: signal.raise_signal(number))
    assert command(recipe) == 128 + number
    assert f"To continue: minirl run {tmp_path}/run/config.yaml" in capsys.readouterr().err
    assert (saved(tmp_path / "run"), signal.getsignal(number)) == (["step-000003"], signal.SIG_DFL)
    assert main(["run", f"{tmp_path}/run/config.yaml"]) == 0
    assert_same_run(tmp_path / "run", straight(recipe))


def test_under_nohup_a_hangup_stops_nothing(command, at_step, handled_by):
    handled_by(signal.SIGHUP, signal.SIG_IGN)
    at_step(3, lambda: signal.raise_signal(signal.SIGHUP))
    assert command("sft") == 0


@pytest.mark.parametrize("sent", [[signal.SIGINT] * 2, [signal.SIGTERM]], ids=["Ctrl-C twice", "SIGTERM"])
def test_a_step_that_hangs_is_given_up_and_the_one_before_is_saved(
    command, train, straight, tmp_path, at_step, monkeypatch, sent
):
    def hang():
        for number in sent:
            signal.raise_signal(number)
        time.sleep(60)

    monkeypatch.setattr(signals, "GRACE", 0)
    at_step(3, hang)
    assert command("ppo") == 128 + sent[0]
    assert (saved(tmp_path / "run"), len(lines(tmp_path / "run"))) == (["step-000002"], 2)
    assert_same_run(train("ppo", "train.steps=5"), straight("ppo"))


def test_a_hang_is_given_up_with_no_second_signal(command, tmp_path, at_step, monkeypatch):
    monkeypatch.setattr(signals, "GRACE", 0.2)
    at_step(3, lambda: [signal.raise_signal(signal.SIGTERM), time.sleep(60)])
    assert (command("sft"), saved(tmp_path / "run")) == (128 + signal.SIGTERM, ["step-000002"])


def test_an_update_that_has_begun_is_finished_whatever_comes(command, train, straight, tmp_path, monkeypatch):
    end = Optimizer.end_update

    def ending(optimizer):
        for _ in range(3 * (optimizer.num_updates == 2)):
            signal.raise_signal(signal.SIGINT)
        end(optimizer)

    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "end_update", ending)
        assert (command("sft"), saved(tmp_path / "run")) == (130, ["step-000003"])
    assert_same_run(train("sft", "train.steps=5"), straight("sft"))


def test_a_checkpoint_is_there_before_its_evaluation_begins(command, tmp_path, monkeypatch):
    evaluate, found = Evaluator.evaluate, []

    def evaluating(evaluator):
        found.append([path.name for path in tmp_path.glob("run/checkpoints/step-*")])
        return evaluate(evaluator)

    monkeypatch.setattr(Evaluator, "evaluate", evaluating)
    command("sft", "data.eval_fraction=0.2", "eval.every=3", "checkpoint.every=3", "checkpoint.keep=1")
    assert found == [[], ["step-000003"], ["step-000005"]]


def test_an_exit_from_inside_a_step_saves_the_one_before(train, tmp_path, at_step):
    at_step(3, sys.exit)
    with pytest.raises(SystemExit):
        train("sft", "train.steps=5")
    assert saved(tmp_path / "run") == ["step-000002"]


def test_weights_that_an_abandoned_rollout_has_not_put_back_are_saved_as_they_were(train, tmp_path, monkeypatch):
    expected, step, abandoned = train("sft", "train.steps=2", out="straight"), Trainer.step, []

    def interrupted(trainer):
        if trainer.run.step == 1 and not abandoned:
            weight = trainer.learner.policy.model.lm_head.weight
            abandoned.append(weights.replaced(weight, weight.data.bfloat16(), in_place=True))
            abandoned[0].__enter__()
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("sft")
    assert saved(tmp_path / "run") == ["step-000001"]
    assert_same_run(train("sft"), expected)


@pytest.mark.parametrize("ctrl_c", [False, True], ids=["head", "tee"])
def test_output_without_a_reader_stops_nothing(command, tmp_path, at_step, monkeypatch, ctrl_c):
    reader, writer = os.pipe()

    def leave():
        os.close(reader)
        print("a reward function's own", flush=True)
        if ctrl_c:
            signal.raise_signal(signal.SIGINT)

    at_step(3, leave)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        status = command("sft")
    assert (status, saved(tmp_path / "run")) == ((130, ["step-000003"]) if ctrl_c else (0, ["step-000005"]))


@pytest.mark.parametrize("more", [[], ["model.precision=bf16"], ["optimizer.name=torch.optim.SGD"]])
def test_weights_that_are_not_finite_are_never_saved(command, tmp_path, more):
    assert command("sft", "optimizer.lr=1e39", "train.steps=1", *more) == 1
    assert not list(tmp_path.glob("run/**/*.safetensors"))


def test_nor_are_those_that_an_optimizer_spoils_in_the_last_step(train, tmp_path, monkeypatch):
    train("sft")
    before = toys.contents(tmp_path / "run/policy")
    monkeypatch.setattr(Optimizer, "end_update", lambda self: [*self.parameters.values()][-1].data.fill_(torch.nan))
    with pytest.raises(MinirlError, match="not finite after step 3"):
        train("sft", "train.steps=3")
    assert (saved(tmp_path / "run"), toys.contents(tmp_path / "run/policy")) == (["step-000002"], before)


def test_without_a_terminal_the_reference_pass_shows_lines_of_progress(command, fresh_cache, monkeypatch, capsys):
    monkeypatch.setattr(console, "LINE_SECONDS", 0)
    command("kto")
    said = capsys.readouterr().err
    assert re.findall(r"reference, in batches: (\d) of 5 done", said) == list("01234")


@pytest.mark.parametrize(("pressed", "status"), [(True, 130), (False, 2)])
def test_an_error_that_a_library_makes_of_ctrl_c_names_no_false_cause(command, monkeypatch, capsys, pressed, status):
    def load(*args, **options):
        with contextlib.suppress(KeyboardInterrupt):
            if pressed:
                signal.raise_signal(signal.SIGINT)
        raise ValueError("no such shape")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", load)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert command("sft") == status
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert ("no such shape" in capsys.readouterr().err) != pressed
