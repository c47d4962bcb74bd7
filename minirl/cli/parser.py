"""The commands and their arguments. Each names the function in `minirl.cli` that carries it out."""

import argparse
from pathlib import Path

from minirl import __version__


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minirl", description="Post-train language models on one device.")
    parser.add_argument("--version", action="version", version=f"minirl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=name, function=function)
        return sub

    run = command("run", "commands:run", "train, or continue a run")
    _add_config(run)

    check = command("check", "check:main", "validate a config and its data, and show what would be trained on")
    _add_config(check)
    check.add_argument("--sample", action="store_true", help="also load the model, and try the rewards on its samples")

    tune = command("tune", "tune:main", "measure batch sizes; the last line is the overrides to use")
    _add_config(tune)
    tune.add_argument("--memory-limit", metavar="SIZE", help="as in 24GB. Default: what is free on the device")

    summary = "compare a run's trained model with its starting one, or rank several runs"
    evaluate = command("eval", "commands:evaluate", summary)
    evaluate.add_argument(
        "words", metavar="RUN_OR_CONFIG", nargs="+", help="then any further runs, and any overrides as key=value"
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON list of records")

    summary = "chat with a model, or complete prompts: side by side, or into a file"
    generate = command("generate", "generate:main", summary)
    _add_generate_arguments(generate)

    serve = command("serve", "serve:main", "serve a model through an OpenAI-compatible endpoint")
    serve.add_argument("model", metavar="RUN_OR_MODEL")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000. 0 takes any that is free")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1. Any but loopback needs a key")
    serve.add_argument("--api-key", metavar="KEY", help="the key that requests must have. Default: none")
    serve.set_defaults(chat=None, temperature=None, max_new_tokens=None, images=[])  # the model and the requests decide

    report = command("report", "commands:report", "draw one or several runs on one offline HTML page")
    report.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    report.add_argument("--out", type=Path, metavar="FILE", help="default: report.html in the first run")

    summary = "write a run's model as a standalone Hugging Face folder, adapters merged"
    export = command("export", "export:main", summary)
    export.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or one of its checkpoints")
    export.add_argument("destination", metavar="DEST", type=Path, help="a new folder")
    export.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="of the weights. Default: as they were saved")
    export.add_argument("--push", metavar="OWNER/NAME", help="upload it to this repository on the hub")
    export.add_argument("--public", action="store_true", help="make a new repository public. Default: private")

    for sub in generate, serve:
        sub.add_argument("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto")
    for sub in generate, serve, export:
        sub.add_argument("--base", metavar="PATH", help="where the model that the run started from is now")
    for sub in evaluate, generate, serve, export:
        sub.add_argument("--trust-remote-code", action="store_true", help="allow a model's own Python code")

    command("ls", "commands:ls", "list the shipped configs")
    cp = command("cp", "commands:cp", "copy a shipped config out, to edit it")
    cp.add_argument("name", metavar="NAME")
    cp.add_argument("path", metavar="PATH", nargs="?", default="", help="a new file, or a folder")
    return parser


def _add_config(command: argparse.ArgumentParser) -> None:
    command.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped name such as ppo/sentiment")
    command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="as in optimizer.lr=1e-5")


def _add_generate_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL_OR_RUN")
    add("words", metavar="PROMPT", nargs="*", default=[], help="none starts a chat. With --prompts: KEY=VALUE")
    add("--prompts", dest="file", metavar="FILE", help="data to complete, as JSON Lines")
    add("--image", dest="images", action="append", default=[], metavar="FILE", help="to ask about. It may be repeated")
    add("--tools", action="store_true", help="run the code of the run's tools, environment or agent")
    add("--rewards", action="store_true", help="with --prompts: as --tools, and also run the code of its rewards")
    add("-n", dest="count", type=int, default=1, metavar="N", help="completions of each prompt")
    add("--out", type=Path, metavar="FILE.jsonl", help="a new file. Default: standard output")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template. Default: as the run's data did, or if the model has one",
    )
    add("--max-new-tokens", type=int, metavar="N", help="default: 64 side by side, else the run's or 512")
    add("--temperature", type=float, default=0.7, metavar="T", help="default: 0.7. 0 is greedy")
    add("--seed", type=int, default=0, metavar="N")
