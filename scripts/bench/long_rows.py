"""Long prompts, long rows and many rows: work, time and peak memory, as Markdown tables. Needs Linux.

    .venv/bin/python -m scripts.bench.long_rows [slots] [prompt] [length] [evaluation]

Each figure comes from a process of its own. `prompt` uses SmolLM2-135M in fp32, and the others a tiny random model.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from minirl import generate
from minirl.allocation import tune_allocators
from minirl.data.batch import Batch, Example
from minirl.engine.sampling import SamplingParams
from minirl.engine.scheduler import Sequence
from minirl.eval.evaluator import Evaluator
from minirl.models.policy import Policy
from minirl.runtime import Runtime
from tests import toys

LENGTHS = 4096, 8192, 16384, 32768
LONG_ROWS = {
    "Full attention": ("llama", {}),
    "A sliding window of 1,024": ("mistral", {"sliding_window": 1024}),
    "Gemma 2's soft cap": ("gemma2", {"sliding_window": 1024}),
}


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=tune_allocators) as process:
        return process.submit(function, *args).result()


def start_peak() -> float:
    """Start the peak again, and return what is held now, in GB."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> float:
    return Runtime("cpu").peak_memory() / 1e9


def slots() -> Iterator[str]:
    lengths = np.random.RandomState(0).lognormal(np.log(157), 0.8, 256).round().clip(1, 1144).astype(int)
    model = toys.make_model(max_position_embeddings=2048)
    engine = toys.engine(Policy(model, None, "toy", contextlib.nullcontext), 32)
    steps = []  # for each decode step: its rows, and whether a request was waiting
    select = engine.paths.decoder.select
    with engine.scheduler(SamplingParams(lengths.max())) as scheduler:

        def noting(decoder, rows, count):
            steps.append((len(rows), bool(scheduler.waiting or scheduler.ready)))
            select(decoder, rows, count)

        for number, length in enumerate(lengths):
            sequence = Sequence([number // 8, 1])
            sequence.begin_turn(scheduler.params, np.full(length, 0.5))
            scheduler.add([sequence])
        with mock.patch.object(engine.paths.decoder, "select", noting):
            while scheduler.busy:
                scheduler.step()
    batches = (lengths.reshape(-1, 32).max(1) - 1).sum()
    idle = sum(32 - rows for rows, waits in steps if waits)
    yield f"256 completions of median {np.median(lengths):.0f} and longest {lengths.max():,} tokens, 32 at a time\n"
    yield "| | Decode steps | Full | Idle slots while a request waits |\n|---|---|---|---|"
    yield f"| A batch at a time | {batches:,} | {(lengths - 1).sum() / 32 / batches:.0%} | |"
    yield f"| minirl | {len(steps):,} | {sum(rows for rows, _ in steps) / 32 / len(steps):.0%} | {idle} |"


def one_prompt(length: int) -> tuple[float, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    generate(model, [[1]], max_new_tokens=1)  # the self-checks
    start_peak()
    start = time.perf_counter()
    generate(model, [list(range(100, 100 + length))] * 64, max_new_tokens=64, batch_size=64)
    return (time.perf_counter() - start) / 64, peak()


def prompt() -> Iterator[str]:
    runs = np.array([[alone(one_prompt, length) for length in (16, 512)] for _ in range(3)])
    yield "| 64 rows of one prompt, 64 new tokens | Per token, prefill included, ms | Peak memory, GB |\n|---|---|---|"
    for length, (seconds, gigabytes) in zip((16, 512), np.median(runs, 0), strict=True):
        yield f"| {length} tokens | {1e3 * seconds:.0f} | {gigabytes:.2f} |"


def one_pair(family: str, changes: dict, length: int) -> float:
    model = toys.make_model(family, max_position_embeddings=2 * length, **changes)
    policy = Policy(model, None, "toy", contextlib.nullcontext)
    before = start_peak()
    chosen, rejected = policy.logprobs(Batch([Example([1] * 64, [[2] * length, [3] * length])])).sum(1)
    torch.nn.functional.logsigmoid(chosen - rejected).backward()
    return peak() - before


def length() -> Iterator[str]:
    yield f"| A pair's added memory, GB | {' | '.join(f'{n:,}' for n in LENGTHS)} |\n|{'---|' * (len(LENGTHS) + 1)}"
    for title, model in LONG_ROWS.items():
        yield f"| {title} | {' | '.join(f'{alone(one_pair, *model, n):.2f}' for n in LENGTHS)} |"


def one_evaluation(rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, MINIRL_CACHE=f"{scratch}/cache"):
        world = toys.make_world(Path(scratch))
        held_out = toys.write_rows(world / "held_out.jsonl", toys.pairs(rows))
        trainer = toys.assemble(world, "grpo", world / "run", f"data.eval_path={held_out}")
        evaluator = Evaluator(trainer)
        before = start_peak()
        start = time.perf_counter()
        evaluator.evaluate()
        return time.perf_counter() - start, peak() - before


def evaluation() -> Iterator[str]:
    yield "| GRPO's evaluation, prompts | Time, s | Added memory, GB |\n|---|---|---|"
    for rows in 5_000, 50_000:
        yield "| {:,} | {:.1f} | {:.2f} |".format(rows, *alone(one_evaluation, rows))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (slots, prompt, length, evaluation)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        print(*parts[name](), "", sep="\n", flush=True)
