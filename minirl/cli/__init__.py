"""The command line. A command is imported only when it is called, so that the quick ones stay quick."""

import argparse
import contextlib
import errno
import io
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from minirl import calls, console
from minirl.cli.parser import make_parser
from minirl.errors import InputError, Interrupted, MinirlError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parse(argv)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may have characters that a terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # Where the output is all that a command makes, there is no reason to go on without a reader.
    only_prints = args.command == "generate" and not args.out
    with contextlib.nullcontext() if only_prints else console.unfailing():
        status = _run(args)

    if argv is None and calls.left_running.is_set():
        # At its exit, Python would wait for threads that never end.
        sys.stdout.flush()
        timer = threading.Timer(5, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the arguments. Unlike argparse alone, this lets a list of words go on after a flag."""
    parser = make_parser()
    args, extra = parser.parse_known_args(argv)
    if not extra:
        return args
    has_flags = any(word.startswith("-") for word in extra)
    if hasattr(args, "overrides"):  # where --key=value is one too
        args.overrides.extend(extra)
    elif hasattr(args, "words") and not has_flags:
        args.words.extend(extra)
    else:
        parser.error(f"unrecognized arguments: {console.escaped(' '.join(extra))}")
    return args


def _run(args: argparse.Namespace) -> int:
    try:
        if hasattr(args, "config"):
            pkgutil.resolve_name("minirl.config.typos:refuse_typos")(args.config, args.overrides)
        # A chat goes on after Ctrl-C.
        with contextlib.nullcontext() if args.command == "generate" else _blaming_ctrl_c():
            pkgutil.resolve_name(f"minirl.cli.{args.function}")(args)
    except Interrupted as error:
        console.fail(str(error))
        return error.status
    except MinirlError as error:
        console.fail(f"error: {error}")
        return error.status
    except KeyboardInterrupt:
        console.fail("stopped. The same command goes on from what is saved" if args.command == "run" else "stopped")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        console.silence(sys.stdout)
        return 1
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        console.fail(f"error: {error.filename!s:.100}... is too long for a path")
        return InputError.status
    return 0


@contextlib.contextmanager
def _blaming_ctrl_c() -> Iterator[None]:
    """Raise any error after Ctrl-C as a KeyboardInterrupt. Libraries turn that into errors with a false cause."""
    is_main = threading.current_thread() is threading.main_thread()  # only it can set handlers
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception as error:
        if pressed:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
