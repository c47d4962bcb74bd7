"""Time and peak memory of preparing synthetic preference pairs, and of opening them again from the cache.

.venv/bin/python scripts/bench/data_loading.py [--rows 20000 200000] [--tokenizer NAME] [--chat]
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

WORDS = "the a of and to in is that it for with as was on be at by this have from or one had not but what all were when"


def write_pairs(path: Path, rows: int) -> None:
    rng, words = random.Random(0), WORDS.split()

    def text(most: int) -> str:
        return "".join(f" {word}" for word in rng.choices(words, k=rng.randint(10, most)))

    with path.open("w") as file:
        for _ in range(rows):
            print(json.dumps({"prompt": text(110), "chosen": text(70), "rejected": text(70)}), file=file)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, name: str, chat: bool) -> str:
    """One row of the table. Imports and loading the tokenizer are left out of the times."""
    import datasets  # noqa: F401
    from transformers import AutoTokenizer

    from minirl.chat.format import ChatFormat
    from minirl.config.settings import DataSettings
    from minirl.data.splits import load

    tokenizer = AutoTokenizer.from_pretrained(name)
    before, seconds, peaks = peak_megabytes(), [], []
    for _ in ("prepare", "open"):
        start = time.perf_counter()
        rows = load(
            DataSettings(path=str(path), as_chat=chat, overlong="truncate"),
            "pairs",
            ChatFormat(tokenizer),
            max_length=1024,
        ).train
        seconds.append(time.perf_counter() - start)
        peaks.append(peak_megabytes())
    return (
        f"| {len(rows):,} | {rows.lengths.sum():,} | {seconds[0]:.1f} s | {seconds[1]:.1f} s "
        f"| {peaks[0]:.0f} MB | {peaks[0] - before:.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat", action="store_true", help="render the pairs with the chat template")
    args = parser.parse_args()

    print("| Pairs | Tokens | First load | From the cache | Peak memory | Above imports |\n|---|---|---|---|---|---|")
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MINIRL_CACHE"] = folder
            path = Path(folder, "pairs.jsonl")
            write_pairs(path, rows)
            # A process for each size, since a process's peak memory never falls.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measure, path, args.tokenizer, args.chat).result(), flush=True)


if __name__ == "__main__":
    main()
