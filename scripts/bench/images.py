"""DPO and GRPO with images, against the TRL in .venv, on SmolVLM-256M-Instruct in fp32. Needs Linux.

    .venv/bin/python scripts/bench/images.py [--repeats 3] [--only dpo grpo]

The method is that of against_trl.py. Both sides freeze the image parts, and give the model each image as one tile.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False}
CASES = {
    "dpo": {"batch": 4, "group": 1, "new": 0, "micro": 1, "steps": 3},
    "grpo": {"batch": 1, "group": 8, "new": 32, "micro": 8, "steps": 3},
}
WORDS = "the a small large red blue square line near above shows picture of and with".split()  # noqa: SIM905


def write_rows(folder: Path, count: int) -> None:
    draw = random.Random(0)

    def reply() -> list[dict]:
        return [{"role": "assistant", "content": " ".join(draw.choices(WORDS, k=draw.randint(15, 45)))}]

    with (folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            image = folder / f"{number}.png"
            Image.frombytes("RGB", (8, 6), draw.randbytes(144)).resize((640, 480)).save(image)
            prompt = [{"role": "user", "content": "Describe this picture in detail."}]
            print(
                json.dumps({"prompt": prompt, "chosen": reply(), "rejected": reply(), "image": str(image)}), file=file
            )


def trl_train(job, watch) -> dict:
    import datasets
    import measure
    import transformers
    import trl

    rows = datasets.Dataset.from_list(measure.read_rows(job)).cast_column("image", datasets.Image())
    processor = transformers.AutoProcessor.from_pretrained(job.model, **PROCESSOR)
    with watch.paused():
        models = [measure.load(job, job.model, "AutoModelForImageTextToText") for _ in range(1 if job.new else 2)]
    for part in models[0].model.vision_model, models[0].model.connector:
        part.requires_grad_(False)
    options = {
        "output_dir": job.scratch,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": measure.LR,
        "max_steps": job.steps,
        "per_device_train_batch_size": job.micro,
        "gradient_accumulation_steps": job.batch * job.group // job.micro,
        "report_to": "none",
        "logging_strategy": "no",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    shared = {"model": models[0], "train_dataset": rows, "processing_class": processor}
    lengths = []

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return measure.scatter(completion_ids)

    if job.new:
        config = trl.GRPOConfig(num_generations=job.group, max_completion_length=job.new, **options)
        trl.GRPOTrainer(args=config, reward_funcs=reward, **shared).train()
    else:
        trl.DPOTrainer(args=trl.DPOConfig(max_length=None, **options), ref_model=models[1], **shared).train()
    return watch.stop() | {"tokens": sum(lengths)}


def measure_one(side: str, kind: str, folder: Path) -> None:
    import huggingface_hub
    import measure

    model = Path(huggingface_hub.hf_hub_download(MODEL, "config.json", local_files_only=True)).parent
    job = measure.DEFAULTS | CASES[kind] | {"kind": kind, "model": str(model), "rows": str(folder / "rows.jsonl")}
    job |= {"seed": 0, "device": "cpu", "max_length": 1024, "temperature": 1.0, "scratch": str(folder / "run")}
    job |= {"stop": None, "even": False, "without": [], "overrides": {"data.processor_kwargs": PROCESSOR}}
    train = measure.minirl_train if side == "minirl" else trl_train
    result = train(SimpleNamespace(**job), measure.Stopwatch("cpu"))
    (folder / "result.json").write_text(json.dumps({name: result[name] for name in ("seconds", "bytes", "tokens")}))


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=list(CASES), choices=CASES)
    args = parser.parse_args()
    transformers.AutoProcessor.from_pretrained(MODEL)  # these two fetch the files
    transformers.AutoModelForImageTextToText.from_pretrained(MODEL)

    for kind in args.only:
        results = {"minirl": [], "TRL": []}
        for side in [*results] * args.repeats:
            with tempfile.TemporaryDirectory() as folder:
                write_rows(Path(folder), CASES[kind]["batch"] * CASES[kind]["steps"])
                cold = {"MINIRL_CACHE": folder, "HF_DATASETS_CACHE": folder, "HF_HUB_OFFLINE": "1"}
                subprocess.run(
                    [sys.executable, __file__, "--one", side, kind, folder], env=os.environ | cold, check=True
                )
                results[side].append(json.loads(Path(folder, "result.json").read_text()))
        for side, own in results.items():
            seconds = [each["seconds"] for each in own]
            gigabytes = median(each["bytes"] for each in own) / 1e9
            times = f"{median(seconds):.0f} s ({min(seconds):.0f} to {max(seconds):.0f})"
            sampled = f", {own[0]['tokens']} sampled tokens" if CASES[kind]["new"] else ""
            print(f"{kind}, {side}: {times}, {gigabytes:.2f} GB{sampled}", flush=True)


if __name__ == "__main__":
    measure_one(*sys.argv[2:4], Path(sys.argv[4])) if sys.argv[1:2] == ["--one"] else main()
