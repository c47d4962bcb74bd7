"""Reward against KL on the task of ppo/sentiment, beside the best that any policy can do at each KL.

The best policy is proportional to reference x exp(reward / beta). Weighting a prompt's samples from
the reference by that factor gives its reward and its KL. With 256 samples a prompt, the estimate
holds up to about 3 nats.

Each run is measured by the same sampler, reward and held-out prompts, and its KL is the exact one at
each token, summed over a completion. Measurements are appended to --out, and are not made again.

A run is measured on 8 samples of each of 72 prompts, so its reward is uncertain by about 0.25. --dev measures on other
prompts, on which to choose settings.
"""

import argparse
import copy
import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from results import measured_once, spread, write_rows

from minirl import config, console
from minirl.allocation import tune_allocators
from minirl.data.batch import Batch
from minirl.models import lora
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer

TASK = "ppo/sentiment"
TARGET = 6.0
TRUSTED_KL = 3.0
RUNS = {
    "PPO": [TASK],
    "PPO, lam 0.95": [TASK, "ppo.lam=0.95"],
    "GRPO": ["grpo/sentiment", "grpo.kl=forward"],
    "DPO": ["dpo/sentiment", "dpo.loss=sigmoid"],
    "PPO, low KL": ["ppo/sentiment-low-kl"],
}

Curve = list[dict[str, float]]  # a run's measurements, from the first to the last


class Judge:
    """The task as it is with seed 0, which measures every run.

    Its training prompts are written to a file, so that every seed holds out the same ones.
    """

    def __init__(self, folder: Path) -> None:
        trainer = Trainer(Setup(config.load(TASK)))
        self.recipe = trainer.recipe
        self.learner = trainer.learner
        rows = list(trainer.run.data)
        held_out = list(trainer.run.eval_data or ())
        dev_size = len(held_out)
        parts = {"test": (held_out, rows), "dev": (rows[:dev_size], rows[dev_size:])}

        self.prompts = {}
        self.training_files = {}
        for part, (measured, trained) in parts.items():
            self.prompts[part] = Batch(measured, trainer.runtime.device)
            prompts = [{"prompt": row.source} for row in trained]
            self.training_files[part] = write_rows(folder / f"{part}.jsonl", prompts)

    def reference_rewards(self, part: str, samples: int) -> dict[str, list[list[float]]]:
        """Return the rewards [prompts, samples] of the starting model's completions."""
        self._take_weights(self.recipe.reference.model)
        prompts = self.prompts[part]
        rewards = []
        for row in range(len(prompts)):
            rollout = self.recipe.sampler.rollout(prompts.rows([row]), group_size=samples)
            rewards.append(rollout.rewards.tolist())
        return {"rewards": rewards}

    def measure(self, model: torch.nn.Module, part: str, samples: int) -> dict[str, float]:
        """Return the mean reward and KL of the model's completions."""
        self._take_weights(model)
        rollout = self.recipe.sampler.rollout(self.prompts[part], group_size=samples)
        divergence = partial(self.recipe.policy.divergence, teacher=self.recipe.reference)
        kl = self.learner.score(rollout.batch, divergence)
        return {"reward": rollout.rewards.mean().item(), "kl": kl.sum(1).mean().item()}

    def _take_weights(self, model: torch.nn.Module) -> None:
        """Sample from this model from now on, with the same random numbers as from every other."""
        if lora.has_adapters(model):
            model = copy.deepcopy(model)
            lora.merge_in_place(model)
        self.recipe.policy.model.load_state_dict(model.state_dict())
        self.recipe.sampler.begin(0)


