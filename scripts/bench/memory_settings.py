"""Peak memory and speed as one memory setting after another is added, as a Markdown table.

    .venv/bin/python scripts/bench/memory_settings.py --data PAIRS.jsonl [key=value ...]

Each row is a process of its own that takes two DPO steps. The second is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

WHOLE_STEP = ["train.micro_batch_tokens=4096"]
CHECKPOINTED = ["train.micro_batch_tokens=512", "model.activation_checkpointing=true"]
EIGHT_BIT = [*CHECKPOINTED, "model.precision=bf16", "optimizer.name=adamw_8bit"]
LORA = [*CHECKPOINTED, "model.precision=bf16", "model.lora.rank=16"]
ROWS = {
    "fp32, the whole step in one pass": WHOLE_STEP,
    "+ `train.micro_batch_tokens=512`": CHECKPOINTED[:1],
    "+ `model.activation_checkpointing=true`": CHECKPOINTED,
    "+ `model.precision=bf16-mixed`": [*CHECKPOINTED, "model.precision=bf16-mixed"],
    "+ `model.precision=bf16`": EIGHT_BIT[:-1],
    "+ `optimizer.name=adamw_8bit`": EIGHT_BIT,
    "+ `optimizer.in_backward=true` (one pass)": [
        *EIGHT_BIT[1:],
        "optimizer.in_backward=true",
        "optimizer.max_grad_norm=null",
    ],
    "`model.lora.rank=16` in place of the last two": LORA,
    "+ `model.quantize=nf4`": [*LORA, "model.quantize=nf4"],
}


def measure(overrides: list[str]) -> None:
    from minirl import config
    from minirl.allocation import tune_allocators
    from minirl.train.memory import GB, Estimator
    from minirl.train.setup import Setup
    from minirl.train.trainer import Trainer

    job = config.load({"recipe": "dpo"}, overrides)
    tune_allocators()
    setup = Setup(job)
    trainer = Trainer(setup)
    trainer.score_references()
    trainer.step()
    metrics = trainer.step()
    estimator = Estimator(job, setup.start, setup.runtime.device.type, setup.runtime.precision)
    print(json.dumps(metrics | {"need": estimator.footprint().total / GB}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    common = ["model.name=HuggingFaceTB/SmolLM2-135M", "model.precision=fp32", f"data.path={args.data}"]
    common += ["data.limit=32", "data.max_length=512", "data.overlong=truncate"]
    common += ["train.batch_size=8", "train.steps=2", *args.overrides]
    print("| Settings | Estimated before activations, GB | Peak, GB | Tokens/s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for name, overrides in ROWS.items():
            command = [sys.executable, __file__, "--measure", *common, *overrides]
            done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MINIRL_CACHE": cache})
            if done.returncode:
                sys.exit(done.stderr)
            row = json.loads(done.stdout)
            cells = f"{row['need']:.2f} | {row['peak_memory_gb']:.2f} | {row['tokens_per_second']:.0f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2:])
    else:
        main()
