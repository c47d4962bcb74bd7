"""Reward functions: what they are given, and that nothing they do can break a run."""

import asyncio
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml

from minirl import InputError, MinirlError
from minirl.config import load
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from tests import toys
from tests.scripted import ScriptedGenerator
from tests.toy_tokenizers import make_tokenizer


@pytest.fixture
def with_function(train, tmp_path):
    def run(source, *overrides, recipe="grpo"):
        (tmp_path / "mine.py").write_text(source)
        return train(recipe, f"rewards.low.function={tmp_path}/mine.py:f", *overrides)

    return run


def test_a_function_gets_what_it_accepts_as_trl_gives_it(with_function, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"Q{n}"}], "level": n} for n in range(4)]
    source = f"""
import json
async def f(completions, level, unused=1, **rest):
    json.dump([completions, level, rest], open({str(tmp_path / "seen")!r}, "w"), default=str)
    return level
"""
    run = with_function(source, f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}", "rewards.low.weight=2")
    completions, levels, rest = json.loads((tmp_path / "seen").read_text())
    assert sorted(levels) == sorted([0, 1, 2, 3] * 3)
    assert rest["prompts"] == [rows[level]["prompt"] for level in levels]
    assert {(len(c), c[0]["role"]) for c in completions} == {(1, "assistant")}
    assert len(rest["completion_ids"]) == 12
    assert (run.metrics["reward"], run.metrics["reward/low"], run.metrics["equal_group_fraction"]) == (3, 1.5, 1)


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_a_function_may_decline(with_function, recipe):
    source = "def f(completions): return [None if n % 2 else float(n % 4) for n in range(len(completions))]"
    metrics = with_function(source, recipe=recipe).metrics
    assert (metrics["reward"], metrics["unrated_fraction"]) == (1, 0.5)
    assert "skipped" not in metrics


def test_a_failing_function_loses_no_step(with_function, train, tmp_path):
    source = "calls = []\ndef f(completions):\n    calls.append(1)\n    if {}:\n        return 1 / 0\n"
    source += "    return [len(text) for text in completions]"
    message = r"rewards\.low\.function raised ZeroDivisionError: division by zero \(.*mine\.py, line 5\)"
    with pytest.raises(MinirlError, match=message) as caught:
        with_function(source.format("len(calls) == 3"), "train.steps=4")
    assert caught.value.status == 1
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()
    mended = with_function(source.format("False"), "train.steps=4")
    straight = train("grpo", f"rewards.low.function={tmp_path}/mine.py:f", "train.steps=4", out="straight")
    toys.assert_same_run(mended, straight)


def test_a_function_that_needs_a_missing_column_is_refused_before_training(with_function, tmp_path):
    with pytest.raises(InputError, match=r"needs `answer`, and the rows of .*pairs.jsonl give chosen, completion_ids"):
        with_function("def f(completions, answer): ...")
    assert not (tmp_path / "run").exists()


SEMAPHORE = """
import asyncio
limit = asyncio.Semaphore(2)
async def one(text):
    async with limit:
        await asyncio.sleep(0.001)
        return len(text)
async def f(completions):
    return await asyncio.gather(*map(one, completions))
"""


def test_an_async_function_keeps_its_loop_and_runs_inside_another(with_function):
    async def notebook():
        return with_function(SEMAPHORE, "train.steps=3")

    assert asyncio.run(notebook()).step == 3


FORKING = """
import concurrent.futures, multiprocessing, os, sys, time
def score(text): return len(text)
def try_workers(method, texts):
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map(score, texts) == list(map(len, texts))
def f():
    try_workers("spawn", ["a", "bc"])  # here, since a factory has no time limit
    return reward
def reward(completions, trainer_state):
    if trainer_state.global_step == 3:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(time.sleep, 1e4).result()
    if (child := os.fork()) == 0:
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    for _ in range(3):
        try_workers("fork", completions)
    return list(map(len, completions))
"""


