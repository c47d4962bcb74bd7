"""`minirl check --sample`: the rewards, tried on the starting model's samples."""

from statistics import fmean

import numpy as np
import torch

from minirl import console, seeds
from minirl.api.run import assemble, explaining_memory
from minirl.chat.messages import transcript
from minirl.config import Job
from minirl.eval import tables
from minirl.rollout.groups import Group, sample_groups, samples, varying_share
from minirl.train.trainer import runtime_for

GROUPS = 8
GROUP_SIZE = 4  # for a recipe that has no groups of its own
SHOWN_CHARACTERS = 400


def try_rewards(job: Job) -> None:
    with explaining_memory(), torch.no_grad():
        trainer = assemble(job, runtime_for(job.config))
        if not trainer.samplers:
            console.show(f"\n{job.name} samples nothing")
            return
        size = size if (size := getattr(job.settings, "group_size", 1)) > 1 else GROUP_SIZE
        maker, generator = trainer.samplers[0].maker, seeds.generator(job.config.seed)
        rows = np.sort(generator.permutation(len(trainer.data))[:GROUPS]).tolist()
        groups = sample_groups(maker, trainer.data.take(rows), size, generator)
    for group in groups:
        _show(group, list(maker.rewards))
    _summarise(groups, list(maker.rewards))


def _clipped(text: str) -> str:
    """Both ends, since a reward most often looks at the last words."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _show(group: Group, names: list[str]) -> None:
    prompt = None
    for sample in samples([group], names):
        if prompt != (prompt := sample["prompt"]):
            console.show(f"\n{_clipped(transcript(sample['prompt']).strip())}", "bold")
        rewards = [f"{name} {'none' if x is None else f'{x:.4g}'}" for name, x in sample.get("rewards", {}).items()]
        if names and sample["reward"] is not None and [sample["reward"]] != list(sample["rewards"].values()):
            rewards.append(f"total {sample['reward']:.4g}")
        rated = f"reward: {', '.join(rewards)}; " * bool(rewards)
        console.show(f"  {rated}{sample['tokens']} tokens, ended: {sample['ended']}", "cyan")
        console.show("    " + _clipped(transcript(sample["completion"]).strip()).replace("\n", "\n    "))


def _summarise(groups: list[Group], names: list[str]) -> None:
    outcomes = [outcome for group in groups for outcome in group.outcomes]
    console.show(f"\n{sum(outcome.cut for outcome in outcomes)} of {len(outcomes)} completions were cut off.")
    if not names:
        return
    rows, shares = [], {name: varying_share(groups, column) for column, name in enumerate(names)}
    for column, (name, share) in enumerate(shares.items()):
        given = [outcome.rewards[column] for outcome in outcomes if not np.isnan(outcome.rewards[column])]
        figures = [tables.number(float(of(given)) if given else None) for of in (fmean, min, max)]
        rows.append([name, str(len(given)), *figures, "n/a" if share is None else f"{share:.0%}"])
    tables.print_table(["reward", "n", "mean", "least", "most", "groups in which it varies"], rows)
    teaching = sum(group.teaches for group in groups)
    console.show(f"{teaching} of {len(groups)} groups ({teaching / len(groups):.0%}) would give a signal.", "bold")
    for name in (name for name, share in shares.items() if not share):
        console.warn(f"the reward {name} did not vary within any group, so at first it would teach nothing")
