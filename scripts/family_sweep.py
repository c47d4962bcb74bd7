"""Check that each text and image-text family of transformers trains, or `minirl check` refuses it.

    .venv/bin/python scripts/family_sweep.py [FAMILY ...] [--models DIR] [--jobs N]

A tiny model of each family is trained, resumed and exported, in full and with LoRA, and the results
are compared with those of plain transformers and peft. Each family runs in a fork of this process,
so that its time does not go to imports and its crash ends nothing else.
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

# The outcomes of a family's trial.
TRAINS = "trains"
LORA_REFUSED = "LoRA refused"
REFUSED = "refused"
NOT_BUILT = "not built tiny"
FAILED = "FAILED"

TOLERANCE = 1e-4
SECONDS = 120  # for each family
ROWS = [
    {"prompt": "Colour of the sky now:", "completion": " it is blue and red"},
    {"prompt": "Hello", "completion": " to you"},
    {"prompt": "Is it good?", "completion": " yes, it is good and you know it"},
]
NOT_TEXT = re.compile("vision|visual|image|audio|projector|connector")


class Verdict(Exception):
    """The end of a family's trial. Its arguments are the outcome and the cause."""


@contextlib.contextmanager
def stage(name: str, outcome: str = FAILED) -> Iterator[None]:
    """Turn any error into a `Verdict` with this `outcome`, whose cause names the stage."""
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        traceback.print_exc()
        raise Verdict(outcome, f"{name}: {describe(error)}") from error


def describe(error: Exception) -> str:
    """Return the error's class, message and place, on one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {text[:240]} ({Path(frame.filename).name}:{frame.lineno})"


def command(*arguments: object) -> tuple[int, str]:
    """Run a command of minirl, and return its exit status and its error message."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main([str(argument) for argument in arguments])
    message = errors.getvalue().split("error: ", 1)[-1].strip()
    return status, message.partition("\n")[0]


def load(family: str, folder: Path) -> torch.nn.Module:
    """Return the model in `folder`, loaded by transformers alone."""
    with without_hub_kernels():
        model, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], f"it loads without {min(report['missing_keys'])}"
    return model.eval()


@torch.no_grad()
def own_logprobs(model: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase) -> torch.Tensor:
    """Return the log-probs of all completions' tokens, by the model's own forward on each row."""
    found = []
    for row in ROWS:
        prompt = tokenizer.encode(row["prompt"], add_special_tokens=False)
        completion = tokenizer.encode(row["completion"], add_special_tokens=False)
        completion.append(tokenizer.eos_token_id)
        output = model(input_ids=torch.tensor([prompt + completion]), use_cache=False)
        logprobs = output.logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
        found.append(logprobs[range(len(completion)), completion])
    return torch.cat(found)


def assert_loss(logged: float, logprobs: torch.Tensor) -> None:
    own = -logprobs.mean().item()
    complaint = f"minirl's loss is {logged:.6f}, and the model's own {own:.6f}"
    assert math.isclose(logged, own, rel_tol=TOLERANCE), complaint


def names_on_disk(folder: Path) -> set[str]:
    """Return the names of a checkpoint's class and of its tensors."""
    names = set(json.loads((folder / "config.json").read_text())["architectures"])
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


