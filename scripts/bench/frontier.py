"""Reward against KL on the task of ppo/sentiment, beside the best that any policy can do at each KL.

The best policy is proportional to reference x exp(reward / beta). Weighting a prompt's samples from the reference by
that factor gives its reward and its KL. With 256 samples a prompt, the estimate holds up to about 3 nats.

Each run is measured by the same sampler, reward and held-out prompts, and its KL is the exact one at each token,
summed over a completion. Measurements are appended to --out, and those in it are not made again.
"""

import argparse
import copy
import gc
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from minirl import config, console
from minirl.api import run as launch
from minirl.data.batch import Batch
from minirl.models import lora
from minirl.runtime import tune_allocators
from minirl.train.trainer import Trainer, runtime_for

TASK, TARGET, TRUSTED_KL = "ppo/sentiment", 6.0, 3.0
RUNS = {
    "PPO": [TASK],
    "PPO, lam 0.95": [TASK, "ppo.lam=0.95"],
    "GRPO": ["grpo/sentiment", "grpo.kl=forward"],
    "DPO": ["dpo/sentiment", "dpo.loss=sigmoid"],
    "PPO, low KL": ["ppo/sentiment-low-kl"],
}


def assemble(name: str, *overrides: str) -> Trainer:
    job = config.load(name, overrides)
    return launch.assemble(job, runtime_for(job.config))


class Judge:
    """The task as it is with seed 0. Its split is written to files, so that every seed holds out the same prompts."""

    def __init__(self, folder: Path, *, dev: bool) -> None:
        trainer = assemble(TASK)
        self.recipe, self.learner = trainer.recipe, trainer.learner
        rows = trainer.data.take(range(len(trainer.data)))
        held_out = trainer.eval_data.take(range(len(trainer.eval_data)))
        if dev:
            held_out, rows = rows[: len(held_out)], rows[len(held_out) :]
        self.prompts = Batch(held_out, trainer.runtime.device)
        self.training_rows = folder / "prompts.jsonl"
        self.training_rows.write_text("".join(json.dumps({"prompt": row.source}) + "\n" for row in rows))

    def reference_rewards(self, samples: int) -> list[list[float]]:
        self.recipe.policy.model.load_state_dict(self.recipe.reference.model.state_dict())
        rollouts = (
            self.recipe.sampler.rollout(self.prompts.rows([row]), group_size=samples)
            for row in range(len(self.prompts))
        )
        return [rollout.rewards.tolist() for rollout in rollouts]

    def measure(self, model: torch.nn.Module, samples: int) -> dict:
        policy, sampler = self.recipe.policy, self.recipe.sampler
        if lora.has_adapters(model):
            lora.merge_in_place(model := copy.deepcopy(model))
        policy.model.load_state_dict(model.state_dict())
        sampler.begin(0)
        rollout = sampler.rollout(self.prompts, group_size=samples)
        kl = self.learner.score(rollout.batch, lambda part: policy.divergence(part, self.recipe.reference))
        return {"reward": rollout.rewards.mean().item(), "kl": kl.sum(1).mean().item()}


def curve(judge: Judge, run: list[str], seed: int, points: int, samples: int) -> Iterator[dict]:
    online = config.load(run[0], run[1:]).online
    data = [f"data.path={judge.training_rows}", "data.eval_fraction=0"] if online else []
    trainer, start, seconds = assemble(*run, *data, f"seed={seed}"), time.perf_counter(), 0.0
    trainer.score_references()
    for step in range(1, (steps := trainer.order.steps) + 1):
        trainer.step()
        if step * points // steps > (step - 1) * points // steps:
            seconds += time.perf_counter() - start
            point = {"step": step, "seconds": seconds} | judge.measure(trainer.models.policy.model, samples)
            console.note(f"{' '.join(run)} seed={seed}: " + "  ".join(f"{k} {v:.3g}" for k, v in point.items()))
            yield point
            start = time.perf_counter()


def frontier(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """KL and reward over a range of beta, from the reference's rewards [prompts, samples]."""
    scaled = torch.tensor(rewards) / torch.logspace(2.5, -2.5, 200)[:, None, None]
    weights = scaled.softmax(-1)
    kl = torch.xlogy(weights, weights * rewards.shape[1]).sum(-1).mean(-1).numpy()
    return kl[kl <= TRUSTED_KL], (weights * torch.tensor(rewards)).sum(-1).mean(-1).numpy()[kl <= TRUSTED_KL]


def report(rewards: np.ndarray, records: list[dict], picture: Path) -> None:
    from matplotlib.figure import Figure

    best_kl, best_reward = frontier(rewards)
    print(f"The best policy reaches a reward of {TARGET} at {np.interp(TARGET, best_reward, best_kl):.2f} nats.\n")
    print("| Run | Seeds | Reward | KL, nats | Reward less KL | Training, s |\n|---|---|---|---|---|---|")
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(best_kl, best_reward, color="black", label="The best possible")
    axes.axhline(TARGET, color="grey", linewidth=0.6, linestyle=":")
    for number, label in enumerate(dict.fromkeys(record["label"] for record in records)):
        seeds = [record["points"] for record in records if record["label"] == label]
        for points in seeds:
            kl, reward = [0, *(p["kl"] for p in points)], [rewards.mean(), *(p["reward"] for p in points)]
            name = label if points is seeds[0] else None
            axes.plot(kl, reward, color=f"C{number}", marker=".", linewidth=1, label=name)
        ends = np.array([[p[-1]["reward"], p[-1]["kl"], p[-1]["reward"] - p[-1]["kl"]] for p in seeds]).T
        cells = [f"{x.mean():.2f} ({x.min():.2f} to {x.max():.2f})" for x in ends]
        print(f"| {label} | {len(seeds)} | {' | '.join(cells)} | {np.mean([p[-1]['seconds'] for p in seeds]):.0f} |")
    axes.set(xlabel="KL to the starting model, in nats per completion", ylabel="Held-out reward", xlim=(0, None))
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--run", nargs="+", action="append", metavar="WORD", help="a label, a config and overrides. May be repeated")
    add("--seeds", type=int, default=3)
    add("--dev", action="store_true", help="measure on other prompts, to choose settings. Give it an --out of its own")
    add("--points", type=int, default=4, help="measurements along each run")
    add("--samples", type=int, default=8, help="completions of each held-out prompt in a measurement")
    add("--reference-samples", type=int, default=256, help="completions of each, for the frontier")
    add(
        "--out", type=Path, default=Path("runs/frontier.jsonl"), help="default: %(default)s. The picture goes beside it"
    )
    args = parser.parse_args()
    runs = {label: run for label, *run in args.run} if args.run else RUNS
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()

    def known() -> list[dict]:
        return [json.loads(line) for line in args.out.read_text("utf-8").splitlines()]

    def keep(record: dict) -> None:
        with args.out.open("a") as file:
            print(json.dumps(record), file=file)

    tune_allocators()
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(Path(folder), dev=args.dev)
        if not any("rewards" in record for record in known()):
            keep({"rewards": judge.reference_rewards(args.reference_samples)})
        for seed in range(args.seeds):
            for label, run in runs.items():
                if not any((record.get("label"), record.get("seed")) == (label, seed) for record in known()):
                    points = list(curve(judge, run, seed, args.points, args.samples))
                    keep({"label": label, "seed": seed, "run": run, "points": points})
                    gc.collect()
    rewards = np.array(next(record["rewards"] for record in known() if "rewards" in record))
    records = [record for label in runs for record in known() if record.get("label") == label]
    report(rewards, records, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
