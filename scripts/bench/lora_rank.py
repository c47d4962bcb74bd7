"""Whether LoRA's best learning rate moves with the rank, under a fixed alpha and under twice the rank.

    .venv/bin/python scripts/bench/lora_rank.py --data FILE

FILE is sst2_train.txt, each line `<0 or 1> <sentence>`. A model is fine-tuned on its sentences at each rank and rate,
and the table gives the loss on other sentences. Measurements are appended to --out, and are not made again.
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from results import measured_once, write_rows

from minirl import config
from minirl.allocation import tune_allocators
from minirl.eval.evaluator import Evaluator
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer

MODEL = "distilbert/distilgpt2"
FIXED_ALPHA = 32
RANKS = [2, 128]
RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
STEPS = 16
BATCH_SIZE = 4
HELD_OUT = 48


def measure(sentences: list[dict], rank: int, alpha: int, rate: float, seed: int) -> dict[str, float]:
    """Return the held-out loss at the end of one run. Each seed has training sentences and adapters of its own."""
    training = random.Random(seed).sample(sentences[HELD_OUT:], STEPS * BATCH_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "recipe": "sft",
            "seed": seed,
            "model": {"name": MODEL, "lora": {"rank": rank, "alpha": alpha}},
            "data.path": write_rows(Path(folder, "train.jsonl"), training),
            "data.eval_path": write_rows(Path(folder, "held_out.jsonl"), sentences[:HELD_OUT]),
            "train.batch_size": BATCH_SIZE,
            "optimizer.lr": rate,
        }
        trainer = Trainer(Setup(config.load(settings)))
        for _ in range(trainer.order.steps):
            trainer.step()
        return {"loss": Evaluator(trainer).evaluate().metrics["eval/loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True)
    add("--seeds", nargs="+", type=int, default=[0])
    add("--out", type=Path, default=Path("runs/lora_rank.jsonl"), help="default: %(default)s")
    args = parser.parse_args()
    sentences = [{"text": line.partition(" ")[2]} for line in args.data.read_text("utf-8").splitlines()]
    random.Random(0).shuffle(sentences)
    on_sentences = partial(measure, sentences)
    tune_allocators()

    adapters = [(rank, FIXED_ALPHA) for rank in RANKS] + [(rank, 2 * rank) for rank in RANKS]
    print(f"| Rank | Alpha | {' | '.join(f'{rate:g}' for rate in RATES)} |\n|---|---|{'---|' * len(RATES)}")
    for rank, alpha in adapters:
        cells = []
        for rate in RATES:
            results = [measured_once(args.out, on_sentences, rank, alpha, rate, seed) for seed in args.seeds]
            cells.append(f"{np.mean([result['loss'] for result in results]):.2f}")
        print(f"| {rank} | {alpha} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
