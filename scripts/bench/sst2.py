"""DPO, KTO, BCO and the reward model on human sentiment labels, as a Markdown table.

    .venv/bin/python scripts/bench/sst2.py --data FOLDER

FOLDER holds sst2_train.txt and sst2_dev.txt, each line `<0 or 1> <sentence>`. A positive sentence is chosen and a
negative one rejected. Every recipe is judged the same way: how often its reward ranks a held-out pair rightly.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path

import minirl
from minirl import allocation, console

# KTO's baseline needs prompts that differ.
PROMPTS = ["Review:", "My review:", "Film review:", "A critic writes:", "The verdict:", "One viewer says:"]


def write_pairs(source: Path, target: Path, limit: int | None) -> int:
    lines = [line.partition(" ") for line in source.read_text("utf-8").splitlines()]
    sides, draw = [[f" {text}" for label, _, text in lines if label == wanted] for wanted in "10"], random.Random(0)
    for side in sides:
        draw.shuffle(side)
    rows = [{"prompt": draw.choice(PROMPTS), "chosen": a, "rejected": b} for a, b in zip(*sides, strict=False)][:limit]
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return len(rows)


def accuracy(trained: Path, start: str, pairs: Path) -> float:
    """With stock transformers: the reward model's score, or a policy's log-ratio to the model it started from."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(trained)
    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    texts = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    ids = [[*tokenizer.encode(prompt + reply), tokenizer.eos_token_id] for prompt, reply in texts]

    @torch.no_grad()
    def scores(name: str | Path, kind: type) -> torch.Tensor:
        model, found = kind.from_pretrained(name, dtype=torch.float32), torch.zeros(len(ids))
        for length in set(map(len, ids)):  # equal lengths need no padding
            members = [n for n in range(len(ids)) if len(ids[n]) == length]
            tokens = torch.tensor([ids[n] for n in members])
            if kind is transformers.AutoModelForSequenceClassification:
                found[members] = torch.cat([model(row[None]).logits[0] for row in tokens])
                continue
            logps = model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
            for n, row in zip(members, logps, strict=True):
                found[n] = row[len(tokenizer.encode(texts[n][0])) - 1 :].sum()
        return found

    if trained.name == "reward":
        rewards = scores(trained, transformers.AutoModelForSequenceClassification)
    else:
        if start not in _start:
            _start[start] = scores(start, transformers.AutoModelForCausalLM)
        rewards = scores(trained, transformers.AutoModelForCausalLM) - _start[start]
    return (rewards[::2] > rewards[1::2]).float().mean().item()


_start: dict = {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--pairs", type=int, default=640, help="how many to train on, for one epoch")
    args = parser.parse_args()
    console.out.quiet = True
    allocation.tune_allocators()
    print("| Recipe | Held-out pairs ranked rightly | 95% interval |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        train, dev = Path(scratch, "train.jsonl"), Path(scratch, "dev.jsonl")
        write_pairs(args.data / "sst2_train.txt", train, args.pairs)
        count = write_pairs(args.data / "sst2_dev.txt", dev, None)
        for recipe in "dpo", "kto", "bco", "reward":
            config = {"recipe": recipe, "model.name": args.model, "data.path": train, "optimizer.lr": 5e-5}
            config |= {"train.batch_size": 32 if recipe in ("kto", "bco") else 16, "eval.samples": 0}
            folder = minirl.run(config | {"output_dir": Path(scratch, recipe)}).output_dir
            share = accuracy(folder / ("reward" if recipe == "reward" else "policy"), args.model, dev)
            spread = 1.96 * math.sqrt(share * (1 - share) / count)
            print(f"| `{recipe}` | {share:.1%} of {count} | ± {spread:.1%} |", flush=True)


if __name__ == "__main__":
    main()