@pytest.mark.slow
def test_a_function_may_fork_and_spawn_and_the_command_ends_though_its_threads_never_do(toy, tmp_path):
    (tmp_path / "mine.py").write_text(FORKING)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(toys.config(toy, "grpo", "run")))
    overrides = "rewards.low.function=mine.py:f", "rewards.low.args={}", "train.steps=4", "rollout.timeout=5"
    command = [sys.executable, "-m", "minirl", "run", "run.yaml", *overrides]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "rewards.low.function gave no result within rollout.timeout=5 seconds" in done.stderr
    assert "stopping" not in done.stderr
    assert len(toys.lines(tmp_path / "run")) == 3, done.stderr
    assert (tmp_path / "run/checkpoints/step-000003").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("def", "sys.exit(0)", r"raised SystemExit: 0 \(.*mine\.py, line"),
        ("async def", "sys.exit(0)", "raised SystemExit"),
        ("async def", "await asyncio.gather(leave())", "raised SystemExit"),
        ("async def", "raise asyncio.CancelledError", "raised CancelledError"),
        ("def", "return (sys.exit(0) for _ in completions)", "raised SystemExit"),
        ("def", "time.sleep(1e4)", "gave no result within"),
        ("def", "while True: pass", "gave no result within"),
        ("def", "while True: patient()", "gave no result within"),
        ("async def", "await asyncio.Event().wait()", "gave no result within"),
        ("def", "asyncio.run(asyncio.sleep(1e4))", "gave no result within"),
        ("def", "return [float('nan')] * len(completions)", "gave nan for"),
        ("def", "return [1.0]", "returned 1 rewards for 3 completions"),
        ("def", "return 1.0", "must return a list"),
        ("def", "return dict(enumerate([0.3] * len(completions)))", "must return a list"),
        ("def", "return set(range(len(completions)))", "must return a list"),
        ("def", "return '1' * len(completions)", "must return a list"),
    ],
)
def test_exits_hangs_and_wrong_results_name_the_reward_and_lose_no_step(with_function, tmp_path, kind, body, message):
    source = f"""
import asyncio, sys, time
async def leave(): sys.exit(0)
def patient():
    try: time.sleep(1)
    except Exception: pass
{kind} f(completions, trainer_state):
    if trainer_state.global_step < 1:
        return list(map(len, completions))
    {body}
"""
    with pytest.raises(MinirlError, match=f"rewards.low(.function)? {message}") as caught:
        with_function(source, "train.batch_size=1", f"rollout.timeout={0.5 if 'within' in message else 100}")
    assert caught.value.status == 1
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_a_timeout_holds_off_the_main_thread_too(with_function):
    with ThreadPoolExecutor() as pool, pytest.raises(MinirlError, match="gave no result within"):
        pool.submit(with_function, "import time\ndef f(): time.sleep(30)", "rollout.timeout=0.2").result()


def test_a_function_runs_on_the_main_thread_and_its_chdir_has_no_effect(with_function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "away").mkdir()
    source = f"""
import os, signal
os.chdir({str(tmp_path / "away")!r})
def f(completions):
    os.chdir({str(tmp_path / "away")!r})
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return list(map(len, completions))
"""
    with_function(source, "output_dir=here", "rollout.timeout=100")
    assert (tmp_path / "here/checkpoints/step-000002").is_dir()
    assert (Path.cwd(), os.listdir(tmp_path / "away")) == (tmp_path, [])  # noqa: PTH208


def test_a_file_that_exits_as_it_is_imported_is_refused(with_function):
    with pytest.raises(InputError, match=r"cannot import .*SystemExit.*mine\.py, line 2"):
        with_function("import sys\nsys.exit(0)")


@pytest.mark.parametrize("first", ["tally.py:f", "reader.py:g"])
def test_a_neighbour_shares_the_files_state(train, tmp_path, first):
    """The names are this test's own, since tests that call the command line leave their folders on `sys.path`."""
    (tmp_path / "reader.py").write_text("import tally\ndef g(prompts): return [len(tally.seen)] * len(prompts)")
    (tmp_path / "tally.py").write_text("seen = []\ndef f(prompts):\n    seen.append(1)\n    return [0] * len(prompts)")
    order = {"low": first, "next": "tally.py:f", "last": "reader.py:g"}
    overrides = [f"rewards.{name}.function={tmp_path}/{function}" for name, function in order.items()]
    assert train("grpo", *overrides).metrics["reward/last"] == (4 if "tally" in first else 2)


