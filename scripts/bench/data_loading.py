"""Time and peak memory of preparing synthetic preference pairs, and of reopening them from the cache.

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
    rng = random.Random(0)
    words = WORDS.split()

    def text(most_words: int) -> str:
        chosen = rng.choices(words, k=rng.randint(10, most_words))
        return "".join(f" {word}" for word in chosen)

    with path.open("w") as file:
        for _ in range(rows):
            pair = {"prompt": text(110), "chosen": text(70), "rejected": text(70)}
            print(json.dumps(pair), file=file)


def peak_megabytes() -> float:
    per_megabyte = 2**20 if sys.platform == "darwin" else 2**10  # macOS counts bytes, Linux kB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_megabyte


def measure(path: Path, tokenizer_name: str, as_chat: bool) -> str:
    """Return one row of the table. Imports and loading the tokenizer are left out of the times."""
    import datasets  # noqa: F401
    from transformers import AutoTokenizer

    from minirl.chat.format import ChatFormat
    from minirl.config.settings import DataSettings
    from minirl.data.cache import Rows
    from minirl.data.splits import load_splits

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    settings = DataSettings(path=str(path), as_chat=as_chat, overlong="truncate")

    def timed_load() -> tuple[Rows, float]:
        start = time.perf_counter()
        splits = load_splits(settings, "pairs", ChatFormat(tokenizer), max_length=1024)
        return splits.train, time.perf_counter() - start

    after_imports = peak_megabytes()
    _, first_seconds = timed_load()
    peak = peak_megabytes()
    rows, cached_seconds = timed_load()
    return (
        f"| {len(rows):,} | {rows.lengths.sum():,} "
        f"| {first_seconds:.1f} s | {cached_seconds:.1f} s "
        f"| {peak:.0f} MB | {peak - after_imports:.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat", action="store_true", help="render the pairs with the chat template")
    args = parser.parse_args()

    print("| Pairs | Tokens | First load | From the cache | Peak memory | Above imports |")
    print("|---|---|---|---|---|---|")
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
