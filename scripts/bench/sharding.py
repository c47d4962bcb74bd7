"""The memory of each process of a sharded GRPO run, as their number grows. Linux only.

    python scripts/bench/sharding.py --processes 1 2 3 4

A run takes two steps, and is then resumed for a third. A thread reads the process's anonymous memory
every 5 ms, which leaves out mapped files. The table has each phase's peak in the largest process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

PHASES = {
    "loading": "minirl.train.trainer.Trainer.__init__",
    "rollout": "minirl.rollout.collect.Collector.play",
    "update": "minirl.train.learner.Learner.step",
    "saving": "minirl.runs.checkpoints.Checkpoints.save",
    "resuming": "minirl.train.trainer.Trainer.load",
}


def place(completions):
    return list(range(len(completions)))


def anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def work(model, folder, steps):
    import pkgutil

    import minirl

    peaks, now = {}, []

    def watch():
        while True:
            for phase in now[-1:]:
                peaks[phase] = max(peaks.get(phase, 0), anonymous_bytes())
            time.sleep(0.005)

    def during(phase, function):
        def marked(*args, **kwargs):
            now.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                now.pop()

        return marked

    for phase, name in PHASES.items():
        mock.patch(name, during(phase, pkgutil.resolve_name(name))).start()
    threading.Thread(target=watch, daemon=True).start()
    config = {
        "recipe": "grpo",
        "output_dir": str(folder / "run"),
        "device": "cpu",
        "model": {"name": model, "shard": int(os.environ["WORLD_SIZE"]) > 1},
        "data": {"path": str(folder / "rows.jsonl"), "eval_fraction": 0},
        "train": {"steps": steps, "batch_size": 4},
        "optimizer": {"schedule": "constant"},
        "rollout": {"max_new_tokens": 8},
        "rewards": {"place": {"function": f"{__file__}:place"}},
        "grpo": {"group_size": 2, "kl_coef": 0.05},
        "checkpoint": {"keep": 1},
        "eval": {"samples": 0},
    }
    minirl.run(config)
    (folder / f"peaks-{steps}-{os.environ['RANK']}.json").write_text(json.dumps(peaks))


def measure(model, processes):
    """Return each phase's peak in bytes, and the gradient's norm at each step."""
    # Freed tensors then leave the process at once.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29517"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [json.dumps({"prompt": f"Story number {n} begins when"}) for n in range(12)]
        (folder / "rows.jsonl").write_text("\n".join(rows))
        for steps in 2, 3:
            command = [*launcher, f"--nproc-per-node={processes}", __file__, "--model", model, "--work", name, steps]
            subprocess.run(list(map(str, command)), env=environment, check=True, stdout=sys.stderr)
        found = [json.loads(path.read_text()) for path in folder.glob("peaks-*.json")]
        lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        norms = [line["grad_norm"] for line in lines if "grad_norm" in line]
    return {phase: max(peaks.get(phase, 0) for peaks in found) for phase in PHASES}, norms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(args.model, Path(args.work[0]), int(args.work[1]))
        return
    print(f"| Processes | {' | '.join(PHASES)} | gradient norms |")
    for processes in args.processes:
        peaks, norms = measure(args.model, processes)
        sizes = " | ".join(f"{size / 1e9:.1f}" for size in peaks.values())
        print(f"| {processes} | {sizes} | {', '.join(f'{norm:.4f}' for norm in norms)} |", flush=True)


if __name__ == "__main__":
    main()
