"""`minirl generate`: a chat, a file of completions, or a run's model before and after its training, side by side."""

import argparse
import contextlib

from rich.table import Table

from minirl import console, seeds
from minirl.cli import chat, completions_file
from minirl.cli.speaker import Speaker
from minirl.engine.sampling import uniforms
from minirl.errors import InputError
from minirl.rollout.completer import Completer
from minirl.runs.trained_model import start_of
from minirl.runtime import tune_allocators


def main(args: argparse.Namespace) -> None:
    if args.max_new_tokens < 1 or not args.temperature >= 0 or not 0 <= args.seed < 2**32:
        raise InputError("--max-new-tokens must be at least 1, --temperature at least 0, and --seed from 0 to 2**32")
    for wrong, message in (
        (not 1 <= args.count <= 1024, "-n must be from 1 to 1024"),
        (args.count > 1 and not args.temperature, "-n is above 1, and at --temperature 0 all would be the same"),
        (
            args.file and not all("=" in word for word in args.prompts),
            "give prompts on the command line or in --prompts FILE, but not both",
        ),
        (not (args.prompts or args.file) and (args.out or args.count > 1), "--out and -n need prompts"),
        (args.rewards and not (args.file or args.out), "--rewards needs --prompts FILE or --out"),
        (args.out and args.out.exists(), f"--out: {args.out} exists"),
    ):
        if wrong:
            raise InputError(message)
    tune_allocators()
    with contextlib.ExitStack() as reading:
        speaker = Speaker(args, reading)
        if args.file or args.out:
            completions_file.write(speaker)
        elif args.prompts:
            _side_by_side(speaker)
        else:
            chat.talk(speaker)


def _side_by_side(speaker: Speaker) -> None:
    args, record, sources = speaker.args, speaker.record, {"completion": speaker.source}
    if record:
        try:
            sources = {
                "before": start_of(record, args.trust_remote_code, args.base),
                "after": speaker.source,
            }
        except InputError as error:
            if args.base:
                raise
            console.warn(f"there is nothing to show from before training. {error}")
    prompts = [prompt for prompt in args.prompts for _ in range(args.count)]
    examples, new_tokens = list(map(speaker.example, prompts)), int(args.max_new_tokens)
    if max(len(example.prompt) for example in examples) + new_tokens > speaker.context:
        raise InputError(f"the prompt and --max-new-tokens are more than the model's {speaker.context} tokens")
    draws, columns = uniforms(len(prompts), new_tokens, seeds.generator(args.seed)), []
    for source in sources.values():
        engine = speaker.engine(source, max(id for example in examples for id in example.prompt))
        completions, requests = Completer(engine, speaker.sampling(new_tokens))(examples, draws)
        columns.append(
            [c.text.rstrip() + " [cut off]" * (not r.stopped) for c, r in zip(completions, requests, strict=True)]
        )
        del engine  # one model at a time

    table = Table("prompt", *sources, show_lines=True, expand=True)
    for column in table.columns:
        column.ratio, column.overflow = 1, "fold"
    for row in zip(prompts, *columns, strict=True):
        table.add_row(*(console.plain(text.strip()) for text in row))
    console.out.print(table)
