"""Whether a reward that comes at the end reaches the early token that earned it.

    .venv/bin/python scripts/bench/credit.py [--tasks 8 128 turns] [--run LABEL RECIPE key=value ...]

A tiny random model is rewarded if its first token is in the lowest quarter of the vocabulary. A task is the number of
tokens in a completion, or `turns`, which is an episode of four turns. In the task `story`, a real chat model tells a
story of 128 tokens, and is rewarded if it opens with "Once". Every method gets the same number of samples, and is
measured on prompts that it was not trained on. Measurements are appended to --out, and are not made again.

The tiny model takes 40 steps at a learning rate of 0.01 and a `kl_coef` of 0.05. A step has 32 samples, or 128 at 512
tokens, since each token that decides nothing adds noise. The defaults were chosen with other models and prompts. The
story takes 4 steps of 16 samples under LoRA, a number chosen with another seed. It is too easy to rank the methods.
"""

import argparse
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from results import measured_once, spread, write_rows
from tokenizers import Tokenizer, decoders, models

from minirl import config
from minirl.allocation import tune_allocators
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer

SAMPLES = {"512": 128, "story": 16}  # in a step, where that is not 32. Each token that decides nothing adds noise
TURNS = 4
ALPHABET = "abcdefghijklmnopqrst0123456789:"  # and the end token, which makes 32
TEMPLATE = (
    "{% for turn in messages %}{{ 'a' if turn.role == 'assistant' else 'q' }}:{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
HEROES = "fox sailor queen robot baker dragon spy giant mouse doctor pirate witch farmer whale knight crow"
THINGS = "clock map mirror storm ladder secret garden lantern bridge song key letter"
TASKS = ["8", "128", "turns", "512", "story"]
RUNS = {
    "PPO": ["ppo"],
    "PPO, lam 0.95": ["ppo", "ppo.lam=0.95"],
    "PPO, lam 1": ["ppo", "ppo.lam=1"],
    "PPO, 5 steps of warm-up": ["ppo", "ppo.critic.warmup_steps=5"],
    "GRPO": ["grpo", "grpo.kl_coef=0.05"],
}


def first_token(completion_ids: list[list[int]]) -> list[float]:
    return [float(ids[0] < 8) for ids in completion_ids]


def opens_like_a_tale(completions: list[list[dict]]) -> list[float]:
    return [float(turns[0]["content"].startswith("Once")) for turns in completions]


class Listener:
    """An environment that only asks for more."""

    def reset(self) -> None:
        self.turns = 0

    def step(self, text: str) -> tuple[str, float, bool]:
        self.turns += 1
        return "goon", 0.0, self.turns == TURNS


def save_model(folder: Path, seed: int) -> Path:
    vocabulary = {token: id for id, token in enumerate([*ALPHABET, "<end>"])}
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(vocabulary), **shape, **ends))
    model.save_pretrained(folder)
    return folder


def save_prompts(folder: Path, prompts: list[str], held_out: int) -> dict[str, str]:
    """Return the keys of `data` that name the training prompts and the first `held_out`."""
    rows = [{"prompt": prompt} for prompt in prompts]
    return {
        "path": write_rows(folder / "train.jsonl", rows[held_out:]),
        "eval_path": write_rows(folder / "held_out.jsonl", rows[:held_out]),
    }


def toy_config(task: str, seed: int, folder: Path) -> dict:
    """Return the config of a toy task. Each seed has a model and prompts of its own."""
    numbers = np.random.default_rng(seed).choice(100_000, 512, replace=False)
    prompts = [f"{number}:" for number in numbers]
    episodes = {"environment": f"{__file__}:Listener", "max_new_tokens": 256, "parallel_calls": False}
    return {
        "model": {"name": str(save_model(folder / "model", seed))},
        "data": save_prompts(folder, prompts, held_out=256) | {"as_chat": task == "turns"},
        "train": {"steps": 40, "micro_batch_tokens": 4096},
        "optimizer": {"lr": 1e-2},
        "rollout": episodes if task == "turns" else {"max_new_tokens": int(task)},
        "rewards": {"first": {"function": f"{__file__}:first_token"}},
    }


def story_config(seed: int, folder: Path) -> dict:
    """Return the config of the task on a real model. Each seed holds out other prompts."""
    subjects = itertools.product(HEROES.split(), THINGS.split())
    prompts = [f"Tell me a long story about a {hero} and a {thing}." for hero, thing in subjects]
    np.random.default_rng(seed).shuffle(prompts)
    return {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 16}},
        "data": save_prompts(folder, prompts, held_out=32) | {"as_chat": True},
        "train": {"steps": 4},
        "optimizer": {"lr": 5e-4},
        "rollout": {"max_new_tokens": 128},
        "rewards": {"tale": {"function": f"{__file__}:opens_like_a_tale"}},
    }


def measure(task: str, run: list[str], seed: int) -> dict:
    """Return the held-out reward and KL at the end of a run."""
    recipe, *overrides = run
    with tempfile.TemporaryDirectory() as folder:
        settings = story_config(seed, Path(folder)) if task == "story" else toy_config(task, seed, Path(folder))
        job = config.load(settings | {"recipe": recipe, "seed": seed, "device": "cpu"}, overrides)
        job = job.changed({"train.batch_size": SAMPLES.get(task, 32) // job.settings.group_size})
        trainer = Trainer(Setup(job))
        if task.isdigit():  # every completion has the task's length
            sampler = trainer.recipe.sampler
            sampler.collector = replace(sampler.collector, end_ids=[])
        rewards = [trainer.step()["reward"] for _ in range(trainer.order.steps)]
        (held_out,) = trainer.eval_batches()
        metrics = trainer.recipe.evaluate(held_out)
    figures = {name: float(metrics.get(name, 0)) for name in ("reward", "kl", "completion_length")}
    return {**figures, "curve": rewards}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--tasks", nargs="+", default=TASKS)
    add("--run", nargs="+", action="append", metavar="WORD", help="a label, a recipe and overrides. May be repeated")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="choose settings on others than these")
    add("--out", type=Path, default=Path("runs/credit.jsonl"), help="default: %(default)s")
    args = parser.parse_args()
    runs = {label: run for label, *run in args.run} if args.run else RUNS
    torch.set_num_threads(1)  # which is fastest for a tiny model
    tune_allocators()

    print("| Task | Run | Reward | KL, nats |\n|---|---|---|---|")
    for task in args.tasks:
        for label, run in runs.items():
            results = [measured_once(args.out, measure, task, run, seed) for seed in args.seeds]
            rewards = spread([each["reward"] for each in results])
            print(f"| {task} | {label} | {rewards} | {spread([each['kl'] for each in results])} |", flush=True)


if __name__ == "__main__":
    main()
