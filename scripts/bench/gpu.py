"""Everything that minirl has to show on a CUDA card, with no network and no data: python scripts/bench/gpu.py [PART...]

Each part ends within 8 minutes, and a side that would take longer is stopped and reported. Results are kept in --out,
so parts can be run one at a time, and the report covers all that are there. The models have random weights in real
shapes. A step's time is the mean of all but the first, whose time is listed under start-up with loading left out.
"Of peak" is the products that the work cannot do without, over the time, as a share of the rate of one large product.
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
from against_trl import CACHES, Case, as_lines, flops, say, weight_counts  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # noqa: E402

from tests import real_shapes, stand_in, toys  # noqa: E402

PART_SECONDS = 460
STEPS, PROMPT, END = 3, 256, 0  # the longest prompt, and the end token's id
CASES = {
    "dpo": Case("DPO, 32 pairs, replies of up to {new} tokens", "dpo", 32, micro=8, new=768),
    "ppo": Case("PPO with four models, 32 prompts, up to {new} new", "ppo", 32, micro=8, new=512),
    "grpo": Case("GRPO, 8 prompts x 8, up to {new} new", "grpo", 8, micro=16, new=1024, group=8),
    "sample": Case("Sampling, 64 prompts, up to {new} new", "sample", 64, new=1024),
}
_CONFIGS = "tests/cuda/test_configs.py"
TESTS = {
    "tests": ["tests/cuda/test_training.py", "tests/cuda/test_sampling.py"],
    "offline-configs": [_CONFIGS, "-k", "dpo or kto"],
    "online-configs": [_CONFIGS, "-k", "ppo or grpo"],
}
PARTS = [*TESTS, *CASES, "tune"]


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
    """A tokenizer and its words, which take nearly all ids and one token each, so that text keeps its length.

    It is a byte-level BPE, since transformers rebuilds the tokenizer of a Qwen model as one whatever its file says.
    """
    letters, space = string.ascii_lowercase, "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    pieces = ["<|endoftext|>", "<pad>", space, *letters]
    spellings = ("".join(word) for length in itertools.count(1) for word in itertools.product(letters, repeat=length))
    words = [space + word for word in itertools.islice(spellings, size - len(pieces))]
    vocab = {piece: n for n, piece in enumerate(pieces + words)}
    backend = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=pieces[END], pad_token="<pad>")
    return tokenizer, [word.replace(space, " ") for word in words]


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.scratch, self.tiny = scratch, args.shape == "tiny"
        large = torch.cuda.get_device_properties(0).total_memory > 60e9
        self.shape = args.shape or ("Qwen2.5-1.5B" if large else "Qwen2.5-0.5B")
        self.precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16-mixed"
        self.deadline = 0.0

    def scaled(self, tokens: int) -> int:
        return tokens // 32 if self.tiny else tokens

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """Writes the policy and the reward model."""
        torch.manual_seed(0)
        if self.tiny:
            config = toys.make_model("qwen2", initializer_range=0.02).config
        else:
            config = real_shapes.shape_config(self.shape)
        config.bos_token_id, config.eos_token_id, config.pad_token_id = None, END, 1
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
        draw, path = random.Random(0), self.scratch / "rows.jsonl"

        def words(most: int) -> str:
            return "".join(draw.choice(self.words) for _ in range(draw.randint(1 + most // 8, most)))

        replies = ("chosen", "rejected") if reply else ()
        rows = [{"prompt": words(self.scaled(PROMPT))} | {k: words(reply - 1) for k in replies} for _ in range(count)]
        path.write_text(as_lines(rows))
        return path

    def run(self, *arguments, share: float = 1.0) -> tuple[int | None, str]:
        """Python, with `share` of the part's time left. Gives its status, None if it was stopped, and its output."""
        env = os.environ | {name: str(self.scratch / name) for name in CACHES}
        env |= {
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join([*filter(None, [env.get("PYTHONPATH")]), str(ROOT)]),
        }
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL would take them all
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env, **options) as process:
            try:
                output = process.communicate(timeout=max(1, share * (self.deadline - time.monotonic())))[0]
                return process.returncode, output
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return None, process.communicate()[0]
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def side(self, job: dict, share: float = 1.0) -> dict:
        path = self.scratch / "job.json"
        common = {"device": "cuda", "precision": self.precision, "scratch": str(self.scratch / "run")}
        path.write_text(json.dumps(job | common))
        status, output = self.run(ROOT / "scripts/bench/measure.py", path, share=share)
        if status != 0:
            return failure(status, output)
        reasons = [line.replace(f"{self.scratch}/", "") for line in output.splitlines() if ": using " in line]
        return json.loads(path.with_suffix(".out").read_text()) | {"fallbacks": reasons}

    def compare(self, name: str) -> dict:
        sizes, case = self.sizes, replace(CASES[name], new=self.scaled(CASES[name].new))
        sampling, offline = case.kind == "sample", case.kind == "dpo"
        rows = self.rows(case.batch * (1 if sampling else STEPS), case.new * offline)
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
        job |= {"checkpointing": True, "overrides": ["model.compile=true"]}
        result = {"title": case.title.format(new=case.new), "ours": self.side(job | {"side": "ours"}, share=0.6)}
        if "failed" not in result["ours"]:
            result["ours"]["flops"] = flops(case, STEPS, result["ours"], *sizes)
        if reason := why_no_peer(case.kind):
            return result | {"peer": {"absent": reason}}
        while "out of memory" in (peer := self.side(job | {"side": "peer"})).get("output", "") and job["micro"] > 1:
            job["micro"] //= 2
        who = "`generate`" if sampling else f"TRL {importlib.metadata.version('trl')}, micro-batch {job['micro']}"
        return result | {"peer": peer | {"name": who}}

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
        start = time.monotonic()
        status, output = self.run("-m", "minirl", "tune", "grpo/1.5b-24gb", *overrides)
        if status != 0:
            return failure(status, output)
        return {"summary": f"{time.monotonic() - start:.0f} s, for `{output.splitlines()[-1]}`", "output": output}

    def part(self, name: str) -> dict:
        start = time.monotonic()
        self.deadline = start + PART_SECONDS
        result = self.test(name) if name in TESTS else self.tune() if name == "tune" else self.compare(name)
        return result | {"part_seconds": time.monotonic() - start}

    def setup(self) -> dict:
        versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")]
        python = f"Python {sys.version.split()[0]}"
        return {"card": torch.cuda.get_device_name(), "shape": self.shape, "precision": self.precision} | {
            "versions": ", ".join([python, *versions])
        }

    def peak(self) -> float:
        self.deadline = time.monotonic() + 60
        result = self.side({"kind": "peak", "side": "ours", "size": self.scaled(8192)})
        if "failed" in result:
            sys.exit(f"the card cannot multiply two matrices:\n{result['output']}")
        return max(result["rates"].values())


