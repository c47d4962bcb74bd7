"""Peak memory over 1,000 steps of tiny PPO and DPO runs, with evaluation and checkpoints. It should stay flat."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[2]))

import minirl
from minirl import allocation, console
from minirl.runs.store import METRICS, RunStore, is_evaluation
from tests import toys

SHOWN_STEPS = 100, 500, 1000


def peak_megabytes(world: Path, recipe: str, steps: int) -> dict[int, float]:
    """Return the process's peak memory after each step of a run."""
    config = toys.config(world, recipe, world / recipe)
    result = minirl.run(config, [f"train.steps={steps}", "data.eval_fraction=0.2"])
    lines = RunStore.open(result.output_dir).lines(METRICS)
    return {line["step"]: line["peak_memory_gb"] * 1000 for line in lines if not is_evaluation(line)}


def main() -> None:
    console.out.quiet = True
    console.err.quiet = True
    allocation.tune_allocators()
    # A report's peak would hide the next run's.
    with tempfile.TemporaryDirectory() as scratch, toys.without_report():
        world = toys.make_world(Path(scratch))
        os.environ["MINIRL_CACHE"] = str(world / "cache")
        for recipe in "dpo", "ppo":
            peaks = peak_megabytes(world, recipe, max(SHOWN_STEPS))
            print(recipe, *(f"step {step}: {peaks[step]:.0f} MB" for step in SHOWN_STEPS), sep="  ")


if __name__ == "__main__":
    main()
