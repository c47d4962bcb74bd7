"""Two and three CPU processes on loopback against one."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
import yaml

import minirl
from minirl.runtime import Runtime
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
    "sharded-ppo": ("ppo", ["model.shard=true", "ppo.critic.mode=separate", "rewards.judge.model=WORLD/judge"]),
    "sharded-shared-critic": ("ppo", ["model.shard=true", "ppo.minibatches=2", "model.lora.rank=2"]),
    "sharded-episodes": ("grpo", [*EPISODES, "model.shard=true", "grpo.resample=1", "grpo.mask_truncated=true"]),
    "sharded-distill": ("distill", ["model.shard=true", "eval.samples=2"]),
    "sharded-experts": ("grpo", ["model.shard=true", "model.name=WORLD/mixture", "model.activation_offloading=true"]),
    "sharded-expert-lora": ("grpo", ["model.shard=true", "model.name=WORLD/mixture", "model.lora.rank=4"]),
    "sharded-merged": ("sft", ["model.shard=true", "model.name=WORLD/adapted/policy", "eval.best=eval/loss"]),
    "sharded-continued": ("ppo", ["model.shard=true", "model.name=WORLD/adapted/policy", "model.lora.rank=4"]),
}
RESUMED = ["ppo", "sharded-dpo", "sharded-lora", "sharded-ppo", "sharded-experts", "sharded-expert-lora"]
IN_CI = {
    2: ["ppo", "episodes", "one-class-each", "sharded-dpo", "sharded-distill", "sharded-expert-lora"],
    3: ["sharded-ppo", "sharded-episodes", "sharded-experts", "sharded-merged"],
}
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


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    world = toys.make_world(tmp_path_factory.mktemp("world"))
    toys.save_model(world / "judge", kind="AutoModelForSequenceClassification", num_labels=1)
    toys.save_model(world / "mixture", "qwen3_moe")
    minirl.run(toys.config(world, "sft", world / "adapted"), [f"model.name={world}/mixture", "model.lora.rank=4"])
    return world


def job(toy, folder, case, *more):
    recipe, overrides = CASES[case]
    overrides = [each.replace("WORLD", str(toy)) for each in overrides]
    return toys.config(toy, recipe, folder), [*COMMON, *overrides, *more]


def alone(toy, folder, case, *more):
    return minirl.run(*job(toy, folder, case, "model.shard=false", *more))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun():
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def run_in_processes(count, toy, root, cases):
    """They are started once, and work through every case."""
    jobs = [job(toy, root / case, case) for case in cases]
    for case in cases:
        if case in RESUMED:  # the folders are named after the numbers of processes before and after
            alone(toy, root / f"{case}-1-n", case, "train.steps=2")
            jobs += [job(toy, root / f"{case}-{kind}", case, "train.steps=2") for kind in ("n-1", "n-n", "n-m")]
            jobs += [job(toy, root / f"{case}-{kind}", case) for kind in ("1-n", "n-n")]
    work_through(count, root, jobs)


def work_through(count, root, jobs):
    (root / "jobs.json").write_text(json.dumps(jobs))
    (root / "worker.py").write_text(WORKER)
    command = [*torchrun(), f"--nproc-per-node={count}", "worker.py", "jobs.json", OWN_CACHES]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-9000:]
    assert f"on cpu x {count}" in done.stderr
    assert "because it" not in done.stderr  # every fast path is proved on the shards too


def exported(run):
    """The final policy's tensors, in however many files they lie."""
    return {name.partition(":")[2]: x for name, x in toys.weights(run).items() if name.startswith("policy/")}


@pytest.mark.parametrize(
    ("count", "cases"),
    [
        *[pytest.param(count, cases, id=f"{count}") for count, cases in IN_CI.items()],
        *[
            pytest.param(count, [c for c in CASES if c not in cases], id=f"{count}-others", marks=pytest.mark.release)
            for count, cases in IN_CI.items()
        ],
    ],
)
def test_several_processes_give_the_curve_of_one_and_resume_with_any_number(toy, tmp_path, count, cases):
    several = tmp_path / "several"
    several.mkdir()
    run_in_processes(count, toy, several, cases)
    resumed = [case for case in cases if case in RESUMED]
    if count == 3:
        work_through(2, several, [job(toy, several / f"{case}-n-m", case) for case in resumed])
    for case in cases:
        one = alone(toy, tmp_path / case, case)
        assert_same_curve(several / case, one)
        assert_same_curve(several / case, one, evaluations=True)
        torch.testing.assert_close(exported(several / case), exported(one), rtol=0, atol=1e-3)
        if case in RESUMED:
            assert_same_run(several / f"{case}-n-n", several / case)
            assert_same_curve(several / f"{case}-1-n", one)
            assert_same_curve(alone(toy, several / f"{case}-n-1", case), one)
            if count == 3:
                assert_same_curve(several / f"{case}-n-m", one)


DYING = """
import os, signal

def reward(completion_ids, trainer_state):
    if os.environ.get("RANK") == "1" and trainer_state.global_step >= 2:  # it may have no row in a step
        os.kill(os.getpid(), signal.SIGKILL)
    return [float(sum(ids) % 5) for ids in completion_ids]
"""


@pytest.mark.parametrize("case", ["sharded-episodes", *for_release("grpo")])
def test_a_process_that_dies_ends_the_others_with_a_message(toy, tmp_path, case):
    """No launcher ends them here, as none would on another machine."""
    (tmp_path / "dying.py").write_text(DYING)
    more = f"rewards.low.function={tmp_path}/dying.py:reward", "checkpoint.every=1"
    tree, overrides = job(toy, tmp_path / "run", case, *more)
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    command = [sys.executable, "-m", "minirl", "run", "mine.yaml", *overrides]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=os.environ | place | {"RANK": str(n)}, **options) for n in range(3)]
    try:
        said = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert processes[1].returncode == -signal.SIGKILL, said[1]
    for rank in 0, 2:
        assert processes[rank].returncode == 1, said[rank]
        assert f"process {rank} stops, since another of the run's processes has ended" in said[rank]
        assert "Traceback" not in said[rank]
    assert_same_curve(alone(toy, tmp_path / "run", case, *more), alone(toy, tmp_path / "one", case, *more))


def test_gradients_are_summed_in_a_few_calls(monkeypatch):
    sizes = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x: sizes.append(x.mul_(2).numel()))
    monkeypatch.setattr("minirl.runtime.BUCKET_BYTES", 400)
    runtime = Runtime("cpu")
    runtime.world_size = 2
    tensors = [torch.randn(5, 2).T for _ in range(15)] + [torch.randn(200), torch.randn(3).bfloat16()]
    doubled = [2 * x for x in tensors]
    runtime.all_reduce(tensors)
    torch.testing.assert_close(tensors, doubled)
    assert sizes == [100, 50, 200, 3]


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