def failure(status: int | None, output: str) -> dict:
    last = output.strip().splitlines()[-1][:200] if output.strip() else f"status {status}"
    return {"failed": "stopped at the part's time limit" if status is None else last, "output": output[-8000:]}


def why_no_peer(kind: str) -> str | None:
    if kind == "sample":
        return None
    if (spec := importlib.util.find_spec("trl")) is None:
        return "TRL is not installed"
    if kind == "ppo" and not (Path(spec.origin).parent / "experimental/ppo").is_dir():
        return f"TRL {importlib.metadata.version('trl')} has no PPO"
    return None


def rate(side: dict) -> float:
    """Completion tokens per second after the first step. The sides sample different completions."""
    return sum(side["step_tokens"][1:]) / sum(side["step_seconds"][1:])


def report(results: dict) -> Iterator[str]:
    setup, parts = results["setup"], results["parts"]
    yield f"{setup['shape']} in {setup['precision']} on {setup['card']}; {setup['versions']}."
    yield f"Matmul peak: {results['peak'] / 1e12:,.1f} TFLOP/s."
    if setup["card"] == "stand-in":
        yield "\n**This is a rehearsal on the stand-in device. Its times say nothing about a card.**"
    yield (
        "\n| Work | Side | Start-up, s | Step, s | Tokens/s | Speed | Peak memory, GB | Of peak |\n" + "|---" * 8 + "|"
    )
    notes = []
    for name, part in ((name, parts[name]) for name in PARTS if name in parts):
        if name not in CASES:
            notes.append(f"- {name}: {part.get('summary') or 'FAILED: ' + part['failed']}")
            continue
        ours, peer = part["ours"], part["peer"]
        for who, side in ("minirl", ours), (peer.get("name", "the peer"), peer):
            if "step_seconds" not in side:
                notes.append(f"- {name}, {who}: {side.get('absent') or 'FAILED: ' + side['failed']}")
                continue
            later = side["step_seconds"][1:]
            speed = f"{rate(ours) / rate(peer):.2f}x" if side is ours and "step_seconds" in peer else ""
            share = f"{ours['flops'] / ours['tokens'] * rate(side) / results['peak']:.1%}" if "flops" in ours else ""
            cells = part["title"], who, f"{side['seconds'] - sum(later):.1f}", f"{sum(later) / len(later):.2f}"
            yield f"| {' | '.join(cells)} | {rate(side):,.0f} | {speed} | {side['bytes'] / 1e9:.2f} | {share} |"
        notes += [f"- {name}, {model}: {', '.join(paths)}" for model, paths in ours.get("paths", {}).items()]
        notes += [f"- {name}, {line}" for line in ours.get("fallbacks", ())]
    yield "\n" + "\n".join(notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    add("--shape", choices=[*real_shapes.SHAPES, "tiny"], help="default: Qwen2.5-1.5B above 60 GB, and else 0.5B")
    add("--out", type=Path, default=Path("runs/bench-gpu"), help="a folder for report.md and report.json")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. The parts are {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To rehearse: python -m tests.stand_in scripts/bench/gpu.py")
    args.shape = args.shape or ("tiny" if stand_in.ACTIVE else None)
    transformers.logging.disable_progress_bar()
    saved, names = args.out / "report.json", args.parts or PARTS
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
    sys.exit(any("failed" in results["parts"][name].get("ours", results["parts"][name]) for name in names))


if __name__ == "__main__":
    main()
