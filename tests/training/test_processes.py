"""Two CPU processes on loopback against one. They are started once, and work through every case."""

import json
import socket
import subprocess
import sys

import pytest

import minirl
from tests import toys
from tests.toys import RECIPES, assert_same_curve, assert_same_run

# A batch of 3 leaves one process fewer rows, and an epoch's last batch leaves it none.
COMMON = [
    "train.batch_size=3",
    "train.micro_batch_tokens=40",
    "train.steps=5",
    "data.limit=9",
    "data.eval_fraction=0.2",
]
EPISODES = ["data.as_chat=true", "rollout.environment=tests.sampling.worlds:Counting", "rollout.max_new_tokens=60"]
CASES = {recipe: (recipe, []) for recipe in RECIPES} | {
    "episodes": ("grpo", [*EPISODES, "grpo.resample=1", "grpo.mask_truncated=true"]),
    "minibatches": ("ppo", ["ppo.minibatches=3", "ppo.critic.mode=separate", "model.lora.rank=2"]),
    "one-class-each": ("kto", ["data.shuffle=false", "train.batch_size=2"]),
    "sharded-dpo": ("dpo", ["model.shard=true", "eval.samples=2"]),
    "sharded-kto": ("kto", ["model.shard=true", "model.activation_checkpointing=true"]),
    "sharded-bco": ("bco", ["model.shard=true"]),
    "sharded-reward": ("reward", ["model.shard=true"]),
    "sharded-lora": ("sft", ["model.shard=true", "model.lora.rank=2"]),
}
RESUMED = ["ppo", "sharded-dpo", "sharded-lora"]
WORKER = """
import json, sys, minirl, tests.toys
tests.toys.without_report().start()
for config, overrides in json.load(open(sys.argv[1])):
    minirl.run(config, overrides)
"""


def job(toy, folder, case, *more):
    recipe, overrides = CASES[case]
    return toys.config(toy, recipe, folder), [*COMMON, *overrides, *more]


def alone(toy, folder, case, *more):
    return minirl.run(*job(toy, folder, case, "model.shard=false", *more))


@pytest.fixture(scope="module")
def two(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    jobs = [job(toy, root / case, case) for case in CASES]
    for case in RESUMED:
        alone(toy, root / f"{case}-1-2", case, "train.steps=2")
        jobs += [job(toy, root / f"{case}-{kind}", case, "train.steps=2") for kind in ("2-1", "2-2")]
        jobs += [job(toy, root / f"{case}-{kind}", case) for kind in ("1-2", "2-2")]
    (root / "jobs.json").write_text(json.dumps(jobs))
    (root / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, "worker.py", "jobs.json"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "on cpu x 2" in done.stderr
    return root


def test_two_processes_give_the_curve_of_one_and_resume_with_either_number(two, toy, tmp_path):
    for case in CASES:
        one = alone(toy, tmp_path / case, case)
        assert_same_curve(two / case, one)
        assert_same_curve(two / case, one, evaluations=True)
        if case in RESUMED:
            assert_same_run(two / f"{case}-2-2", two / case)
            assert_same_curve(two / f"{case}-1-2", one)
            assert_same_curve(alone(toy, two / f"{case}-2-1", case), one)
