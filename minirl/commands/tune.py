"""`minirl tune`: the fastest batch sizes that fit."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from minirl import console
from minirl.commands.estimate import Estimator
from minirl.config import Job
from minirl.errors import InputError, MinirlError
from minirl.memory import GB
from minirl.runtime import Runtime

HEADROOM = 0.85  # the share of the limit that a size may use
SAME_SPEED = 0.97  # sizes this close to the fastest differ by noise, so the smallest of them is taken
PROBE = [sys.executable, "-m", "minirl.commands.probe"]
TOKENS = [2**n for n in range(8, 18)]
SEQUENCES = [2**n for n in range(3, 12)]


def parse_size(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([mgt])(i)?b?)?\s*", text.lower())
    if not match or not float(match[1]):
        raise InputError(f"--memory-limit must be a size such as 24GB, 20GiB or 800MB, not {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** {"m": 2, "g": 3, "t": 4}[match[2] or "g"]


def tune(job: Job, memory_limit: str | None) -> None:
    runtime = Runtime(job.config.device, job.config.model.precision)
    if runtime.world > 1:
        raise InputError("run `minirl tune` as one process: the sizes that it finds are per process")
    limit = runtime.free_memory() if memory_limit is None else parse_size(memory_limit)
    _estimate(Estimator(job, runtime.device.type, runtime.precision), limit)
    series = {"train.micro_batch_tokens": TOKENS} | ({"rollout.batch_size": SEQUENCES} if job.online else {})
    if job.config.optimizer.in_backward:
        raise InputError("optimizer.in_backward runs each update in one pass, so there is no size to tune")
    chosen: dict[str, int] = {}
    for key, sizes in series.items():
        # While one size is measured the other stays small, or as it was chosen, so that it is not what runs out.
        others = {name: values[0] for name, values in series.items()} | chosen
        chosen[key] = _choose(key, _probe(job, others, key, sizes, limit, runtime), limit)
    console.show(" ".join(f"{key}={value}" for key, value in chosen.items()))


def _estimate(estimator: Estimator, limit: float) -> None:
    need = estimator.need()
    parts = " + ".join(f"{name} {size / GB:.2f}" for name, size in need._asdict().items())
    console.show(f"estimated before activations: {parts} = {need.total / GB:.2f} GB, of {limit / GB:.2f} GB")
    if need.total > HEADROOM * limit:
        fitting = [
            f"\n  {smaller.total / GB:7.2f} GB  {' '.join(words)}"
            for words, smaller in estimator.remedies()
            if smaller.total <= HEADROOM * limit
        ]
        advice = f"These settings would:{''.join(fitting)}" if fitting else "No setting would: choose a smaller model."
        raise MinirlError(f"the models do not fit with room for activations. {advice}")


def _probe(
    job: Job, fixed: dict[str, int], key: str, sizes: list[int], limit: float, runtime: Runtime
) -> Iterator[dict[str, Any]]:
    """Results from the smallest size up, as they come. The last says why there are no more."""
    tree = job.tree()
    tree["model"]["shard"] = False
    for name, value in fixed.items():
        tree[name.partition(".")[0]][name.partition(".")[2]] = value
    with tempfile.TemporaryDirectory() as folder:
        request, results, log = (Path(folder) / name for name in ("request.json", "results.jsonl", "log"))
        request.write_text(json.dumps({"config": tree, "key": key, "sizes": sizes, "limit": limit}))
        results.touch()
        with log.open("wb") as output, subprocess.Popen([*PROBE, request], stdout=output, stderr=output) as process:
            try:
                seen, running = 0, True
                while running:
                    running = process.poll() is None
                    lines = results.read_text().split("\n")[:-1]
                    yield from map(json.loads, lines[seen:])
                    seen = len(lines)
                    with contextlib.suppress(psutil.Error):
                        if runtime.device.type == "cpu" and psutil.Process(process.pid).memory_info().rss > limit:
                            process.kill()
                    time.sleep(0.05)
            finally:
                process.kill()
        if process.returncode > 0 and sys.platform != "win32":
            raise MinirlError(f"a probe failed:\n{log.read_text(errors='replace')[-2000:]}")
        yield {"end": "killed for memory"}


def _choose(key: str, results: Iterator[dict[str, Any]], limit: float) -> int:
    console.show(f"\n{key:>24}  tokens/s   peak GB")
    measured: list[dict[str, Any]] = []
    for result in results:
        if result.get("end") == "error":
            raise (InputError if result["status"] == 2 else MinirlError)(result["message"])
        if "end" in result:
            console.show(f"{2 * measured[-1]['size'] if measured else 'the smallest':>24}  {result['end']}")
            break
        measured.append(result)
        tight = "" if result["peak"] <= HEADROOM * limit else "  too little headroom"
        console.show(f"{result['size']:24}  {result['speed']:8,.0f}  {result['peak'] / GB:8.2f}{tight}")
    if not (fitting := [result for result in measured if result["peak"] <= HEADROOM * limit]):
        raise MinirlError(
            f"no {key} fits in {limit / GB:.2f} GB with headroom. Lower data.max_length, or set "
            "model.activation_checkpointing=true, model.lora.rank=16 or model.precision=bf16"
        )
    console.show(f"measured before activations: {measured[0]['held'] / GB:.2f} GB\n")
    fastest = max(result["speed"] for result in fitting)
    return next(result["size"] for result in fitting if result["speed"] >= SAME_SPEED * fastest)
