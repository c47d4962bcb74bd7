"""`minirl tune`: the fastest batch sizes that fit. `tune_worker.py` measures them."""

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

from minirl import console
from minirl.errors import InputError, MinirlError, OutOfMemory
from minirl.runs.store import load_job
from minirl.train.memory import GB, HEADROOM, Estimator, asked_activations
from minirl.train.setup import Setup, runtime_for

SAME_SPEED = 0.97  # sizes this close to the fastest differ by noise, so the smallest of them is taken
WORKER = [sys.executable, "-m", "minirl.cli.tune_worker"]
TOKENS = [2**n for n in range(8, 18)]
LEAST_ON_CUDA = 1024  # tokens
SEQUENCES = [2**n for n in range(3, 12)]


def main(args: argparse.Namespace) -> None:
    job = load_job(args.config, args.overrides)
    runtime = runtime_for(job.config)
    if runtime.world_size > 1:
        raise InputError("run `minirl tune` as one process: the sizes that it finds are per process")
    limit = runtime.free_memory() if args.memory_limit is None else parse_size(args.memory_limit)
    setup = Setup(job, runtime=runtime)
    _require_fit(Estimator(setup.job, setup.start, runtime.device.type, runtime.precision), limit)

    for remedy in _remedies(setup):
        if remedy:
            console.show(f"trying again with {remedy}")
        job = load_job(args.config, [*args.overrides, *remedy.split()])
        try:
            sizes = _fastest_sizes(Setup(job, runtime=runtime), limit)
        except OutOfMemory as error:
            failure = error
            continue
        console.show(" ".join([*remedy.split(), *sizes]))
        return
    raise failure


def _remedies(setup: Setup) -> list[str]:
    """Return the overrides to try in turn, until the longest rows fit. The first is none."""
    activations = asked_activations(setup.config)
    remedies = [""]
    if not activations.checkpointed:
        remedies.append("model.activation_checkpointing=true")
    if not activations.offloaded and setup.runtime.device.type == "cuda":
        remedies.append("model.activation_offloading=true")
    return remedies


def _fastest_sizes(setup: Setup, limit: float) -> list[str]:
    """Measure the sizes, and return the overrides for the best ones."""
    on_cuda = setup.runtime.device.type == "cuda"
    tokens = [size for size in TOKENS if size >= LEAST_ON_CUDA or not on_cuda]
    sizes: dict[str, list[Any]] = {}
    sizes["train.micro_batch_tokens"] = ["auto"] if setup.config.optimizer.in_backward else tokens
    if setup.job.online:
        sizes["rollout.batch_size"] = SEQUENCES
    # Only CUDA can forget its peak and survive running out, so elsewhere each key gets a process.
    shares = [sizes] if on_cuda else [{key: sizes[key]} for key in sizes]

    chosen = []
    for share in shares:
        request = {"series": share, "limit": limit, "first_micro_batch": tokens[0]}
        with contextlib.closing(_run_worker(setup, request)) as results:
            chosen += [f"{key}={_choose(key, results, limit)}" for key in share]
    return chosen


def parse_size(text: str) -> float:
    """Return a size such as 24GB in bytes. A bare number counts gigabytes."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([mgt])(i)?b?)?\s*", text.lower())
    if not match or not float(match[1]):
        raise InputError(f"--memory-limit must be a size such as 24GB, 20GiB or 800MB, not {text!r}")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return float(number) * base ** {"m": 2, "g": 3, "t": 4}[prefix or "g"]


def _require_fit(estimator: Estimator, limit: float) -> None:
    need = estimator.footprint()
    parts = " + ".join(f"{name} {size / GB:.2f}" for name, size in need._asdict().items())
    console.show(f"estimated before activations: {parts} = {need.total / GB:.2f} GB, of {limit / GB:.2f} GB")
    if need.total <= HEADROOM * limit:
        return
    fitting = ""
    for overrides, smaller in estimator.remedies():
        if smaller.total <= HEADROOM * limit:
            fitting += f"\n  {smaller.total / GB:7.2f} GB  {' '.join(overrides)}"
    advice = f"These settings would:{fitting}" if fitting else "No setting would: choose a smaller model."
    raise MinirlError(f"the models do not fit with room for activations. {advice}")


def _run_worker(setup: Setup, request: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
    """Yield the worker's results as they come, from the smallest size up."""
    tree = setup.job.tree()
    tree["model"]["shard"] = False
    with tempfile.TemporaryDirectory() as folder:
        request_file = Path(folder, "request.json")
        request_file.write_text(json.dumps(request | {"config": tree}))
        results_file = Path(folder, "results.jsonl")
        results_file.touch()
        with subprocess.Popen([*WORKER, request_file], stdout=subprocess.DEVNULL) as process:
            try:
                seen = 0
                is_running = True
                while is_running:
                    is_running = process.poll() is None
                    whole_lines = results_file.read_text().split("\n")[:-1]
                    yield from map(json.loads, whole_lines[seen:])
                    seen = len(whole_lines)
                    if setup.runtime.device.type == "cpu":
                        _kill_if_over(process, request["limit"])
                    time.sleep(0.05)
            finally:
                process.kill()
        if process.returncode > 0 and sys.platform != "win32":
            raise MinirlError("the measuring process failed with the error above")
        yield {"end": "killed for memory"}


def _kill_if_over(process: subprocess.Popen, limit: float) -> None:
    with contextlib.suppress(psutil.Error):
        if psutil.Process(process.pid).memory_info().rss > limit:
            process.kill()


def _choose(key: str, results: Iterator[dict[str, Any]], limit: float) -> int | str:
    """Print one key's results, and return the smallest size that is as fast as any that fits."""
    measured: list[dict[str, Any]] = []
    for result in results:
        if result.get("end") == "error":
            kind = InputError if result["status"] == InputError.status else MinirlError
            raise kind(result["message"])
        if not measured:
            console.show(f"\n{key:>24}  tokens/s   peak GB")
        if "end" in result:
            if not measured:
                console.show(f"{'the smallest':>24}  {result['end']}")
            elif measured[-1]["size"] != "auto":
                console.show(f"{2 * measured[-1]['size']:>24}  {result['end']}")
            break
        measured.append(result)
        remark = "" if result["peak"] <= HEADROOM * limit else "  too little headroom"
        console.show(f"{result['size']:>24}  {result['speed']:8,.0f}  {result['peak'] / GB:8.2f}{remark}")

    fitting = [result for result in measured if result["peak"] <= HEADROOM * limit]
    if not fitting:
        # How activations are held matters only to training.
        kind = OutOfMemory if key == "train.micro_batch_tokens" else MinirlError
        raise kind(
            f"no {key} fits in {limit / GB:.2f} GB with headroom. Lower data.max_length, or set "
            "model.lora.rank=16, model.quantize=nf4 or model.precision=bf16"
        )
    console.show(f"measured before activations: {measured[0]['held'] / GB:.2f} GB\n")
    fastest = max(result["speed"] for result in fitting)
    return next(result["size"] for result in fitting if result["speed"] >= SAME_SPEED * fastest)
