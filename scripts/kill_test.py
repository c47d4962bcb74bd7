"""SIGKILL tiny PPO and DPO runs at random moments, and check that each still ends as an undisturbed run does.

    .venv/bin/python scripts/kill_test.py --kills 100

Each attempt is a fork of this process, so that its time goes to the run and not to imports. Every step is saved, so
that many kills land in saving and pruning. The report is not drawn, since it would take most of the time.
"""

import argparse
import collections
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
sys.path.insert(0, str(Path(__file__).parent.parent))

from minirl.core import console
from minirl.training import launch
from tests import toys

SETTINGS = ["train.steps=5", "checkpoint.every=1", "eval.every=2", "data.eval_fraction=0.2", "eval.samples=1"]


def attempt(world: Path, recipe: str, folder: Path, kill_after: float | None) -> bool:
    """Whether the run finished."""
    if (child := os.fork()) == 0:
        try:
            os.environ["MINIRL_CACHE"] = str(folder.with_suffix(".cache"))
            launch.run(toys.config(world, recipe, folder), SETTINGS)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        sys.exit(f"{recipe} failed after a kill")
    return status == 0


def doing(folder: Path) -> str:
    """What the run was doing, from what it left."""
    for pattern, name in (
        ("checkpoints/.*.partial", "saving a checkpoint"),
        ("checkpoints/.*.removed", "pruning"),
        (".[pv]*.*", "writing the final models"),
        ("run.json", "training or resuming"),
    ):
        if any(folder.glob(pattern)):
            return name
    return "starting"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, landed, runs = random.Random(args.seed), collections.Counter(), 0
    console.out.quiet = console.err.quiet = True
    toys.without_report().start()
    with tempfile.TemporaryDirectory() as scratch:
        world = toys.make_world(Path(scratch))
        os.environ["MINIRL_CACHE"] = str(world / "cache")
        launch.run(toys.config(world, "sft", world / "warm-up"), SETTINGS)  # imports what a run imports
        for recipe, until in ("ppo", args.kills // 2), ("dpo", args.kills):
            start, calm, folder = time.perf_counter(), world / recipe, world / "disturbed"
            attempt(world, recipe, calm, None)
            seconds = time.perf_counter() - start
            while landed.total() < until:
                while not attempt(world, recipe, folder, draw.uniform(0, seconds) if landed.total() < until else None):
                    landed[doing(folder)] += 1
                toys.assert_same_run(folder, calm)
                assert toys.lines(folder, evaluations=True) == toys.lines(calm, evaluations=True)
                for name in ["comparison.json", "samples.jsonl"][: 2 if recipe == "ppo" else 1]:
                    assert (folder / name).read_bytes() == (calm / name).read_bytes()
                assert sorted(p.name for p in folder.rglob("*")) == sorted(p.name for p in calm.rglob("*"))
                runs += 1
                for path in folder, folder.with_suffix(".cache"):
                    shutil.rmtree(path)
    print(f"{landed.total()} kills over {runs} runs, each ending as the undisturbed one: {dict(landed)}")


if __name__ == "__main__":
    main()