@pytest.mark.parametrize("as_chat", [False, True])
def test_only_the_terminator_is_taken_out_of_a_completion(toy, tmp_path, as_chat):
    tokenizer = make_tokenizer()
    stops = f"rollout.stop_token_ids={[6, *tokenizer.encode('.')]}"
    job = load(toys.config(toy, "grpo", tmp_path), [stops, f"data.as_chat={as_chat}"])
    generator = ScriptedGenerator([], end="")
    trainer = Trainer(Setup(job, generator=generator))
    collector = trainer.run.samplers[0].collector
    said = "<|start_header_id|>4<|end_header_id|>7"
    for end, kept in ("<|im_end|>", ""), ("<|endoftext|>", ""), ("<|eot_id|>", ""), (".", "."), ("", ""):
        generator.script = [said + end]
        ((trajectory,),) = collector.collect(trainer.run.data.take([0]), 1, np.random.RandomState(0))
        assert trajectory.text == said + kept


def test_a_factory_the_trainers_state_and_logging_work_as_in_trl(with_function, toy):
    source = """
made = []
def f(scale, word):
    made.append(1)
    def reward(completions, **kwargs):
        state = kwargs["trainer_state"]
        kwargs["log_metric"]("made", len(made))
        for value in 0, 2 * state.max_steps:
            kwargs["log_metric"]("steps", value)
        kwargs["log_extra"]("word", [word] * len(completions))
        return [scale * state.global_step] * len(completions)
    return reward
"""
    overrides = "rewards.low.args={scale: 10, word: hi}", f"data.eval_path={toy}/pairs.jsonl"
    with_function(source, *overrides, "train.steps=2")
    run = with_function(source, *overrides, "train.steps=3")
    assert [(line["reward"], line["made"], line["steps"]) for line in toys.lines(run)] == [
        (0, 1, 2),
        (10, 1, 2),
        (20, 1, 3),
    ]
    assert [line["eval/reward"] for line in toys.lines(run, evaluations=True)] == [20, 30, 30]  # each run's last state
    assert json.loads((run.output_dir / "samples.jsonl").read_text().splitlines()[0])["extra"] == {"word": "hi"}
    with pytest.raises(InputError, match=r"rewards\.low\.args\.scale: 10 -> 11"):
        with_function(source, *overrides, "train.steps=4", "rewards.low.args.scale=11")


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("def f(limit): ...", [], "give its arguments in rewards.low.args"),
        ("def f(limit): return 3", ["rewards.low.args={limit: 1}"], "must return the reward function, not 3"),
        ("def f(): ...", ["rewards.low.args={limit: 1}"], "unexpected keyword argument 'limit'"),
        ("def f(environments): ...", [], "needs `environments`"),
    ],
)
def test_a_misused_function_gets_a_message(with_function, source, overrides, message):
    with pytest.raises(MinirlError, match=re.escape(message)):
        with_function(source, *overrides)


def test_logging_never_hides_a_metric_or_stops_a_run_and_the_arguments_can_be_pickled(with_function, tmp_path, capsys):
    source = """
import pickle
def f(completions, **kwargs):
    pickle.dumps(kwargs)
    for name in "loss", "unrated_fraction", "reward/low", "reward/other":
        kwargs["log_metric"](name, 7)
    kwargs["log_extra"]("same", completions)
    kwargs["log_extra"]("short", [1])
    return [0] * len(completions)
"""
    metrics = with_function(source, f"rewards.twin.function={tmp_path}/mine.py:f").metrics
    logged = {name for name, value in metrics.items() if value == 7}
    assert logged == {"logged/loss", "logged/unrated_fraction", "logged/reward/low", "reward/other"}
    assert "log_extra leaves out short" in capsys.readouterr().err
