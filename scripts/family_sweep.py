"""Check that every text and image-text family in transformers either trains or is refused by `minirl check`.

    .venv/bin/python scripts/family_sweep.py [FAMILY ...] [--models DIR] [--jobs N]

A tiny model of each family is trained, resumed and exported, in full and with LoRA, and the results are compared with
those of plain transformers and peft. Each family runs in a fork of this process, so that its time does not go to
imports and its crash ends nothing else.
"""

import argparse
import collections
import contextlib
import gc
import io
import json
import math
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import transformers
from safetensors import safe_open

import minirl
from minirl import cli
from minirl.models.quantization import import_bitsandbytes
from minirl.models.source import without_hub_kernels
from scripts.tiny_families import FAMILIES, auto_class, save_tiny
from tests import toys

TRAINS, IN_FULL, REFUSED, NOT_BUILT, FAILED = "trains", "LoRA refused", "refused", "not built tiny", "FAILED"
TOLERANCE = 1e-4
SECONDS = 120
ROWS = [
    {"prompt": "Colour of the sky now:", "completion": " it is blue and red"},
    {"prompt": "Hello", "completion": " to you"},
    {"prompt": "Is it good?", "completion": " yes, it is good and you know it"},
]
NOT_TEXT = re.compile("vision|visual|image|audio|projector|connector")


class Verdict(Exception):
    """Ends a family's trial. Its arguments are the outcome and the cause."""


@contextlib.contextmanager
def stage(name: str, outcome: str = FAILED) -> Iterator[None]:
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        traceback.print_exc()
        raise Verdict(outcome, f"{name}: {describe(error)}") from error


