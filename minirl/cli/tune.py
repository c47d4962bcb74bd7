"""`minirl tune`: the fastest batch sizes that fit."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import psutil

from minirl import config, console
from minirl.config import Job
from minirl.errors import InputError, MinirlError
from minirl.pins import Pins
from minirl.runtime import Runtime
from minirl.train.estimate import Estimator
from minirl.train.lengths import with_lengths
from minirl.train.memory import GB, HEADROOM
from minirl.train.trainer import runtime_for

SAME_SPEED = 0.97  # sizes this close to the fastest differ by noise, so the smallest of them is taken
WORKER = [sys.executable, "-m", "minirl.cli.tune_worker"]
TOKENS = [2**n for n in range(8, 18)]
LEAST_ON_CUDA = 1024  # tokens
SEQUENCES = [2**n for n in range(3, 12)]


def parse_size(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([mgt])(i)?b?)?\s*", text.lower())
    if not match or not float(match[1]):
        raise InputError(f"--memory-limit must be a size such as 24GB, 20GiB or 800MB, not {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** {"m": 2, "g": 3, "t": 4}[match[2] or "g"]


def main(args: argparse.Namespace) -> None:
    job = config.load(args.config, args.overrides)
    runtime = runtime_for(job.config)
    if runtime.world_size > 1:
        raise InputError("run `minirl tune` as one process: the sizes that it finds are per process")
    limit = runtime.free_memory() if args.memory_limit is None else parse_size(args.memory_limit)
    _estimate(Estimator(job, runtime.device.type, runtime.precision), limit)
    cuda = runtime.device.type == "cuda"
    tokens = [size for size in TOKENS if not cuda or size >= LEAST_ON_CUDA]
    series: dict[str, list[Any]] = {
        "train.micro_batch_tokens": ["auto"] if job.config.optimizer.in_backward else tokens
    }
    series |= {"rollout.batch_size": SEQUENCES} if job.online else {}
    chosen: dict[str, int | str] = {}
    # Only CUDA can forget its peak and survive running out, so elsewhere each key gets a process of its own.
    for share in [series] if cuda else [{key: sizes} for key, sizes in series.items()]:
        request = {"series": share, "limit": limit, "first_micro_batch": tokens[0]}
        with contextlib.closing(_run_worker(job, request, runtime)) as results:
            chosen |= {key: _choose(key, results, limit) for key in share}
    console.show(" ".join(f"{key}={value}" for key, value in chosen.items()))


def _estimate(estimator: Estimator, limit: float) -> None:
    need = estimator.footprint()
    parts = " + ".join(f"{name} {size / GB:.2f}" for name, size in need._asdict().items())
    console.show(f"estimated before activations: {parts} = {need.total / GB:.2f} GB, of {limit / GB:.2f} GB")
    if need.total > HEADROOM * limit:
        fitting = [
            f"\n  {smaller.total / GB:7.2f} GB  {' '.join(overrides)}"
            for overrides, smaller in estimator.remedies()
            if smaller.total <= HEADROOM * limit
        ]
        advice = f"These settings would:{''.join(fitting)}" if fitting else "No setting would: choose a smaller model."
        raise MinirlError(f"the models do not fit with room for activations. {advice}")


def _run_worker(job: Job, request: dict[str, Any], runtime: Runtime) -> Generator[dict[str, Any], None, None]:
    """Results from the smallest size up, as they come. What the worker is doing goes straight to standard error."""
    tree = with_lengths(job, Pins()).tree()
    tree["model"]["shard"] = False
    with tempfile.TemporaryDirectory() as folder:
        path, results = Path(folder, "request.json"), Path(folder, "results.jsonl")
        path.write_text(json.dumps(request | {"config": tree}))
        results.touch()
        with subprocess.Popen([*WORKER, path], stdout=subprocess.DEVNULL) as process:
            try:
                seen, running = 0, True
                while running:
                    running = process.poll() is None
                    lines = results.read_text().split("\n")[:-1]
                    yield from map(json.loads, lines[seen:])
                    seen = len(lines)
                    with contextlib.suppress(psutil.Error):
                        held = psutil.Process(process.pid).memory_info().rss
                        if runtime.device.type == "cpu" and held > request["limit"]:
                            process.kill()
                    time.sleep(0.05)
            finally:
                process.kill()
        if process.returncode > 0 and sys.platform != "win32":
            raise MinirlError("the measuring process failed with the error above")
        yield {"end": "killed for memory"}


def _choose(key: str, results: Iterator[dict[str, Any]], limit: float) -> int | str:
    measured: list[dict[str, Any]] = []
    for result in results:
        if result.get("end") == "error":
            raise (InputError if result["status"] == 2 else MinirlError)(result["message"])
        if not measured:
            console.show(f"\n{key:>24}  tokens/s   peak GB")
        if "end" in result:
            if not measured or measured[-1]["size"] != "auto":
                console.show(f"{2 * measured[-1]['size'] if measured else 'the smallest':>24}  {result['end']}")
            break
        measured.append(result)
        tight = "" if result["peak"] <= HEADROOM * limit else "  too little headroom"
        console.show(f"{result['size']:>24}  {result['speed']:8,.0f}  {result['peak'] / GB:8.2f}{tight}")
    if not (fitting := [result for result in measured if result["peak"] <= HEADROOM * limit]):
        raise MinirlError(
            f"no {key} fits in {limit / GB:.2f} GB with headroom. Lower data.max_length, or set "
            "model.activation_checkpointing=true, model.lora.rank=16 or model.precision=bf16"
        )
    console.show(f"measured before activations: {measured[0]['held'] / GB:.2f} GB\n")
    fastest = max(result["speed"] for result in fitting)
    return next(result["size"] for result in fitting if result["speed"] >= SAME_SPEED * fastest)
