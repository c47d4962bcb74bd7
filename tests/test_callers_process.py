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
from minirl.ops import tiles
from tests import toys


def process_state():
    """Return all that is global in the process and that minirl or its libraries might set."""
    environment = dict(os.environ)
    environment.pop("PYTEST_CURRENT_TEST", None)
    return {
        "environment": environment,
        "working folder": os.getcwd(),  # noqa: PTH109
        "import path": list(sys.path),
        "users' modules": [name for name in sys.modules if "minirl_user" in name],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "Python's generator": random.getstate(),
        "NumPy's generator": np.random.get_state()[1].tolist(),
        "torch's generator": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "gradients": torch.is_grad_enabled(),
        "recompile limit": torch._dynamo.config.recompile_limit,
        "duck shapes": torch.fx.experimental._config.use_duck_shape,
        "accelerate": (dict(AcceleratorState._shared_state), dict(PartialState._shared_state)),
        "transformers' logging": transformers.logging.get_verbosity(),
        "transformers' bars": transformers.utils.logging.is_progress_bar_enabled(),
        "CSV field limit": csv.field_size_limit(),
    }


@pytest.fixture
def own_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["untraced", pytest.param("traced", marks=pytest.mark.release)])
def quick_compiler(request, monkeypatch):
    """Make `model.compile` generate no code, and cache nothing for other tests.

    minirl changes the compiler's settings around each call, whether or not anything is traced.
    """
    real_compile = torch.compile

    def compile_quickly(function, options=None, **rest):
        if request.param == "untraced":
            return function
        return real_compile(function, backend="eager", **rest)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    monkeypatch.setattr(tiles, "compile_function", tiles.compile_function.__wrapped__)


@pytest.fixture
def train_with_reward(train, tmp_path, own_accelerator, quick_compiler):
    """`train_with_reward(expression)` makes a run that touches all of `process_state`."""
    train("sft", "train.steps=1", out="imports")  # libraries set variables as they are imported
    rows = tmp_path / "rows.csv"
    rows.write_text("prompt\nOne\nTwo\n")

    def train_with_reward(expression):
        code = tmp_path / "mine.py"
        code.write_text(f"def reward(prompts): return [{expression}] * len(prompts)")
        settings = f"data.path={rows}", f"rewards.low.function={code}:reward", "model.compile=true"
        return train("grpo", *settings, "grpo.kl_coef=0")

    return train_with_reward


def test_a_run_changes_nothing(train_with_reward):
    before = process_state()
    assert train_with_reward("1").step == 2
    assert process_state() == before


def test_a_run_that_fails_changes_nothing(train_with_reward):
    before = process_state()
    with pytest.raises(minirl.MinirlError, match=r"low\.function raised ZeroDivisionError"):
        train_with_reward("1 / 0")
    assert process_state() == before


def test_each_run_gets_the_neighbours_of_its_own_reward_file(train, tmp_path):
    code = "import helper\ndef reward(prompts): return [helper.VALUE] * len(prompts)"
    for value in 1, 2:
        folder = tmp_path / f"project{value}"
        folder.mkdir()
        (folder / "helper.py").write_text(f"VALUE = {value}")
        (folder / "mine.py").write_text(code)
        reward = f"rewards.low.function={folder}/mine.py:reward"
        run = train("grpo", reward, "train.steps=1", out=f"run{value}")
        assert run.metrics["reward/low"] == value
    assert "helper" not in sys.modules


def test_generate_changes_nothing():
    model = toys.make_model()
    before = process_state()
    minirl.generate(model, [[1, 2]], max_new_tokens=2)
    assert process_state() == before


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