def describe(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {text[:240]} ({Path(where.filename).name}:{where.lineno})"


def command(*arguments: object) -> tuple[int, str]:
    """A command's exit status and its error message."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main([str(argument) for argument in arguments])
    return status, errors.getvalue().split("error: ", 1)[-1].strip().partition("\n")[0]


def load(family: str, folder: Path) -> torch.nn.Module:
    with without_hub_kernels():
        model, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], f"it loads without {min(report['missing_keys'])}"
    return model.eval()


@torch.no_grad()
def own_logprobs(model: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase) -> torch.Tensor:
    """Of every completion's tokens, by the model's own forward on one row at a time."""
    found = []
    for row in ROWS:
        prompt, completion = (tokenizer.encode(row[key], add_special_tokens=False) for key in ("prompt", "completion"))
        completion.append(tokenizer.eos_token_id)
        logits = model(input_ids=torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        found.append(logits.double().log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(found)


def assert_loss(logged: float, logprobs: torch.Tensor) -> None:
    own = -logprobs.mean().item()
    assert math.isclose(logged, own, rel_tol=TOLERANCE), f"minirl's loss is {logged:.6f}, and the model's own {own:.6f}"


def on_disk(folder: Path) -> set[str]:
    """A checkpoint's class and its tensors' names."""
    names = set(json.loads((folder / "config.json").read_text())["architectures"])
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


def train(family: str, start: Path, config: Path, before: torch.Tensor, *, rank: int) -> None:
    import peft

    name = "lora" if rank else "full"
    run, export, adapter = (config.with_name(f"{name}-{part}") for part in ("run", "export", "adapter"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)

    def run_to(steps: int, *overrides: str) -> dict[str, float]:
        result = minirl.run(
            config, [f"output_dir={run}", f"model.lora.rank={rank}", f"train.steps={steps}", *overrides]
        )
        assert result.step == steps, f"it ended at step {result.step}"
        return result.metrics

    with stage(f"{name}, step 1"):
        assert_loss(run_to(1, f"eval.samples={0 if rank else 1}")["loss"], before)
    with stage(f"{name}, resume"):
        loss = run_to(2)["eval/loss"]
    with stage(f"{name}, export"):
        status, message = command("export", run, export)
        assert status == 0, message
        lost, new = on_disk(start) - on_disk(export), on_disk(export) - on_disk(start)
        assert not lost and not new, f"it lacks {sorted(lost)[:2]} and adds {sorted(new)[:2]}"
    with stage(f"{name}, reload"):
        model, trained = load(family, start), load(family, export)
        for key, weight in trained.named_parameters():
            assert not NOT_TEXT.search(key) or weight.equal(model.get_parameter(key)), f"{key} has changed"
        after = own_logprobs(trained, tokenizer)
        assert_loss(loss, after)
        assert not math.isclose(after.mean(), before.mean(), rel_tol=2 * TOLERANCE), "training changed nothing"
    if not rank:
        return
    with stage("lora, adapter into peft"):
        adapted = peft.PeftModel.from_pretrained(model, run / "policy")
        torch.testing.assert_close(own_logprobs(adapted, tokenizer), after, rtol=TOLERANCE, atol=TOLERANCE)
    with stage("lora, adapter from peft"):
        adapted.save_pretrained(adapter)
        assert_loss(run_to(1, f"model.name={adapter}", f"output_dir={adapter}-run")["loss"], after)


def trial(family: str, models: Path, scratch: Path) -> None:
    """Returns if the family trains, and else raises its `Verdict`."""
    start = models / family
    if not start.exists():
        with stage("build", NOT_BUILT):
            save_tiny(family, scratch / "model")
        shutil.move(scratch / "model", start)
    with stage("load", NOT_BUILT):
        model, tokenizer = load(family, start), transformers.AutoTokenizer.from_pretrained(start)
    try:
        before, fault = own_logprobs(model, tokenizer), None
    except Exception as error:
        before, fault = None, describe(error)
        if isinstance(error, RuntimeError | IndexError):  # sizes that do not fit each other, and no missing input
            raise Verdict(NOT_BUILT, f"forward: {fault}") from error

    rows, config = str(toys.write_rows(scratch / "rows.jsonl", ROWS)), scratch / "sft.yaml"
    settings = {
        "recipe": "sft",
        "device": "cpu",
        "model": {"name": str(start), "lora": {"alpha": None}},  # a scale of 2, which suits the rate
        "data": {"path": rows, "eval_path": rows, "max_length": 48, "shuffle": False},
        "train": {"batch_size": len(ROWS)},
        "optimizer": {"lr": 0.003, "weight_decay": 0.1},
        "eval": {"samples": 0},
    }
    config.write_text(json.dumps(settings))
    for rank in 0, 2:
        with stage("check"):
            status, message = command("check", config, f"model.lora.rank={rank}")
            if status == 2:
                assert command("run", config, f"model.lora.rank={rank}", f"output_dir={scratch}/run")[0] == 2, message
                raise Verdict(IN_FULL if rank else REFUSED, message.replace(str(start), "MODEL"))
            assert status == 0, message
        if fault:
            raise Verdict(FAILED, f"check: it passes, and the model's own forward fails with {fault}")
        train(family, start, config, before, rank=rank)


def child(family: str, models: Path, scratch: Path, pipe: Connection, *, verbose: bool) -> None:
    signal.alarm(SECONDS)
    scratch.mkdir()
    os.environ["MINIRL_CACHE"] = str(scratch / "cache")
    if not verbose:
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        with toys.without_report():
            trial(family, models, scratch)
        pipe.send((TRAINS, ""))
    except Verdict as verdict:
        pipe.send(verdict.args)


def sweep(args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str, str, float]]:
    """Each family as it ends, with its outcome, the cause and the seconds taken."""
    models = (args.models or scratch / "models").resolve()
    models.mkdir(parents=True, exist_ok=True)
    waiting, running, context = list(args.families or FAMILIES), {}, multiprocessing.get_context("fork")
    while waiting or running:
        while waiting and len(running) < args.jobs:
            family, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
            arguments = family, models, scratch / family, theirs
            process = context.Process(target=child, args=arguments, kwargs={"verbose": args.verbose})
            process.start()
            theirs.close()
            running[ours] = family, process, time.monotonic()
        for pipe in wait(list(running)):
            family, process, began = running.pop(pipe)
            process.join()
            try:
                outcome, cause = pipe.recv()
            except EOFError:
                late = process.exitcode == -signal.SIGALRM
                outcome, cause = FAILED, f"over {SECONDS} s" if late else f"ended with status {process.exitcode}"
            shutil.rmtree(scratch / family)
            yield family, outcome, cause, time.monotonic() - began


def warm_up() -> None:
    """Import here what each child would import again."""
    import_bitsandbytes()
    import datasets  # noqa: F401
    import peft  # noqa: F401

    assert minirl.run and transformers.AutoTokenizer
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("families", metavar="FAMILY", nargs="*", help="a model_type. Default: all")
    parser.add_argument("--models", metavar="DIR", type=Path, help="keep the tiny checkpoints here, and reuse them")
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="how many families to try at once")
    parser.add_argument("--verbose", action="store_true", help="show the runs' output and tracebacks")
    args = parser.parse_args()
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"transformers has no text or image-text family named {min(unknown)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    warm_up()

    outcomes, refusals = collections.defaultdict(list), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for family, outcome, cause, seconds in sweep(args, Path(scratch)):
            print(f"{family:<28}{seconds:5.1f} s  {outcome:<16}{cause}".rstrip(), flush=True)
            outcomes[outcome].append(family)
            if outcome == REFUSED:
                refusals[re.sub(rf"\b{family}\b", "FAMILY", cause)].append(family)
    print(f"\n{TRAINS}: {len(outcomes[TRAINS])}\n{REFUSED}: {len(outcomes[REFUSED])}")
    for cause, families in sorted(refusals.items(), key=lambda item: -len(item[1])):
        print(f"  {len(families)}: {cause}\n    {' '.join(families)}")
    for outcome in IN_FULL, NOT_BUILT, FAILED:
        print(f"{outcome}: {len(outcomes[outcome])}\n    {' '.join(outcomes[outcome])}".rstrip())
    return 1 if outcomes[FAILED] else 0


if __name__ == "__main__":
    sys.exit(main())
