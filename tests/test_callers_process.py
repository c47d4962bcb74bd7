"""Using minirl from Python leaves the caller's process as it was."""

import csv
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState

import minirl
from tests import toys


def process():
    return {
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "imports": (list(sys.path), [name for name in sys.modules if "minirl_user" in name]),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "compiler": (torch._dynamo.config.recompile_limit, torch.fx.experimental._config.use_duck_shape),
        "accelerate": (dict(AcceleratorState._shared_state), dict(PartialState._shared_state)),
        "transformers": (transformers.logging.get_verbosity(), transformers.utils.logging.is_progress_bar_enabled()),
        "others": (csv.field_size_limit(), os.getcwd()),  # noqa: PTH109
    }


@pytest.fixture
def own_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.slow
def test_a_run_changes_nothing(train, tmp_path, own_accelerator, monkeypatch, fails):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options=None, **rest: compile_(f, backend="eager", **rest))
    monkeypatch.setattr("minirl.ops.tiles.compiled", minirl.ops.fusion.compiled.__wrapped__)
    (tmp_path / "rows.csv").write_text("prompt\nOne\nTwo\n")
    (tmp_path / "mine.py").write_text(f"def reward(prompts): return [1 / {int(not fails)}] * len(prompts)")
    overrides = (
        f"data.path={tmp_path}/rows.csv",
        f"rewards.low.function={tmp_path}/mine.py:reward",
        "model.compile=true",
    )
    train("sft", out="imports")  # libraries set variables of their own as they are imported
    before = process()
    try:
        train("grpo", *overrides, "grpo.kl_coef=0")
    except minirl.MinirlError as error:
        assert fails, error
    assert process() == before


def test_each_run_gets_the_neighbours_of_its_own_reward_file(train, tmp_path):
    for value in 1, 2:
        (folder := tmp_path / f"project{value}").mkdir()
        (folder / "helper.py").write_text(f"VALUE = {value}")
        (folder / "mine.py").write_text("import helper\ndef reward(prompts): return [helper.VALUE] * len(prompts)")
        run = train("grpo", f"rewards.low.function={folder}/mine.py:reward", "train.steps=1", out=f"run{value}")
        assert run.metrics["reward/low"] == value
    assert "helper" not in sys.modules


def test_generate_changes_nothing():
    model, before = toys.make_model(), process()
    minirl.generate(model, [[1, 2]], max_new_tokens=2)
    assert process() == before


def test_importing_and_using_ops_sets_no_variable_and_imports_only_torch():
    script = """
import os, sys, torch
before = dict(os.environ)
from minirl import ops
x = torch.ones(4, 4, requires_grad=True)
ops.linear_logprobs(x, x, torch.arange(4)).sum().backward()
assert dict(os.environ) == before and "transformers" not in sys.modules
"""
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    subprocess.run([sys.executable, "-c", script], check=True, env=env | {"MINIRL_ONEDNN": "1"})
