"""Peak memory over 1,000 steps of tiny PPO and DPO runs, with evaluation and checkpoints. It should stay flat."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[2]))

import minirl
from minirl import console, runtime
from minirl.runs import run_folder
from tests import toys

if __name__ == "__main__":
    console.out.quiet = console.err.quiet = True
    toys.without_report().start()  # its peak would hide the next run's
    runtime.tune_allocators()
    with tempfile.TemporaryDirectory() as scratch:
        world = toys.make_world(Path(scratch))
        os.environ["MINIRL_CACHE"] = str(world / "cache")
        for recipe in "dpo", "ppo":
            minirl.run(toys.config(world, recipe, world / recipe), ["train.steps=1000", "data.eval_fraction=0.2"])
            peaks = {
                line["step"]: line
                for line in run_folder.read_lines(world / recipe / run_folder.METRICS)
                if "lr" in line
            }
            print(
                recipe, *(f"step {n}: {peaks[n]['peak_memory_gb'] * 1000:.0f} MB" for n in (100, 500, 1000)), sep="  "
            )
