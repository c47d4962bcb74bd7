"""DPO's losses and schedules, on the human preferences of HH-RLHF's helpful-base test set.

    .venv/bin/python scripts/bench/dpo_losses.py --data FILE [--run LABEL key=value ...] [--dev]

FILE has the original `chosen` and `rejected` transcripts, one pair a line. A base model trains for one epoch on short
pairs, and is measured on others. Measurements are appended to --out, and are not made again.

The SFT term's weight was chosen on the pairs of --dev. A pair is ranked correctly if training raised the chosen reply's
log-prob more than the rejected one's. A warm-up and a decay do not help in a run as short as this.
"""

import argparse
import json
import random
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from results import measured_once, spread, write_rows

from minirl import config
from minirl.allocation import tune_allocators
from minirl.config.settings import OWN_SET
from minirl.data.batch import Batch
from minirl.eval.evaluator import Evaluator
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer

MODEL = "EleutherAI/pythia-70m"
MAX_LENGTH = 128
PARTS = {"train": slice(0, 384), "dev": slice(384, 512), "test": slice(512, None)}
SAMPLED_PROMPTS = 32
WITH_SFT = "dpo.loss={sigmoid: 1, sft: 1}"
RUNS = {
    "Untrained": ["optimizer.lr=0", "train.steps=1"],
    "sigmoid": ["dpo.loss=sigmoid"],
    "sigmoid_norm": ["dpo.loss=sigmoid_norm"],
    "sigmoid_norm and sft": ["dpo.loss={sigmoid_norm: 1, sft: 1}"],
    "sigmoid and sft": [WITH_SFT],
    "with warm-up and decay": [WITH_SFT, "optimizer.warmup_ratio=0.1", "optimizer.schedule=linear"],
}


def short_pairs(data: Path) -> list[dict[str, str]]:
    """Return the pairs that fit in `MAX_LENGTH` tokens, in a fixed random order."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    pairs = [json.loads(line) for line in data.read_text("utf-8").splitlines()]
    pairs = [pair for pair in pairs if all(len(tokenizer.encode(text)) < MAX_LENGTH for text in pair.values())]
    random.Random(0).shuffle(pairs)
    return pairs


def share_ranked_rightly(scores: torch.Tensor) -> float:
    return (scores[::2] > scores[1::2]).float().mean().item()


def share_that_stop(model: transformers.PreTrainedModel, prompts: list[list[int]], end_token: int) -> float:
    """Return the share of sampled replies that end by themselves, within `MAX_LENGTH` tokens."""
    width = max(map(len, prompts))
    ids = torch.tensor([[end_token] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_LENGTH, "pad_token_id": end_token}
    replies = model.generate(input_ids=ids, attention_mask=mask, **sampling)[:, width:]
    return (replies == end_token).any(1).float().mean().item()


def measure(pairs: list[dict[str, str]], part: str, overrides: list[str], seed: int) -> dict[str, float]:
    """Return the figures of one run on the pairs of `part`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "recipe": "dpo",
            "seed": seed,
            "model.name": MODEL,
            "data.path": write_rows(Path(folder, "train.jsonl"), pairs[PARTS["train"]]),
            "data.eval_path": write_rows(Path(folder, "held_out.jsonl"), pairs[PARTS[part]]),
            "train.batch_size": 16,
            "optimizer.lr": 1e-5,
        }
        trainer = Trainer(Setup(config.load(settings, overrides)))
        trainer.score_references()
        for _ in range(trainer.order.steps):
            trainer.step()

        evaluator = Evaluator(trainer)
        scores = evaluator.measure()[OWN_SET].metrics
        # The evaluator ranks a pair by its log-probs, and this table by their ratios to the reference.
        rows = list(evaluator.sets[OWN_SET].rows)
        held_out = Batch(rows, trainer.runtime.device)
        logps = trainer.learner.score(held_out, trainer.recipe.policy.logprobs).sum(1)
        log_ratios = logps - trainer.recipe.reference.logprobs(held_out).sum(1)
        stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        stock.load_state_dict(trainer.recipe.policy.model.state_dict())
        prompts = [list(map(int, row.prompt)) for row in rows[:SAMPLED_PROMPTS]]
    return {
        "pairs": len(rows),
        "summed": share_ranked_rightly(log_ratios),
        "per_token": share_ranked_rightly(log_ratios / held_out.lengths),
        "margin": scores["margin"].figure,
        "perplexity": scores["perplexity"].figure,
        "stops": share_that_stop(stock, prompts, trainer.run.tokenizer.eos_token_id),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True)
    add("--run", nargs="+", action="append", metavar="WORD", help="a label and overrides. May be repeated")
    add("--dev", action="store_true", help="measure on other pairs than the table's, to choose settings")
    add("--seeds", nargs="+", type=int, default=[0], help="each gives the pairs another order")
    add("--out", type=Path, default=Path("runs/dpo_losses.jsonl"), help="default: %(default)s")
    args = parser.parse_args()
    runs = {label: overrides for label, *overrides in args.run} if args.run else RUNS
    part = "dev" if args.dev else "test"
    on_pairs = partial(measure, short_pairs(args.data))
    tune_allocators()

    print("| Loss | Ranked correctly, in sum | Per token | Margin | Perplexity | Stops |")
    print("|---|---|---|---|---|---|")
    for label, overrides in runs.items():
        results = [measured_once(args.out, on_pairs, part, overrides, seed) for seed in args.seeds]
        forms = {"summed": ".1%", "per_token": ".1%", "margin": ".1f", "perplexity": ".1f", "stops": ".0%"}
        cells = [spread([result[name] for result in results], form) for name, form in forms.items()]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