def train(judge: Judge, part: str, run: list[str], seed: int, points: int, samples: int) -> dict:
    """Return a run's curve, whose `points` are evenly spaced. Its times leave the measuring out."""
    gc.collect()  # the weights of the run before
    name, *overrides = run
    if config.load(name, overrides).online:
        overrides += [f"data.path={judge.training_files[part]}", "data.eval_fraction=0"]
    trainer = Trainer(Setup(config.load(name, [*overrides, f"seed={seed}"])))
    steps = trainer.order.steps

    curve: Curve = []
    seconds = 0.0
    start = time.perf_counter()
    trainer.score_references()
    for step in range(1, steps + 1):
        trainer.step()
        if step * points // steps == (step - 1) * points // steps:
            continue
        seconds += time.perf_counter() - start
        figures = judge.measure(trainer.recipe.policy.model, part, samples)
        point = {"step": step, "seconds": seconds, **figures}
        curve.append(point)
        shown = "  ".join(f"{key} {value:.3g}" for key, value in point.items())
        console.note(f"{' '.join(run)} seed={seed}: {shown}")
        start = time.perf_counter()
    return {"points": curve}


def frontier(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the best policy's KL and reward over a range of beta, from the reference's rewards."""
    given = torch.tensor(rewards)  # [prompts, samples]
    betas = torch.logspace(2.5, -2.5, 200)
    weights = (given / betas[:, None, None]).softmax(-1)
    kl = torch.xlogy(weights, weights * given.shape[1]).sum(-1).mean(-1).numpy()
    reward = (weights * given).sum(-1).mean(-1).numpy()
    trusted = kl <= TRUSTED_KL
    return kl[trusted], reward[trusted]


def print_table(rewards: np.ndarray, curves: dict[str, list[Curve]]) -> None:
    best_kl, best_reward = frontier(rewards)
    target_kl = np.interp(TARGET, best_reward, best_kl)
    print(f"The best policy reaches a reward of {TARGET} at {target_kl:.2f} nats.\n")
    print("| Run | Seeds | Reward | KL, nats | Reward less KL | Training, s |")
    print("|---|---|---|---|---|---|")
    for label, seeds in curves.items():
        ends = [curve[-1] for curve in seeds]
        reward = spread([end["reward"] for end in ends])
        kl = spread([end["kl"] for end in ends])
        net = spread([end["reward"] - end["kl"] for end in ends])
        seconds = np.mean([end["seconds"] for end in ends])
        print(f"| {label} | {len(seeds)} | {reward} | {kl} | {net} | {seconds:.0f} |")


def draw(rewards: np.ndarray, curves: dict[str, list[Curve]], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*frontier(rewards), color="black", label="The best possible")
    axes.axhline(TARGET, color="grey", linewidth=0.6, linestyle=":")
    for number, (label, seeds) in enumerate(curves.items()):
        for curve in seeds:
            kl = [0, *(point["kl"] for point in curve)]
            reward = [rewards.mean(), *(point["reward"] for point in curve)]
            name = label if curve is seeds[0] else None
            axes.plot(kl, reward, color=f"C{number}", marker=".", linewidth=1, label=name)
    axes.set_xlabel("KL to the starting model, in nats per completion")
    axes.set_ylabel("Held-out reward")
    axes.set_xlim(left=0)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--run", nargs="+", action="append", metavar="WORD", help="a label, a config and overrides. May be repeated")
    add("--seeds", type=int, default=3)
    add("--dev", action="store_true", help="measure on other prompts than the table's, to choose settings")
    add("--points", type=int, default=4, help="measurements along each run")
    add("--samples", type=int, default=8, help="completions of each held-out prompt in a measurement")
    add("--reference-samples", type=int, default=256, help="completions of each, for the frontier")
    add("--out", type=Path, default=Path("runs/frontier.jsonl"), help="default: %(default)s, with a .png beside it")
    args = parser.parse_args()
    runs = {label: run for label, *run in args.run} if args.run else RUNS
    part = "dev" if args.dev else "test"
    tune_allocators()

    curves: dict[str, list[Curve]] = {label: [] for label in runs}
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(Path(folder))
        reference = measured_once(args.out, judge.reference_rewards, part, args.reference_samples)
        for seed in range(args.seeds):
            for label, run in runs.items():
                case = part, run, seed, args.points, args.samples
                result = measured_once(args.out, partial(train, judge), *case)
                curves[label].append(result["points"])
    rewards = np.array(reference["rewards"])
    print_table(rewards, curves)
    draw(rewards, curves, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
