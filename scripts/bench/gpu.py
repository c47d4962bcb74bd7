"""Everything that minirl has to show on a CUDA card, with no network and no data: python scripts/bench/gpu.py [PART...]

Each part ends within --seconds, and one that would take longer is stopped and reported. Results and compiled kernels
are kept in --out, so parts can be run one at a time or again, and the report covers all that are there. A case's peer
is a part of its own, as `grpo-peer`. The models have random weights in real shapes. A step's time is the mean of all
but the first, whose time is listed under start-up with loading left out.
"Of peak" is the products that the work cannot do without, over the time, as a share of the rate of one large product.

The parts are the tests of tests/cuda, each GPU config with a tiny model against the CPU, three steps of DPO, PPO and
GRPO with long and uneven completions, sampling, nano-vllm's workload as `throughput`, and `minirl tune`. The peers are
TRL, transformers and vLLM, where installed. Tests with real models need the hub: pytest tests/cuda -m real_model

On a machine without a network, minirl need not be installed, nor wandb or bitsandbytes. Beside torch 2.11, transformers
5.17, accelerate, peft and pytest, it needs 4 MB of wheels. Fetch them elsewhere for that machine's Python:

    pip download --dest wheels --no-deps --python-version 3.12 --only-binary :all: omegaconf pydantic==2.14.4 \\
      pydantic-core==2.50.5 annotated-types typing-inspection chardet datasets==4.7.0 dill==0.4.0 multiprocess==0.70.18
    pip install --no-deps wheels/*.whl

That assumes Pillow, pyarrow, pandas, requests, aiohttp, matplotlib, xxhash and charset-normalizer, which most images
for machine learning have. With those and their dependencies, the wheels are over 100 MB.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import json
import os
import random
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # minirl need not be installed

import torch  # noqa: E402
import transformers  # noqa: E402
from against_trl import Case, as_lines, flops, say, weight_counts  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # noqa: E402

from tests import real_shapes, stand_in, toys  # noqa: E402

STEPS = 3
PROMPT = 256  # tokens in the longest prompt
END = 0  # the end token's id
CASES = {
    "dpo": Case("DPO, 32 pairs, replies of up to {new} tokens", "dpo", 32, micro=8, new=768),
    "ppo": Case("PPO with four models, 32 prompts, up to {new} new", "ppo", 32, micro=8, new=512),
    "grpo": Case("GRPO, 8 prompts x 8, up to {new} new", "grpo", 8, micro=16, new=1024, group=8),
    "sample": Case("Sampling, 64 prompts, up to {new} new", "sample", 64, new=1024),
    "throughput": Case("Qwen3-0.6B, 256 requests of up to {new} tokens in and out", "throughput", 256, new=1024),
}
# A config compiles its own layers, which takes a minute or two, so each is a part.
TESTS = {f"test-{name}": [f"tests/cuda/test_{name}.py"] for name in ("kernels", "sampling", "training", "sweep")}
TESTS |= {name: ["tests/cuda/test_configs.py", "-k", name] for name in toys.FOR_GPUS}
PARTS = [*TESTS, *(part for name in CASES for part in (name, f"{name}-peer")), "tune"]


@torch.no_grad()
def make_endings_likely(model, mean_length: int) -> None:
    """Random weights hardly ever draw the end token. A channel that no layer writes to gives it a steady chance."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    head = model.get_output_embeddings().weight
    head[:, 0] = model.get_input_embeddings().weight[:, 0] = 1
    hidden = model.base_model(torch.randint(2, len(head), (4, 128), device=head.device))[0].flatten(0, 1).float()
    logits = hidden @ head.float().T
    raises = torch.linspace(0, 100, 2001, device=head.device)
    odds = logits[:, END] - logits[:, 1:].logsumexp(1) + raises[:, None] * hidden[:, 0]
    head[END, 0] += raises[(odds.sigmoid().mean(1) - 1 / mean_length).abs().argmin()]