def check_training(family: str, start: Path, config: Path, before: torch.Tensor, rank: int) -> None:
    """Train, resume and export the model `start`, whose own log-probs are `before`."""
    import peft

    name = "lora" if rank else "full"
    run = config.with_name(f"{name}-run")
    export = config.with_name(f"{name}-export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)

    def run_to(steps: int, *overrides: str) -> dict[str, float]:
        settings = [f"output_dir={run}", f"model.lora.rank={rank}", f"train.steps={steps}"]
        result = minirl.run(config, [*settings, *overrides])
        assert result.step == steps, f"it ended at step {result.step}"
        return result.metrics

    with stage(f"{name}, step 1"):
        samples = 0 if rank else 1
        assert_loss(run_to(1, f"eval.samples={samples}")["loss"], before)
    with stage(f"{name}, resume"):
        loss = run_to(2)["eval/loss"]
    with stage(f"{name}, export"):
        status, message = command("export", run, export)
        assert status == 0, message
        lost = names_on_disk(start) - names_on_disk(export)
        new = names_on_disk(export) - names_on_disk(start)
        assert not lost and not new, f"it lacks {sorted(lost)[:2]} and adds {sorted(new)[:2]}"
    with stage(f"{name}, reload"):
        model = load(family, start)
        trained = load(family, export)
        for key, weight in trained.named_parameters():
            if NOT_TEXT.search(key):
                assert weight.equal(model.get_parameter(key)), f"{key} has changed"
        after = own_logprobs(trained, tokenizer)
        assert_loss(loss, after)
        unchanged = math.isclose(after.mean(), before.mean(), rel_tol=2 * TOLERANCE)
        assert not unchanged, "training changed nothing"
    if not rank:
        return

    with stage("lora, adapter into peft"):
        adapted = peft.PeftModel.from_pretrained(model, run / "policy")
        by_peft = own_logprobs(adapted, tokenizer)
        torch.testing.assert_close(by_peft, after, rtol=TOLERANCE, atol=TOLERANCE)
    with stage("lora, adapter from peft"):
        adapter = config.with_name("lora-adapter")
        adapted.save_pretrained(adapter)
        metrics = run_to(1, f"model.name={adapter}", f"output_dir={adapter}-run")
        assert_loss(metrics["loss"], after)


def write_config(start: Path, scratch: Path) -> Path:
    """Write the rows and an SFT config for the model `start`, and return the config's path."""
    rows = str(toys.write_rows(scratch / "rows.jsonl", ROWS))
    settings = {
        "recipe": "sft",
        "device": "cpu",
        "model": {"name": str(start), "lora": {"alpha": None}},  # a scale of 2 suits the rate
        "data": {"path": rows, "eval_path": rows, "max_length": 48, "shuffle": False},
        "train": {"batch_size": len(ROWS)},
        "optimizer": {"lr": 0.003, "weight_decay": 0.1},
        "eval": {"samples": 0},
    }
    config = scratch / "sft.yaml"
    config.write_text(json.dumps(settings))
    return config


def trial(family: str, models: Path, scratch: Path) -> None:
    """Return if the family trains, and else raise its `Verdict`."""
    start = models / family
    if not start.exists():
        with stage("build", NOT_BUILT):
            save_tiny(family, scratch / "model")
        shutil.move(scratch / "model", start)
    with stage("load", NOT_BUILT):
        model = load(family, start)
        tokenizer = transformers.AutoTokenizer.from_pretrained(start)

    # A model whose own forward fails on text alone must be refused by `minirl check`.
    before = None
    fault = None
    try:
        before = own_logprobs(model, tokenizer)
    except (RuntimeError, IndexError) as error:  # sizes that do not fit, and no missing input
        raise Verdict(NOT_BUILT, f"forward: {describe(error)}") from error
    except Exception as error:
        fault = describe(error)

    config = write_config(start, scratch)
    for rank in 0, 2:
        setting = f"model.lora.rank={rank}"
        with stage("check"):
            status, message = command("check", config, setting)
            if status == 2:  # then a run must refuse it too
                run_status, _ = command("run", config, setting, f"output_dir={scratch}/run")
                assert run_status == 2, message
                outcome = LORA_REFUSED if rank else REFUSED
                raise Verdict(outcome, message.replace(str(start), "MODEL"))
            assert status == 0, message
        if fault:
            raise Verdict(FAILED, f"check: it passes, and the model's own forward fails with {fault}")
        check_training(family, start, config, before, rank)


def child(family: str, models: Path, scratch: Path, pipe: Connection, verbose: bool) -> None:
    """Try one family in a forked process, and send its outcome and the cause through `pipe`."""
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


def receive(pipe: Connection, process: multiprocessing.Process) -> tuple[str, str]:
    """Return the outcome and the cause of a child that has ended, or of its crash."""
    process.join()
    try:
        return pipe.recv()
    except EOFError:
        if process.exitcode == -signal.SIGALRM:
            return FAILED, f"over {SECONDS} s"
        return FAILED, f"ended with status {process.exitcode}"


def sweep(args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str, str, float]]:
    """Yield each family as it ends, with its outcome, the cause and the seconds taken."""
    models = (args.models or scratch / "models").resolve()
    models.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("fork")
    waiting = list(args.families or FAMILIES)
    running = {}  # by the pipe that each answers through
    while waiting or running:
        while waiting and len(running) < args.jobs:
            family = waiting.pop(0)
            ours, theirs = context.Pipe(duplex=False)
            arguments = family, models, scratch / family, theirs, args.verbose
            process = context.Process(target=child, args=arguments)
            process.start()
            theirs.close()
            running[ours] = family, process, time.monotonic()
        for pipe in wait(list(running)):
            family, process, began = running.pop(pipe)
            outcome, cause = receive(pipe, process)
            shutil.rmtree(scratch / family)
            yield family, outcome, cause, time.monotonic() - began


def warm_up() -> None:
    """Import here what each child would import again."""
    import_bitsandbytes()
    import datasets  # noqa: F401
    import peft  # noqa: F401

    assert minirl.run and transformers.AutoTokenizer  # both are imported when first asked for
    gc.freeze()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("families", metavar="FAMILY", nargs="*", help="a model_type. Default: all")
    add("--models", metavar="DIR", type=Path, help="keep the tiny checkpoints here, and reuse them")
    add("--jobs", metavar="N", type=int, default=1, help="how many families to try at once")
    add("--verbose", action="store_true", help="show the runs' output and tracebacks")
    args = parser.parse_args()
    unknown = set(args.families) - set(FAMILIES)
    if unknown:
        parser.error(f"transformers has no text or image-text family named {min(unknown)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return args


def main() -> int:
    args = parse_arguments()
    warm_up()

    by_outcome = collections.defaultdict(list)
    by_refusal = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for family, outcome, cause, seconds in sweep(args, Path(scratch)):
            print(f"{family:<28}{seconds:5.1f} s  {outcome:<16}{cause}".rstrip(), flush=True)
            by_outcome[outcome].append(family)
            if outcome == REFUSED:
                by_refusal[re.sub(rf"\b{family}\b", "FAMILY", cause)].append(family)

    print(f"\n{TRAINS}: {len(by_outcome[TRAINS])}")
    print(f"{REFUSED}: {len(by_outcome[REFUSED])}")
    for cause, families in sorted(by_refusal.items(), key=lambda item: -len(item[1])):
        print(f"  {len(families)}: {cause}\n    {' '.join(families)}")
    for outcome in LORA_REFUSED, NOT_BUILT, FAILED:
        families = by_outcome[outcome]
        print(f"{outcome}: {len(families)}\n    {' '.join(families)}".rstrip())
    return 1 if by_outcome[FAILED] else 0


if __name__ == "__main__":
    sys.exit(main())
