"""End tiny runs at random moments and in many ways, and check that each still finishes as an undisturbed run does.

    .venv/bin/python scripts/kill_test.py --kills 300

Short of SIGKILL, every step that was logged must also have been saved. Each attempt is a fork of this process, so that
its time goes to the run and not to imports. The report is not drawn, since it would take most of the time.
"""

import argparse
import collections
import contextlib
import itertools
import os
import pty
import random
import resource
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import yaml

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
sys.path.insert(0, str(Path(__file__).parent.parent))

from minirl import cli
from minirl.runs.store import METRICS, RunStore
from minirl.train.signals import ending_signals
from tests import toys

SETTINGS = ["train.steps=7", "checkpoint.every=3", "checkpoint.keep=1", "eval.every=2"]
SETTINGS += ["data.eval_fraction=0.2", "eval.samples=1"]
EPISODES = ["data.as_chat=true", "rollout.environment=tests.rollout.worlds:Counting", "rollout.max_new_tokens=60"]
CASES = {
    "ppo": ("ppo", []),
    "dpo": ("dpo", []),
    "lora": ("kto", ["model.lora.rank=2"]),
    "episodes": ("grpo", EPISODES),
    "distill": ("distill", []),
}
TERMINAL, PIPE, TWICE = "a closed terminal", "Ctrl-C with the reader gone", "Ctrl-C twice"
Way = int | str


def ways() -> Iterator[Way]:
    others = itertools.cycle(ending_signals())
    while True:
        yield from (signal.SIGKILL, next(others), TERMINAL, next(others), PIPE, signal.SIGKILL, next(others), TWICE)


def start(command: list[str], cache: Path, *, terminal: bool) -> tuple[int, int]:
    """The child, and the descriptor from which its output is read."""
    if terminal:
        child, reader = pty.fork()
    else:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.close(reader)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
        os.close(writer)
    if child:
        return child, reader
    status = 1
    try:
        os.environ["MINIRL_CACHE"] = str(cache)
        # The inherited streams remember whether they could seek, which a pipe or a terminal cannot.
        with (
            open(1, "w", closefd=False) as out,
            open(2, "w", buffering=1, closefd=False) as err,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            status = cli.main(command)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def read(reader: int, seconds: float) -> bytes:
    """Until the time is up or the child has ended."""
    said, end = b"", time.monotonic() + seconds
    with contextlib.suppress(OSError):  # a terminal ends with an error
        while select.select([reader], [], [], max(0, end - time.monotonic()))[0] and (more := os.read(reader, 1 << 16)):
            said += more
    return said


def attempt(command: list[str], folder: Path, way: Way | None, after: float) -> bool:
    """Whether the run finished."""
    log = folder / METRICS
    before = log.exists() and log.read_bytes()
    child, reader = start(command, folder.with_suffix(".cache"), terminal=way == TERMINAL)
    said = read(reader, after if way else 600)
    if way in (TERMINAL, PIPE):
        os.close(reader)
    for number in [way] if isinstance(way, int) else [signal.SIGINT] * {PIPE: 1, TWICE: 2}.get(way or "", 0):
        os.kill(child, number)
        time.sleep(0.002)
    if way not in (TERMINAL, PIPE):
        said += read(reader, 600)
        os.close(reader)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    number = way if isinstance(way, int) else signal.SIGHUP if way == TERMINAL else signal.SIGINT
    if status not in ((0, -number, 128 + number) if way else (0,)):
        sys.exit(f"{said.decode(errors='replace')}\nstatus {status} after {way}")
    if way != signal.SIGKILL and log.exists() and log.read_bytes() != before:
        store = RunStore(folder)
        logged = max((line["step"] for line in store.lines(METRICS)), default=0)
        if logged != max(store.checkpoints.steps(), default=0):
            sys.exit(f"{said.decode(errors='replace')}\nstep {logged} was lost after {way}")
    return status == 0


def doing(folder: Path) -> str:
    """What the run was doing, from what it left."""
    for pattern, name in (
        ("checkpoints/.*.partial", "saving a checkpoint"),
        ("checkpoints/.*.removed", "pruning"),
        (".[pv]*.*", "writing the final models"),
        ("run.json", "training or resuming"),
    ):
        if any(folder.glob(pattern)):
            return name
    return "starting"


def assert_alike(folder: Path, calm: Path) -> None:
    toys.assert_same_run(folder, calm)
    assert toys.lines(folder, evaluations=True) == toys.lines(calm, evaluations=True)
    assert sorted(p.name for p in folder.rglob("*")) == sorted(p.name for p in calm.rglob("*"))
    for name in "comparison.json", "samples.jsonl":
        assert not (calm / name).exists() or (folder / name).read_bytes() == (calm / name).read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, runs = random.Random(args.seed), 0
    landed, used = collections.Counter[str](), collections.Counter[Way]()
    way = next(coming := ways())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in ending_signals():  # a shell's background job ignores some
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    toys.without_report().start()
    with tempfile.TemporaryDirectory() as scratch:
        world = toys.make_world(Path(scratch))
        os.environ["MINIRL_CACHE"] = str(world / "cache")

        def command(recipe: str, overrides: list[str], folder: Path) -> list[str]:
            (config := folder.with_suffix(".yaml")).write_text(yaml.safe_dump(toys.config(world, recipe, folder)))
            return ["run", str(config), *SETTINGS, *overrides]

        with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):  # imports what a run imports
            assert cli.main(command("sft", ["model.lora.rank=2"], world / "warm-up")) == 0
        for place, (name, case) in enumerate(CASES.items(), 1):
            began, calm, folder = time.perf_counter(), world / name, world / "disturbed"
            attempt(command(*case, calm), calm, None, 0)
            seconds, until = time.perf_counter() - began, args.kills * place // len(CASES)
            while used.total() < until:
                again = command(*case, folder)
                while not attempt(again, folder, way if used.total() < until else None, draw.uniform(0, seconds)):
                    landed[doing(folder)] += 1
                    used[way] += 1
                    way = next(coming)
                assert_alike(folder, calm)
                runs += 1
                for path in folder, folder.with_suffix(".cache"):
                    shutil.rmtree(path)
    others = {way: count for way, count in used.items() if isinstance(way, int) and way != signal.SIGKILL}
    named = {way: used[way] for way in (TERMINAL, PIPE, TWICE)}
    print(f"{used.total()} kills over {runs} runs, each ending as the undisturbed one: {dict(landed)}")
    print({"SIGKILL": used[signal.SIGKILL], f"{len(others)} other signals": sum(others.values())} | named)


if __name__ == "__main__":
    main()
