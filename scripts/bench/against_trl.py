"""minirl against TRL, Unsloth and transformers, side by side in fp32, as a Markdown table. Needs Linux.

Each measurement is a process of its own, and the sides take turns. Time covers tokenising, minirl's self-checks, the
reference pass and training, with cold caches. It leaves out imports, loading weights and saving. Memory is the
process's peak RSS, or on CUDA the peak of its tensors. "Of peak" is the products with weights that the work cannot do
without, over minirl's time, as a share of the best rate measured on one large product.

The peers are installed into .venv-trl-NAME. Measurements are appended to --out, and those in it are not made again.

--data is a folder with hh_helpful_base_test.jsonl and gsm8k_test.jsonl, which docs/learning.md describes. The peers
have their default settings, with checkpointing, logging and telemetry off, and LoRA has rank 16 on every linear layer.
On a CPU, TRL 1.20 has no Triton kernel for its head, and computes logits for the prompts too. minirl tells glibc to
keep freed memory, as `minirl run` does. Under --no-tuning the peers take each case's own micro-batch size, and
otherwise their fastest.
"""

import argparse
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[2]
LATEST, LAST_WITH_PPO, UNSLOTH = "1.20.0", "1.12.0", "unsloth"
# Their own requirements would bring a CUDA build of torch, so they are installed without them.
UNSLOTH_PACKAGES = "unsloth==2026.10.9", "unsloth_zoo==2026.12.13", "trl==1.15.0"
UNSLOTH_NEEDS = "peft", "datasets", "bitsandbytes", "pillow", "sentencepiece", "protobuf", "msgspec", "einops", "triton"
MAX_LENGTH, SHORT_PROMPT, EVEN_REPLY = 512, 8, 64
OPTIMISATIONS = "packing", "head", "kernels", "allocator"
CACHES = "MINIRL_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


@dataclass(frozen=True)
class Case:
    title: str
    kind: str
    batch: int  # rows per update
    trl: str | None = LATEST  # the peer's environment: a version of TRL, or Unsloth
    micro: int = 0  # the peer's micro-batch size until it is tuned, and where tuning starts
    new: int = 0
    group: int = 1
    temperature: float = 1.0
    stop: str | None = None  # one token
    even: bool = False  # the least kind to minirl: no padding to save, little prompt to share, no early stop
    cache: bool = True
    prompt: int = 0  # in tokens, if solved problems go before the question
    max_length: int = MAX_LENGTH
    continuous: bool = False  # the peer is `generate_batch`
    rank: int = 0  # of LoRA's adapters, for the cases against Unsloth


PPO = {"trl": LAST_WITH_PPO, "micro": 8, "new": 48, "temperature": 0.7}
# A completion ends where the model goes on to a question of its own, so lengths are very uneven.
LONG = {"stop": "Question", "prompt": 512, "new": 512, "max_length": 1024, "group": 8}
SAMPLE = {"new": 48, "temperature": 0.7}
CASES = {
    "dpo": Case("DPO, 8 HH pairs", "dpo", 8, micro=1),
    "dpo-unsloth": Case("DPO with LoRA, 8 HH pairs", "dpo", 8, UNSLOTH, micro=1, rank=16),
    "sft-unsloth": Case("SFT with LoRA, 8 HH replies", "sft", 8, UNSLOTH, micro=2, rank=16),
    "ppo": Case("PPO, 32 prompts, up to 48 new", "ppo", 32, stop=".", **PPO),
    "grpo": Case("GRPO, 2 GSM8K questions x 8, up to 64 new", "grpo", 2, micro=8, new=64, group=8),
    "grpo-long": Case("GRPO, 2 prompts of 512 tokens x 8, up to 512 new", "grpo", 2, micro=2, **LONG),
    "distill": Case("Distillation, 16 GSM8K questions, up to 128 new", "distill", 16, micro=8, new=128),
    "kto": Case("KTO, 8 HH rows", "kto", 8, micro=2),
    "bco": Case("BCO, 8 HH rows", "bco", 8, LAST_WITH_PPO, micro=1),
    "sample": Case("Sampling, 32 prompts, 48 new", "sample", 32, **SAMPLE),
    "sample-stop": Case("Sampling, 32 prompts, up to 48 new", "sample", 32, stop=".", **SAMPLE),
    "sample-long": Case("Sampling, 4 prompts of 512 tokens x 8, up to 512 new", "sample", 4, **LONG),
    "sample-long-batch": Case("The same, against `generate_batch`", "sample", 4, continuous=True, **LONG),
    "dpo-even": Case("Even DPO, 8 pairs of 8 + 64 tokens", "dpo", 8, micro=8, even=True),
    "ppo-even": Case("Even PPO, 16 prompts of 8 tokens, 48 new", "ppo", 16, even=True, **PPO | {"micro": 16}),
    "grpo-even": Case("Even GRPO, 2 prompts of 8 tokens x 8, 64 new", "grpo", 2, micro=16, new=64, group=8, even=True),
    "sample-even": Case("Even sampling, 32 prompts of 8 tokens, 48 new", "sample", 32, even=True, **SAMPLE),
    "scale": Case("Sampling, 4 prompts, 16 new", "sample", 4, None, new=16),
    "scale-no-cache": Case("Sampling, 4 prompts, 16 new, no KV cache", "sample", 4, None, new=16, cache=False),
    "scale-batch": Case("Sampling, 40 prompts, 16 new", "sample", 40, None, new=16),
    "scale-length": Case("Sampling, 4 prompts, 160 new", "sample", 4, None, new=160),
}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]


