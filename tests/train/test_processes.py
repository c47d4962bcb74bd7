"""Two CPU processes on loopback against one."""

import json
import os
import socket
import subprocess
import sys

import pytest
import yaml

import minirl
from tests import toys
from tests.toys import RECIPES, assert_same_curve, assert_same_run
from tests.train.cases import for_release

pytestmark = pytest.mark.slow

# A batch of 3 leaves one process fewer rows, and an epoch's last batch leaves it none.
COMMON = [
    "train.batch_size=3",
    "train.micro_batch_tokens=40",
    "train.steps=5",
    "data.limit=9",
    "data.eval_fraction=0.2",
]
EPISODES = ["data.as_chat=true", "rollout.environment=tests.rollout.worlds:Counting", "rollout.max_new_tokens=60"]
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
REPRESENTATIVE = ["ppo", "episodes", "one-class-each", "sharded-dpo"]
OWN_CACHES = "one-class-each"  # here the processes share no cache, as on two machines
WORKER = """
import json, os, sys, minirl, tests.toys
tests.toys.without_report().start()
shared = os.environ["MINIRL_CACHE"]
for config, overrides in json.load(open(sys.argv[1])):
    is_own = config["output_dir"].endswith(sys.argv[2])
    os.environ["MINIRL_CACHE"] = os.path.abspath("cache" + os.environ["RANK"]) if is_own else shared
    minirl.run(config, overrides)
"""


def job(toy, folder, case, *more):
    recipe, overrides = CASES[case]
    return toys.config(toy, recipe, folder), [*COMMON, *overrides, *more]


def alone(toy, folder, case, *more):
    return minirl.run(*job(toy, folder, case, "model.shard=false", *more))


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", *place]


def run_in_two_processes(toy, root, cases):
    """They are started once, and work through every case."""
    jobs = [job(toy, root / case, case) for case in cases]
    for case in cases:
        if case in RESUMED:  # the folders are named after the numbers of processes before and after
            alone(toy, root / f"{case}-1-2", case, "train.steps=2")
            jobs += [job(toy, root / f"{case}-{kind}", case, "train.steps=2") for kind in ("2-1", "2-2")]
            jobs += [job(toy, root / f"{case}-{kind}", case) for kind in ("1-2", "2-2")]
    (root / "jobs.json").write_text(json.dumps(jobs))
    (root / "worker.py").write_text(WORKER)
    command = [*torchrun(), "--nproc-per-node=2", "worker.py", "jobs.json", OWN_CACHES]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "on cpu x 2" in done.stderr


@pytest.mark.parametrize(
    "cases",
    [REPRESENTATIVE, *for_release([case for case in CASES if case not in REPRESENTATIVE])],
    ids=["representative", "others"],
)
def test_two_processes_give_the_curve_of_one_and_resume_with_either_number(toy, tmp_path, cases):
    two = tmp_path / "two"
    two.mkdir()
    run_in_two_processes(toy, two, cases)
    for case in cases:
        one = alone(toy, tmp_path / case, case)
        assert_same_curve(two / case, one)
        assert_same_curve(two / case, one, evaluations=True)
        if case in RESUMED:
            assert_same_run(two / f"{case}-2-2", two / case)
            assert_same_curve(two / f"{case}-1-2", one)
            assert_same_curve(alone(toy, two / f"{case}-2-1", case), one)


@pytest.mark.release
def test_two_nodes_give_the_curve_of_one_process_and_end_cleanly(toy, tmp_path):
    """Each node has a launcher and a cache of its own, as a machine would, and they share the run's folder."""
    tree, overrides = job(toy, tmp_path / "nodes", "grpo")
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
    launcher, nodes = [*torchrun(), "--nnodes=2", "--nproc-per-node=1"], []
    for rank in range(2):
        command = [*launcher, f"--node-rank={rank}", "-m", "minirl", "run", "mine.yaml", *overrides]
        with (tmp_path / f"log{rank}").open("w") as log:
            cache = {"MINIRL_CACHE": str(tmp_path / f"cache{rank}")}
            nodes.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | cache, stdout=log, stderr=log))
    try:
        assert [node.wait(300) for node in nodes] == [0, 0], (tmp_path / "log0").read_text()
    finally:
        for node in nodes:
            node.terminate()
    assert "on cpu x 2" in (tmp_path / "log0").read_text()
    one = alone(toy, tmp_path / "one", "grpo")
    assert_same_curve(tmp_path / "nodes", one)
    assert_same_curve(tmp_path / "nodes", one, evaluations=True)
