"""The command line. Each command imports what it needs when it is called, so that the quick ones stay quick."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from minirl import __version__, console
from minirl.errors import InputError, Interrupted, MinirlError
from minirl.paths import shipped_config, shipped_configs


def _run(args: argparse.Namespace) -> None:
    """train, or continue a run"""
    from minirl import config, launch, runtime

    runtime.keep_freed_memory()
    launch.train(config.load(args.config, args.overrides))


def _check(args: argparse.Namespace) -> None:
    """validate a config and its data, and show what would be trained on"""
    from minirl import config, context, rewards
    from minirl.best import Best
    from minirl.commands.check import check
    from minirl.optimizer import optimizer_class

    job = config.load(args.config, args.overrides)
    settings, reserve = job.config, job.config.rollout.max_new_tokens
    optimizer_class(settings.optimizer.name)
    tokenizer, length = context.tokenizer_and_length(settings)
    rows, held_out = check(settings.data, job.rows, tokenizer, max_length=length, reserve=reserve, seed=settings.seed)
    Best(settings.eval, held_out.fingerprint if held_out else None)
    for name, reward in settings.rewards.items():
        if reward.function:
            rewards.FunctionReward(reward.function, f"rewards.{name}.function", rows)


def _tune(args: argparse.Namespace) -> None:
    """measure batch sizes; the last line is the overrides to use"""
    from minirl import config
    from minirl.commands.tune import tune

    tune(config.load(args.config, args.overrides), args.memory_limit)


def _generate(args: argparse.Namespace) -> None:
    """sample from a model; for a run, before and after side by side"""
    from minirl.commands.generate import generate

    options = {name: getattr(args, name) for name in ("chat", "max_new_tokens", "temperature", "seed", "device")}
    generate(args.model, args.prompts, trust_remote_code=args.trust_remote_code, **options)


def _report(args: argparse.Namespace) -> None:
    """draw one or several runs on one offline HTML page"""
    from minirl.report import write_report

    out = args.out or args.runs[0] / "report.html"
    write_report(args.runs, out)
    console.show(str(out))


def _export(args: argparse.Namespace) -> None:
    """write a run's model as a standalone Hugging Face folder, adapters merged"""
    from minirl.commands.export import export

    export(args.run, args.destination, trust_remote_code=args.trust_remote_code)
    console.show(str(args.destination))


def _ls(args: argparse.Namespace) -> None:
    """list the shipped configs"""
    for name, path in shipped_configs().items():
        console.show(f"{name:22}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


def _cp(args: argparse.Namespace) -> None:
    """copy a shipped config out, to edit it"""
    if (source := shipped_config(args.name)) is None:
        raise InputError(f"there is no shipped config {args.name}. `minirl ls` lists them")
    target = Path(args.path or ".")
    if target.is_dir() or args.path.endswith(("/", os.sep)):
        target /= f"{source.parent.name}-{source.name}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    console.show(str(target))


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="minirl", description="Align language models on one device.")
    top.add_argument("--version", action="version", version=f"minirl {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], None], *, config: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(action.__name__.lstrip("_"), help=action.__doc__, description=action.__doc__)
        sub.set_defaults(action=action)
        if config:
            sub.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped name such as ppo/sentiment")
            sub.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in optimizer.lr=1e-5")
        return sub

    command(_run, config=True)
    command(_check, config=True)
    tune = command(_tune, config=True)
    tune.add_argument("--memory-limit", metavar="SIZE", help="as in 24GB. Default: what is free on the device")

    generate = command(_generate)
    generate.add_argument("model", metavar="MODEL_OR_RUN")
    generate.add_argument("prompts", metavar="PROMPT", nargs="+")
    generate.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template. Default: as the run's data did, or if the model has one",
    )
    generate.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    generate.add_argument("--temperature", type=float, default=0.7, metavar="T", help="default: 0.7. 0 is greedy")
    generate.add_argument("--seed", type=int, default=0, metavar="N")
    generate.add_argument("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto")

    report = command(_report)
    report.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    report.add_argument("--out", type=Path, metavar="FILE", help="default: report.html in the first run")

    export = command(_export)
    export.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or one of its checkpoints")
    export.add_argument("destination", metavar="DEST", type=Path, help="a new folder")
    for sub in generate, export:
        sub.add_argument("--trust-remote-code", action="store_true", help="allow a model's own Python code")

    command(_ls)
    cp = command(_cp)
    cp.add_argument("name", metavar="NAME")
    cp.add_argument("path", metavar="PATH", nargs="?", default="", help="a new file, or a folder")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    top = parser()
    args, extra = top.parse_known_args(argv)
    if extra and not hasattr(args, "overrides"):
        top.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:  # overrides that follow a flag
        args.overrides += extra
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample must not crash a terminal that lacks its characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.action(args)
    except MinirlError as error:
        console.fail(str(error) if isinstance(error, Interrupted) else f"error: {error}")
        return error.status
    except KeyboardInterrupt:
        console.fail("stopped at once. The same command continues from the last checkpoint")
        return 128 + signal.SIGINT
    return 0