def as_lines(records: list[dict]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


@cache
def peer_python(version: str) -> Path:
    """An environment with this TRL, and otherwise the versions that minirl is tested with."""
    home = ROOT / f".venv-trl-{version}"
    python, done = home / "bin/python", home / "installed.txt"
    lines = (ROOT / "scripts/constraints.txt").read_text().splitlines(keepends=True)
    pins = "".join(line for line in lines if not line.startswith("trl=="))
    if not done.exists() or done.read_text() != pins:
        say(f"setting up {home.name}")
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        (home / "pins.txt").write_text(pins)
        install = [python, "-m", "pip", "install", "--quiet", "--constraint", home / "pins.txt"]
        optional = "scikit-learn", "requests"  # for TRL 1.12's BCO and GRPO
        if version == UNSLOTH:
            subprocess.run([*install, "torch", "transformers", *optional, *UNSLOTH_NEEDS], check=True)
            subprocess.run([*install, "--no-deps", *UNSLOTH_PACKAGES], check=True)
        else:
            subprocess.run([*install, f"trl=={version}", "torch", "transformers", *optional], check=True)
        (home / "pins.txt").replace(done)
    return python


def weight_counts(model) -> tuple[int, int]:
    """The entries of the matrices in a model's layers, and in its head."""
    import torch

    layers = (layer for layer in model.base_model.modules() if not isinstance(layer, torch.nn.Embedding))
    body = sum(p.numel() for layer in layers for p in layer.parameters(recurse=False) if p.dim() > 1)
    return body, model.get_input_embeddings().weight.numel()


def flops(case: Case, steps: int, result: dict, in_body: int, in_head: int, in_teacher: int = 0) -> float:
    """A prompt is fed once for all its completions, a last token is not fed, and backward is two passes."""
    scored = result["tokens"]
    completions = steps * case.batch * (2 if case.kind == "dpo" else case.group)
    body, head = in_body * (result["prompt_tokens"] + scored - completions), in_head * scored
    if case.kind == "ppo":  # sampler 1, reference 1, update 3; with no head, critic 3 and reward model 1
        return 2 * (9 * body + 5 * head)
    if case.kind == "distill":  # sampler 1, update 3, and the teacher's pass
        return 2 * (4 * (body + head) + in_teacher * body / in_body)
    if case.rank:  # frozen weights get no gradient, so backward is one pass. The adapters' own products are left out
        return 2 * (3 if case.kind == "dpo" else 2) * (body + head)
    mismatched = 2 * (in_body + in_head) * scored if case.kind == "kto" else 0
    return 2 * ((1 if case.kind == "sample" else 4) * (body + head) + mismatched)


class Inputs:
    """What both sides are given: the models' folders, and rows that neither has to cut or drop."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        import torch
        import transformers

        from minirl.models.source import ModelSource

        source = ModelSource(args.model, "--model")
        self.args, self.tokenizer, self.reward_model = args, source.tokenizer(), str(scratch / "reward")
        torch.manual_seed(0)  # for the reward model's head
        model, _ = source.weights("AutoModelForSequenceClassification", "auto", torch.device("cpu"), num_labels=1)
        transformers.logging.disable_progress_bar()
        model.save_pretrained(self.reward_model)
        self.tokenizer.save_pretrained(self.reward_model)
        self.model = str(source.folder)  # so that no side's time includes asking the hub
        self.sizes = weight_counts(model)

    @cached_property
    def teacher(self) -> tuple[str, int]:
        """Its folder, and the entries of its matrices."""
        import torch

        from minirl.models.source import ModelSource

        source = ModelSource(self.args.teacher, "--teacher")
        source.tokenizer()
        model, _ = source.weights("AutoModelForCausalLM", "auto", torch.device("cpu"))
        return str(source.folder), sum(weight_counts(model))

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def cut(self, text: str, size: int) -> str | None:
        """The start of `text` that is exactly `size` tokens, if there is one."""
        start = self.tokenizer.decode(self.ids(text)[:size])
        return start if len(self.ids(start)) == size and not start[-1].isspace() else None

    def pairs(self) -> Iterator[dict]:
        rows = read_lines(self.args.data / "hh_helpful_base_test.jsonl")
        for row in random.Random(0).sample(rows, len(rows)):
            prompt = "".join(row["chosen"].rpartition("\n\nAssistant:")[:2])
            replies = {side: text.removeprefix(prompt) for side, text in row.items() if text.startswith(prompt)}
            fits = all(len(self.ids(text)) + 2 <= MAX_LENGTH for text in row.values())
            if fits and len(set(replies.values())) == 2 and all(map(str.strip, replies.values())):
                yield {"prompt": prompt} | replies

    def rows(self, case: Case) -> Iterator[dict]:
        draw, seen = random.Random(0), set()
        if case.prompt or (case.kind in ("grpo", "distill") and not case.even):
            problems = read_lines(self.args.data / "gsm8k_test.jsonl")
            for row in problems:
                text = f"Question: {row['question']}\nAnswer:"
                if case.prompt:
                    solved = (f"Question: {r['question']}\nAnswer: {r['answer']}\n" for r in draw.sample(problems, 8))
                    text = self.tokenizer.decode(self.ids("".join(solved) + text)[-case.prompt :])
                yield {"prompt": text}
            return
        for pair in self.pairs():
            if case.kind in ("kto", "bco"):
                for side in "chosen", "rejected":
                    yield {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
            elif case.kind == "sft":
                yield {"prompt": pair["prompt"], "completion": pair["chosen"]}
            elif case.kind == "dpo" and not case.even:
                yield pair
            else:
                row = {"prompt": self.cut(pair["prompt"].lstrip(), SHORT_PROMPT if case.even else draw.randint(8, 64))}
                if case.kind == "dpo":  # the end token is a reply's last
                    row |= {side: self.cut(pair[side], EVEN_REPLY - 1) for side in ("chosen", "rejected")}
                if all(row.values()) and row["prompt"] not in seen:
                    seen.add(row["prompt"])
                    yield row


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.records = read_lines(args.out) if args.out.exists() else []
        self.setup = {"model": args.model, "device": args.device}

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.args, self.scratch)

    def find(self, **key) -> list[dict]:
        return [record for record in self.records if (self.setup | key).items() <= record.items()]

    def keep(self, *records: dict) -> None:
        self.records += records
        self.args.out.parent.mkdir(parents=True, exist_ok=True)
        with self.args.out.open("a") as file:
            file.write(as_lines(list(records)))

    def steps(self, case: Case) -> int:
        return 1 if case.kind == "sample" else self.args.steps

    def trl(self, name: str) -> str | None:
        return self.args.trl if CASES[name].trl == LATEST else CASES[name].trl

    def launch(self, python: Path | str, job: dict, caches: Path) -> dict:
        path = self.scratch / "job.json"
        path.write_text(json.dumps(job | {"device": self.args.device, "scratch": str(caches / "run")}))
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
        env["UNSLOTH_COMPILE_LOCATION"] = str(self.scratch / "unsloth")  # or it writes into the working folder
        env |= {name: str(caches / name) for name in CACHES}
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL would take them all
        done = subprocess.run(
            [python, ROOT / "scripts/bench/measure.py", path], env=env, capture_output=True, text=True
        )
        if done.returncode:
            kind = MemoryError if done.returncode == -9 or "out of memory" in done.stderr else RuntimeError
            raise kind(f"{done.stderr[-4000:]}\nexit status {done.returncode} from {job}")
        return json.loads(path.with_suffix(".out").read_text())

    def measure(self, name: str, side: str, steps: int, seed: int, caches: Path | None = None, **key) -> dict:
        case, inputs, path = CASES[name], self.inputs, self.scratch / "rows.jsonl"
        rows = list(itertools.islice(inputs.rows(case), steps * case.batch))
        if len(rows) < steps * case.batch:
            sys.exit(f"{name}: the data has too few suitable rows for {steps} steps")
        if case.kind in ("kto", "bco"):  # as in a real run, the two rows of a pair are not neighbours
            random.Random(0).shuffle(rows)
        path.write_text(as_lines(rows))
        key = {"case": name, "side": side, "steps": steps, "seed": seed} | key
        job = asdict(case) | key | {"rows": str(path), "overrides": self.args.overrides}
        job |= {"model": inputs.model, "reward_model": inputs.reward_model, "without": self.args.without}
        job |= {"teacher": inputs.teacher[0]} if case.kind == "distill" else {}
        job["stop"] = inputs.ids(case.stop)[0] if case.stop else None
        python = peer_python(key["trl"]) if side == "peer" else sys.executable
        result = self.launch(python, job, caches or self.new_folder())
        if side == "ours":
            result["flops"] = flops(case, steps, result, *inputs.sizes, inputs.teacher[1] if "teacher" in job else 0)
        what = " ".join(f"{k}={v}" for k, v in key.items())
        say(f"{what}: {result['seconds']:.1f} s, {result['bytes'] / 1e9:.2f} GB")
        return self.setup | key | result

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def peer(self, name: str, steps: int, seed: int, micro: int) -> dict:
        key = {"side": "peer", "steps": steps, "seed": seed, "trl": self.trl(name), "micro": micro}
        if not self.find(case=name, **key):
            self.keep(self.measure(name, **key))
        return self.find(case=name, **key)[0]

    def ours(self, name: str, seed: int) -> None:
        case, caches = CASES[name], self.new_folder()
        steps, label = self.steps(case), self.args.label
        if not self.find(case=name, side="ours", steps=steps, seed=seed, label=label):
            sides = ["ours", "warm"] if not case.new and seed < self.args.warm_repeats else ["ours"]
            self.keep(*[self.measure(name, side, steps, seed, caches, label=label) for side in sides])

    def tune(self, name: str) -> None:
        """Doubles the size for as long as one step gets faster, or else halves it. Online, it counts as a repeat."""
        case = CASES[name]
        best, least = case.micro, 2 if case.kind == "kto" else 1  # TRL's KTO refuses a micro-batch of one

        def seconds(size: int) -> float:
            try:
                return self.peer(name, 1, 0, size)["seconds"]
            except MemoryError:
                return math.inf

        for factor in 2, 0.5:
            while least <= (size := int(best * factor)) <= case.batch * case.group:
                if seconds(best) <= seconds(size):
                    break
                best = size
        self.keep(self.setup | {"case": name, "side": "tuned", "trl": self.trl(name), "micro": best})

    def tuned(self, name: str) -> int | None:
        return next((record["micro"] for record in self.find(case=name, side="tuned", trl=self.trl(name))), None)

    def micro(self, name: str) -> int:
        return self.tuned(name) or CASES[name].micro

    def run(self) -> None:
        args = self.args
        if args.redo_ours:
            stale = [record for name in args.only for record in self.find(case=name, label=args.label)]
            self.records = [record for record in self.records if record not in stale]
            args.out.write_text(as_lines(self.records))
        for name in args.only if args.repeats and not (args.no_tuning or args.no_peers) else ():
            if CASES[name].micro and not self.tuned(name):
                self.tune(name)
        for seed, name in itertools.product(range(args.repeats), args.only):
            if len(self.find(side="peak")) <= seed:
                result = self.launch(sys.executable, {"kind": "peak", "side": "ours"}, self.new_folder())
                self.keep(self.setup | {"side": "peak"} | result)
            self.ours(name, seed)
            if CASES[name].trl and not args.no_peers:
                self.peer(name, self.steps(CASES[name]), seed, self.micro(name))

    def table(self) -> Iterator[str]:
        peak = max(self.find(side="peak"), key=lambda record: max(record["rates"].values()))
        rates = ", ".join(f"{name} {rate / 1e9:,.0f} GFLOP/s" for name, rate in peak["rates"].items())
        versions = "; ".join(sorted({record["versions"] for record in self.find() if "versions" in record}))
        yield f"{self.args.model}, fp32, {peak['machine']}; {versions}. Matmul peak: {rates}."
        yield "Medians, with the range in brackets. Where a cell has two figures, minirl's is first.\n"
        columns = "Work | Steps | Runs | Peer | minirl, s | Peer, s | Speed | Warm, s | Memory, GB | Memory ratio"
        columns += " | Completion tokens | Of peak"
        yield f"| {columns} |\n|{'---|' * (columns.count('|') + 1)}"
        for name, case in CASES.items():
            key = {"case": name, "steps": self.steps(case)}
            peer = self.find(side="peer", trl=self.trl(name), micro=self.micro(name), **key)
            tuned = "" if self.tuned(name) else ", not tuned"
            library = (
                f"Unsloth {UNSLOTH_PACKAGES[0].partition('==')[2]}" if case.trl == UNSLOTH else f"TRL {self.trl(name)}"
            )
            who = f"{library}, micro-batch {self.micro(name)}{tuned}" if case.micro else "transformers"
            for label in dict.fromkeys(record["label"] for record in self.find(side="ours", **key)):
                ours, warm = (self.find(side=side, label=label, **key) for side in ("ours", "warm"))
                sides = [ours, peer] if peer else [ours]
                cells = [
                    f"{case.title}: {label}" if label else case.title,
                    str(key["steps"]),
                    " / ".join(str(len(side)) for side in sides),
                    who if peer else "",
                    times(ours),
                    times(peer),
                    speed(ours, peer),
                    times(warm),
                    " / ".join(f"{middle(side, 'bytes') / 1e9:.2f}" for side in sides),
                    f"{middle(ours, 'bytes') / middle(peer, 'bytes'):.2f}x" if peer else "",
                    " / ".join(f"{middle(side, 'tokens'):,.0f}" for side in sides),
                    f"{median(r['flops'] / r['seconds'] for r in ours) / max(peak['rates'].values()):.0%}",
                ]
                yield f"| {' | '.join(cells)} |"


def middle(records: list[dict], name: str) -> float:
    return median(record[name] for record in records)


def speed(ours: list[dict], peer: list[dict]) -> str:
    """Each repeat gives a ratio of two runs that followed each other, and so met the machine in the same mood."""
    seconds = {record["seed"]: record["seconds"] for record in peer}
    ratios = sorted(seconds[record["seed"]] / record["seconds"] for record in ours if record["seed"] in seconds)
    spread = f" ({ratios[0]:.2f}-{ratios[-1]:.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}x{spread}" if ratios else ""


def times(records: list[dict]) -> str:
    seconds = sorted(record["seconds"] for record in records)
    spread = f" ({seconds[0]:.2f}-{seconds[-1]:.2f})" if len(seconds) > 1 else ""
    return f"{median(seconds):.2f}{spread}" if seconds else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="for minirl's side of the training cases")
    add("--data", type=Path, required=True, help="a folder with hh_helpful_base_test.jsonl and gsm8k_test.jsonl")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for distillation")
    add(
        "--trl",
        default=LATEST,
        help=f"the peer's version, but for PPO and BCO, which {LAST_WITH_PPO} is the last to have",
    )
    add("--only", type=lambda text: text.split(","), default=list(CASES), help=f"some of {','.join(CASES)}")
    add("--repeats", type=int, default=3, help="0 measures nothing, and prints what --out holds")
    add("--warm-repeats", type=int, default=1, help="how many offline repeats run again on the caches they left")
    add("--steps", type=int, default=3, help="updates per measurement")
    add("--out", type=Path, default=Path("runs/bench.jsonl"), help="JSON Lines, for one machine (default: %(default)s)")
    add("--label", help="names minirl's rows (default: the overrides and the MINIRL_ variables that are set)")
    add("--without", nargs="+", default=[], choices=OPTIMISATIONS, help="switch these off in minirl's training")
    add("--no-tuning", action="store_true", help="give the peers the micro-batch sizes that were best on two CPUs")
    add("--no-peers", action="store_true", help="measure only minirl")
    add("--redo-ours", action="store_true", help="first forget minirl's measurements of these cases under this label")
    args = parser.parse_intermixed_args()
    if unknown := set(args.only) - set(CASES):
        parser.error(f"--only: there is no case {min(unknown)}")
    if not args.data.is_dir():
        parser.error(f"--data: there is no folder {args.data}")
    if args.repeats < 1 and not args.out.exists():
        parser.error(f"--repeats: there is nothing to print, since there is no {args.out}")
    if args.label is None:
        variables = [
            f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("MINIRL_") and k != "MINIRL_CACHE"
        ]
        args.label = " ".join(variables + args.overrides + [f"no-{name}" for name in args.without])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        bench.run()
        print("\n".join(bench.table()))


if __name__ == "__main__":
    main()
