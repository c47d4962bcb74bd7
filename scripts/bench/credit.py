"""Whether a reward that comes at the end reaches the early token that earned it.

    .venv/bin/python scripts/bench/credit.py [--tasks 8 128 turns] [--run LABEL RECIPE key=value ...]

A tiny random model is rewarded if its first token is in the lowest quarter of the vocabulary. A task is the number of
tokens in a completion, or `turns`, which is an episode of four turns. Every method gets the same number of samples, and
is measured on prompts that it was not trained on. Measurements are appended to --out, and are not made again.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from minirl import config
from minirl.core.batch import Batch
from minirl.training import launch
from minirl.training.trainer import runtime_for

STEPS = 40
HELD_OUT = 256
TURNS = 4
ALPHABET = "abcdefghijklmnopqrst0123456789:"  # and the end token, which makes 32
TEMPLATE = (
    "{% for turn in messages %}{{ 'a' if turn.role == 'assistant' else 'q' }}:{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TASKS = ["8", "128", "turns", "512"]
RUNS = {
    "PPO": ["ppo"],
    "PPO, lam 0.95": ["ppo", "ppo.lam=0.95"],
    "PPO, lam 1": ["ppo", "ppo.lam=1"],
    "PPO, 5 steps of warm-up": ["ppo", "ppo.critic.warmup_steps=5"],
    "GRPO": ["grpo", "grpo.kl_coef=0.05"],
}


def first_token(completion_ids: list[list[int]]) -> list[float]:
    return [float(ids[0] < 8) for ids in completion_ids]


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


def save_prompts(path: Path, numbers: np.ndarray) -> Path:
    path.write_text("".join(json.dumps({"prompt": f"{number}:"}) + "\n" for number in numbers))
    return path


def task_config(task: str, recipe: str, seed: int, folder: Path) -> dict:
    """Return the config of one run. Each seed has a model and prompts of its own."""
    numbers = np.random.default_rng(seed).choice(100_000, 256 + HELD_OUT, replace=False)
    episodes = {"environment": f"{__file__}:Listener", "max_new_tokens": 256, "parallel_calls": False}
    return {
        "recipe": recipe,
        "seed": seed,
        "device": "cpu",
        "model": {"name": str(save_model(folder / "model", seed))},
        "data": {
            "path": str(save_prompts(folder / "train.jsonl", numbers[HELD_OUT:])),
            "eval_path": str(save_prompts(folder / "held_out.jsonl", numbers[:HELD_OUT])),
            "as_chat": task == "turns",
        },
        "train": {"steps": STEPS, "micro_batch_tokens": 4096},
        "optimizer": {"lr": 1e-2},
        "rollout": episodes if task == "turns" else {"max_new_tokens": int(task)},
        "rewards": {"first": {"function": f"{__file__}:first_token"}},
    }


def measure(task: str, run: list[str], seed: int) -> dict[str, float]:
    """Return the held-out reward and KL at the end of a run."""
    recipe, *overrides = run
    with tempfile.TemporaryDirectory() as folder:
        job = config.load(task_config(task, recipe, seed, Path(folder)), overrides)
        samples = 128 if task == "512" else 32  # a step's noise grows with the tokens that decide nothing
        job = job.changed({"train.batch_size": samples // job.settings.group_size})
        trainer = launch.assemble(job, runtime_for(job.config))
        if task != "turns":  # every completion has the task's length
            completer = trainer.recipe.sampler.maker.completer
            completer.params = replace(completer.params, stop_token_ids=())
        for _ in range(trainer.order.steps):
            trainer.step()
        metrics = trainer.recipe.evaluate(Batch(trainer.eval_data.take(range(HELD_OUT)), torch.device("cpu")))
    return {name: float(metrics.get(name, 0)) for name in ("reward", "kl", "completion_length")}


def spread(values: list[float]) -> str:
    return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--tasks", nargs="+", default=TASKS)
    add("--run", nargs="+", action="append", metavar="WORD", help="a label, a recipe and overrides. May be repeated")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="choose settings on others than these")
    add("--out", type=Path, default=Path("runs/credit.jsonl"), help="default: %(default)s")
    args = parser.parse_args()
    runs = {label: run for label, *run in args.run} if args.run else RUNS
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    torch.set_num_threads(1)  # which is fastest for a tiny model

    def result(task: str, run: list[str], seed: int) -> dict[str, float]:
        case = [task, run, seed]
        for record in map(json.loads, args.out.read_text("utf-8").splitlines()):
            if record["case"] == case:
                return record
        record = {"case": case} | measure(task, run, seed)
        with args.out.open("a") as file:
            print(json.dumps(record), file=file)
        return record

    print("| Task | Run | Reward | KL, nats |\n|---|---|---|---|")
    for task in args.tasks:
        for label, run in runs.items():
            results = [result(task, run, seed) for seed in args.seeds]
            rewards = spread([each["reward"] for each in results])
            print(f"| {task} | {label} | {rewards} | {spread([each['kl'] for each in results])} |", flush=True)


if __name__ == "__main__":
    main()
