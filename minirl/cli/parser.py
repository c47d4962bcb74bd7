"""The commands and their arguments. A command NAME is run by `main(args)` in `minirl/cli/NAME.py`."""

import argparse
from pathlib import Path

from minirl import __version__


class Unset(int):
    """A flag's default, which a command can tell from the same number typed out."""


def make_parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="minirl", description="Align language models on one device.")
    top.add_argument("--version", action="version", version=f"minirl {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, config: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=name)
        if config:
            sub.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped name such as ppo/sentiment")
            sub.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in optimizer.lr=1e-5")
        return sub

    command("run", "train, or continue a run", config=True)
    check = command("check", "validate a config and its data, and show what would be trained on", config=True)
    check.add_argument("--sample", action="store_true", help="also load the model, and try the rewards on its samples")
    tune = command("tune", "measure batch sizes; the last line is the overrides to use", config=True)
    tune.add_argument("--memory-limit", metavar="SIZE", help="as in 24GB. Default: what is free on the device")

    evaluate = command("eval", "compare a run's trained model with its starting one, or rank several runs")
    evaluate.add_argument(
        "words", metavar="RUN_OR_CONFIG", nargs="+", help="then any further runs, and any overrides as key=value"
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON list of records")

    generate = command("generate", "chat with a model, or complete prompts: side by side, or into a file")
    generate.add_argument("model", metavar="MODEL_OR_RUN")
    generate.add_argument(
        "prompts", metavar="PROMPT", nargs="*", default=[], help="none starts a chat. With --prompts: KEY=VALUE"
    )
    generate.add_argument("--prompts", dest="file", metavar="FILE", help="data to complete, as JSON Lines")
    generate.add_argument(
        "--rewards",
        action="store_true",
        help="with --prompts: run the code of the run's rewards, tools and environment",
    )
    generate.add_argument("-n", dest="count", type=int, default=1, metavar="N", help="completions of each prompt")
    generate.add_argument("--out", type=Path, metavar="FILE.jsonl", help="a new file. Default: standard output")
    generate.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template. Default: as the run's data did, or if the model has one",
    )
    generate.add_argument(
        "--max-new-tokens",
        type=int,
        default=Unset(64),
        metavar="N",
        help="default: 64 side by side, else the run's or 512",
    )
    generate.add_argument("--temperature", type=float, default=0.7, metavar="T", help="default: 0.7. 0 is greedy")
    generate.add_argument("--seed", type=int, default=0, metavar="N")
    generate.add_argument("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto")

    report = command("report", "draw one or several runs on one offline HTML page")
    report.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    report.add_argument("--out", type=Path, metavar="FILE", help="default: report.html in the first run")

    export = command("export", "write a run's model as a standalone Hugging Face folder, adapters merged")
    export.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or one of its checkpoints")
    export.add_argument("destination", metavar="DEST", type=Path, help="a new folder")
    export.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="of the weights. Default: as they were saved")
    export.add_argument("--push", metavar="OWNER/NAME", help="upload it to this repository on the hub")
    export.add_argument("--public", action="store_true", help="make a new repository public. Default: private")
    for sub in generate, export:
        sub.add_argument("--base", metavar="PATH", help="where the model that the run started from is now")
    for sub in evaluate, generate, export:
        sub.add_argument("--trust-remote-code", action="store_true", help="allow a model's own Python code")

    command("ls", "list the shipped configs")
    cp = command("cp", "copy a shipped config out, to edit it")
    cp.add_argument("name", metavar="NAME")
    cp.add_argument("path", metavar="PATH", nargs="?", default="", help="a new file, or a folder")
    return top
