"""End tiny runs at random moments and in many ways, and check that each finishes as if undisturbed.

    .venv/bin/python scripts/kill_test.py --kills 300

Short of SIGKILL, every step that was logged must also have been saved. Each attempt is a fork of
this process, so that its time goes to the run and not to imports. The report is not drawn, since it
would take most of the time.
"""

import argparse
import collections
import contextlib
import gc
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

SETTINGS = [
    "train.steps=7",
    "checkpoint.every=3",
    "checkpoint.keep=1",
    "eval.every=2",
    "eval.samples=1",
    "data.eval_fraction=0.2",
]
EPISODES = ["data.as_chat=true", "rollout.environment=tests.rollout.worlds:Counting", "rollout.max_new_tokens=60"]
CASES = {
    "ppo": ("ppo", []),
    "dpo": ("dpo", []),
    "lora": ("kto", ["model.lora.rank=2"]),
    "episodes": ("grpo", EPISODES),
    "distill": ("distill", []),
}
PATIENCE = 600  # seconds

# A way to end a run is a signal, or one of these.
TERMINAL = "a closed terminal"
PIPE = "Ctrl-C with the reader gone"
TWICE = "Ctrl-C twice"
Way = int | str


def ways() -> Iterator[Way]:
    """Yield ways to end a run without end. A quarter of them are SIGKILL."""
    others = itertools.cycle(ending_signals())
    while True:
        yield from (signal.SIGKILL, next(others), TERMINAL, next(others))
        yield from (PIPE, signal.SIGKILL, next(others), TWICE)


def run_command(world: Path, recipe: str, overrides: list[str], folder: Path) -> list[str]:
    """Write a config for a run in `folder`, and return the arguments that run it."""
    config = folder.with_suffix(".yaml")
    config.write_text(yaml.safe_dump(toys.config(world, recipe, folder)))
    return ["run", str(config), *SETTINGS, *overrides]


def start(command: list[str], cache: Path, *, terminal: bool) -> tuple[int, int]:
    """Run the command in a child. Return its id, and the descriptor that has its output."""
    if terminal:
        child, reader = pty.fork()
    else:
        reader, writer = os.pipe()
        child = os.fork()
        if child == 0:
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
    """Return what the child writes until the time is up or it has ended."""
    output = b""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):  # a terminal ends with an error
        while select.select([reader], [], [], max(0, deadline - time.monotonic()))[0]:
            more = os.read(reader, 1 << 16)
            if not more:
                break
            output += more
    return output


def disturb(child: int, reader: int, way: Way) -> int:
    """Try to end the child, and return the signal that it gets."""
    if isinstance(way, int):
        os.kill(child, way)
        return way
    if way in (TERMINAL, PIPE):
        os.close(reader)
    if way == TERMINAL:
        return signal.SIGHUP
    os.kill(child, signal.SIGINT)
    if way == TWICE:
        time.sleep(0.002)
        os.kill(child, signal.SIGINT)
    return signal.SIGINT


def attempt(command: list[str], folder: Path, way: Way | None = None, after: float = 0) -> bool:
    """Run the command, end it in `way` `after` so many seconds, and return whether it finished."""
    store = RunStore(folder)
    logged_before = list(store.lines(METRICS))
    child, reader = start(command, folder.with_suffix(".cache"), terminal=way == TERMINAL)
    output = b""
    allowed_statuses = [0]
    if way is not None:
        output = read(reader, after)
        number = disturb(child, reader, way)
        allowed_statuses += [-number, 128 + number]
    if way not in (TERMINAL, PIPE):
        output += read(reader, PATIENCE)
        os.close(reader)

    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    text = output.decode(errors="replace")
    if status not in allowed_statuses:
        sys.exit(f"{text}\nstatus {status} after {way}")
    logged = list(store.lines(METRICS))
    if way != signal.SIGKILL and logged != logged_before:
        last_step = max((line["step"] for line in logged), default=0)
        if last_step != max(store.checkpoints.steps(), default=0):
            sys.exit(f"{text}\nstep {last_step} was lost after {way}")
    return status == 0


def doing(folder: Path) -> str:
    """Return what the run was doing when it ended, from what it left."""
    for pattern, name in (
        ("checkpoints/.*.partial", "saving a checkpoint"),
        ("checkpoints/.*.removed", "pruning"),
        (".[pv]*.*", "writing the final models"),
        ("run.json", "training or resuming"),
    ):
        if any(folder.glob(pattern)):
            return name
    return "starting"


def assert_alike(folder: Path, undisturbed: Path) -> None:
    toys.assert_same_run(folder, undisturbed)
    assert toys.lines(folder, evaluations=True) == toys.lines(undisturbed, evaluations=True)
    assert sorted(p.name for p in folder.rglob("*")) == sorted(p.name for p in undisturbed.rglob("*"))
    for name in "comparison.json", "samples.jsonl":
        assert not (undisturbed / name).exists() or (folder / name).read_bytes() == (undisturbed / name).read_bytes()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def prepare_process(world: Path) -> None:
    """Set up what every child inherits."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in ending_signals():  # a shell's background job ignores some
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    toys.without_report().start()
    os.environ["MINIRL_CACHE"] = str(world / "cache")
    # One run here imports all that a run needs.
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):
        assert cli.main(run_command(world, "sft", ["model.lora.rank=2"], world / "warm-up")) == 0
    gc.freeze()  # or the full collection at the end of each run would take longer than the run


def main() -> None:
    args = parse_arguments()
    rng = random.Random(args.seed)
    coming_ways = ways()
    way = next(coming_ways)
    runs = 0
    landed = collections.Counter[str]()
    used = collections.Counter[Way]()

    with tempfile.TemporaryDirectory() as scratch:
        world = toys.make_world(Path(scratch))
        prepare_process(world)
        for place, name in enumerate(args.cases, 1):
            undisturbed = world / name
            began = time.perf_counter()
            attempt(run_command(world, *CASES[name], undisturbed), undisturbed)
            seconds = time.perf_counter() - began

            folder = world / "disturbed"
            command = run_command(world, *CASES[name], folder)
            kills = args.kills * place // len(args.cases)  # by the end of this case
            while used.total() < kills:
                while not attempt(command, folder, way if used.total() < kills else None, rng.uniform(0, seconds)):
                    landed[doing(folder)] += 1
                    used[way] += 1
                    way = next(coming_ways)
                assert_alike(folder, undisturbed)
                runs += 1
                shutil.rmtree(folder)
                shutil.rmtree(folder.with_suffix(".cache"))

    print(f"{used.total()} kills over {runs} runs, each ending as the undisturbed one: {dict(landed)}")
    by_way = {"SIGKILL": used.pop(signal.SIGKILL, 0)}
    for way in TERMINAL, PIPE, TWICE:
        by_way[way] = used.pop(way, 0)
    by_way[f"{len(used)} other signals"] = used.total()
    print(by_way)


if __name__ == "__main__":
    main()