def make_tokenizer(size: int) -> tuple[transformers.PreTrainedTokenizerFast, list[str]]:
    """Return a tokenizer and its words, which take nearly all ids and one token each, so that text keeps its length.

    It is a byte-level BPE, since transformers rebuilds the tokenizer of a Qwen model as one whatever its file says.
    """
    letters = string.ascii_lowercase
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    pieces = ["<|endoftext|>", "<pad>", space, *letters]
    spellings = ("".join(word) for length in itertools.count(1) for word in itertools.product(letters, repeat=length))
    words = [space + word for word in itertools.islice(spellings, size - len(pieces))]
    vocab = {piece: n for n, piece in enumerate(pieces + words)}
    backend = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=pieces[END], pad_token="<pad>")
    return tokenizer, [word.replace(space, " ") for word in words]


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.scratch = scratch
        self.tiny = args.shape == "tiny"
        large = torch.cuda.get_device_properties(0).total_memory > 60e9
        self.shape = args.shape or ("Qwen2.5-1.5B" if large else "Qwen2.5-0.5B")
        self.precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16-mixed"
        self.seconds = args.seconds
        self.compiled = args.out.resolve() / "compiled"
        self.deadline = 0.0

    def scaled(self, tokens: int) -> int:
        return tokens // 32 if self.tiny else tokens

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """Write the policy and the reward model, and return the policy's `weight_counts`."""
        torch.manual_seed(0)
        if self.tiny:
            config = toys.make_model("qwen2", initializer_range=0.02).config
        else:
            config = real_shapes.shape_config(self.shape)
        config.bos_token_id = None
        config.eos_token_id = END
        config.pad_token_id = 1
        tokenizer, self.words = make_tokenizer(config.vocab_size)
        config.num_labels = 1
        for name, kind in ("reward", "AutoModelForSequenceClassification"), ("model", "AutoModelForCausalLM"):
            with torch.device("cuda"):
                model = getattr(transformers, kind).from_config(config, dtype=torch.float32)
            if name == "model":
                make_endings_likely(model, self.scaled(256))
            model.bfloat16().save_pretrained(self.scratch / name)
            tokenizer.save_pretrained(self.scratch / name)
        sizes = weight_counts(model)
        del model
        torch.cuda.empty_cache()
        return sizes

    def rows(self, count: int, reply: int = 0) -> Path:
        draw = random.Random(0)
        path = self.scratch / "rows.jsonl"

        def words(most: int) -> str:
            return "".join(draw.choice(self.words) for _ in range(draw.randint(1 + most // 8, most)))

        replies = ("chosen", "rejected") if reply else ()
        rows = [{"prompt": words(self.scaled(PROMPT))} | {k: words(reply - 1) for k in replies} for _ in range(count)]
        path.write_text(as_lines(rows))
        return path

    def run(self, *arguments) -> tuple[int | None, str]:
        """Run Python for the time that is left. Return its status (None if stopped) and its output."""
        env = os.environ | {name: str(self.scratch / name) for name in ("MINIRL_CACHE", "HF_DATASETS_CACHE")}
        env |= {name: str(self.compiled / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        env |= {
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join([*filter(None, [env.get("PYTHONPATH")]), str(ROOT)]),
        }
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL would take them all
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env, **options) as process:
            try:
                output = process.communicate(timeout=max(1, self.deadline - time.monotonic()))[0]
                return process.returncode, output
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return None, process.communicate()[0]
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def side(self, job: dict) -> dict:
        path = self.scratch / "job.json"
        common = {"device": "cuda", "precision": self.precision, "scratch": str(self.scratch / "run")}
        path.write_text(json.dumps(job | common))
        status, output = self.run(ROOT / "scripts/bench/measure.py", path)
        if status != 0:
            return failure(status, output)
        reasons = [line.replace(f"{self.scratch}/", "") for line in output.splitlines() if ": using " in line]
        return json.loads(path.with_suffix(".out").read_text()) | {"fallbacks": reasons}

    def throughput_job(self, case: Case) -> dict:
        config = toys.make_model("qwen3").config if self.tiny else real_shapes.shape_config("Qwen3-0.6B")
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.scratch / "qwen3")
        del model
        torch.cuda.empty_cache()
        job = {"kind": case.kind, "model": str(self.scratch / "qwen3"), "batch": self.scaled(case.batch)}
        return job | {
            "lengths": [self.scaled(100), case.new],
            "vocab": min(10_000, config.vocab_size),
            "temperature": 0.6,
        }

    def job(self, case: Case) -> dict:
        if case.kind == "throughput":
            return self.throughput_job(case)
        assert self.sizes
        offline = case.kind == "dpo"
        count = case.batch if case.kind == "sample" else case.batch * STEPS
        rows = self.rows(count, reply=case.new if offline else 0)
        job = asdict(case) | {
            "steps": STEPS,
            "repeats": STEPS,
            "seed": 0,
            "stop": END,
            "rows": str(rows),
            "without": [],
        }
        job |= {"model": str(self.scratch / "model"), "reward_model": str(self.scratch / "reward")}
        job |= {"new": 0 if offline else case.new, "max_length": self.scaled(PROMPT) + case.new}
        return job | {"checkpointing": True, "overrides": ["model.compile=true"]}

    def ours(self, case: Case) -> dict:
        result = self.side(self.job(case) | {"side": "ours"}) | {"title": case.title.format(new=case.new)}
        if "failed" not in result and case.kind != "throughput":
            result["flops"] = flops(case, STEPS, result, *self.sizes)
        return result

    def peer(self, case: Case) -> dict:
        if reason := why_no_peer(case.kind):
            return {"summary": reason}
        job = self.job(case) | {"side": "peer"}
        result = self.side(job)
        while "out of memory" in result.get("output", "") and job.get("micro", 0) > 1:
            job["micro"] //= 2
            result = self.side(job)
        if case.kind == "sample":
            name = "`generate`"
        elif case.kind == "throughput":
            name = f"vLLM {importlib.metadata.version('vllm')}"
        else:
            name = f"TRL {importlib.metadata.version('trl')}, micro-batch {job['micro']}"
        return result | {"name": name, "title": case.title.format(new=case.new)}

    def test(self, name: str) -> dict:
        workers = ["--numprocesses=4"] if importlib.util.find_spec("xdist") and os.cpu_count() >= 8 else []
        status, output = self.run("-m", "pytest", "-q", "--tb=short", "-m", "not real_model", *workers, *TESTS[name])
        return {"summary": output.splitlines()[-1]} if status == 0 else failure(status, output)

    def tune(self) -> dict:
        assert self.sizes
        overrides = [
            f"model.name={self.scratch / 'model'}",
            f"data.path={self.rows(64)}",
            f"model.precision={self.precision}",
        ]
        overrides += [f"data.{key}=null" for key in ("subset", "eval_split", "eval_limit", "prompt_template")]
        overrides += ["data.as_chat=false", f"rewards.correct.function={ROOT}/scripts/bench/measure.py:scatter"]
        overrides += [f"rollout.max_new_tokens={self.scaled(512)}", f"data.max_length={self.scaled(1024)}"]
        overrides += ["data.overlong=truncate"]
        start = time.monotonic()
        status, output = self.run("-m", "minirl", "tune", "grpo/1.5b-24gb", *overrides)
        if status != 0:
            return failure(status, output)
        return {"summary": f"{time.monotonic() - start:.0f} s, for `{output.splitlines()[-1]}`", "output": output}

    def part(self, name: str) -> dict:
        start = time.monotonic()
        self.deadline = start + self.seconds
        if case := CASES.get(name.removesuffix("-peer")):
            case = replace(case, new=self.scaled(case.new))
            result = self.ours(case) if name in CASES else self.peer(case)
        else:
            result = self.test(name) if name in TESTS else self.tune()
        return result | {"part_seconds": time.monotonic() - start}

    def setup(self) -> dict:
        versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")]
        python = f"Python {sys.version.split()[0]}"
        return {
            "card": torch.cuda.get_device_name(),
            "shape": self.shape,
            "precision": self.precision,
            "versions": ", ".join([python, *versions]),
        }

    def peak(self) -> float:
        self.deadline = time.monotonic() + 60
        result = self.side({"kind": "peak", "side": "ours", "size": self.scaled(8192)})
        if "failed" in result:
            sys.exit(f"the card cannot multiply two matrices:\n{result['output']}")
        return max(result["rates"].values())


def failure(status: int | None, output: str) -> dict:
    last = output.strip().splitlines()[-1][:200] if output.strip() else f"status {status}"
    return {
        "failed": "stopped at the time limit. Run it again, or raise --seconds" if status is None else last,
        "output": output[-8000:],
    }


def why_no_peer(kind: str) -> str | None:
    if kind == "sample":
        return None
    if kind == "throughput":
        return None if importlib.util.find_spec("vllm") else "vLLM is not installed"
    spec = importlib.util.find_spec("trl")
    if spec is None:
        return "TRL is not installed"
    if kind == "ppo" and not (Path(spec.origin).parent / "experimental/ppo").is_dir():
        return f"TRL {importlib.metadata.version('trl')} has no PPO"
    return None


def rate(side: dict) -> float:
    """Return the completion tokens per second after the first step. The sides sample different completions."""
    return sum(side["step_tokens"][1:]) / sum(side["step_seconds"][1:])


def report(results: dict) -> Iterator[str]:
    setup = results["setup"]
    parts = results["parts"]
    yield f"{setup['shape']} in {setup['precision']} on {setup['card']}; {setup['versions']}."
    yield f"Matmul peak: {results['peak'] / 1e12:,.1f} TFLOP/s."
    if setup["card"] == "stand-in":
        yield "\n**This is a rehearsal on the stand-in device. Its times say nothing about a card.**"
    yield (
        "\n| Work | Side | Start-up, s | Step, s | Tokens/s | Speed | Peak memory, GB | Of peak |\n" + "|---" * 8 + "|"
    )
    notes = []
    for name in sorted(parts.keys() & PARTS, key=PARTS.index):
        part = parts[name]
        if "step_seconds" not in part:
            notes.append(f"- {name}: {part.get('summary') or 'FAILED: ' + part['failed']}")
            continue
        ours = parts.get(name.removesuffix("-peer"), {})
        peer = parts.get(f"{name}-peer", {})
        later = part["step_seconds"][1:]
        cells = [
            part["title"],
            part.get("name", "minirl"),
            f"{part['seconds'] - sum(later):.1f}",
            f"{sum(later) / len(later):.2f}",
            f"{rate(part):,.0f}",
            f"{rate(part) / rate(peer):.2f}x" if "step_seconds" in peer else "",
            f"{part['bytes'] / 1e9:.2f}" if part["bytes"] else "",
            f"{ours['flops'] / ours['tokens'] * rate(part) / results['peak']:.1%}" if "flops" in ours else "",
        ]
        yield f"| {' | '.join(cells)} |"
        notes += [f"- {name}, {model}: {', '.join(paths)}" for model, paths in part.get("paths", {}).items()]
        notes += [f"- {name}, {line}" for line in part["fallbacks"]]
    yield "\n" + "\n".join(notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    add("--shape", choices=[*real_shapes.SHAPES, "tiny"], help="default: Qwen2.5-1.5B above 60 GB, and else 0.5B")
    add("--seconds", type=int, default=520, help="the most that a part may take (default: %(default)s)")
    add("--out", type=Path, default=Path("runs/bench-gpu"), help="a folder for report.md and report.json")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. The parts are {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To rehearse: python -m tests.stand_in scripts/bench/gpu.py")
    args.shape = args.shape or ("tiny" if stand_in.ACTIVE else None)
    transformers.logging.disable_progress_bar()
    saved = args.out / "report.json"
    names = args.parts or PARTS
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        results = json.loads(saved.read_text()) if saved.exists() else {"setup": bench.setup(), "parts": {}}
        if results["setup"] != bench.setup():
            parser.error(f"{saved} is from another card, shape or version. Name another folder with --out")
        results["peak"] = results.get("peak") or bench.peak()
        for name in names:
            say(f"{name}...")
            results["parts"][name] = bench.part(name)
            saved.write_text(json.dumps(results, indent=1))
            (args.out / "report.md").write_text("\n".join(report(results)) + "\n")
    print("\n".join(report(results)), f"\nAs JSON, with the output of what failed: {saved}", sep="\n")
    sys.exit(any("failed" in results["parts"][name] for name in names if not name.endswith("-peer")))


if __name__ == "__main__":
    main()
