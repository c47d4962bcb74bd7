"""The command line. A command's file is imported only when it is called, so that the quick ones stay quick."""

import argparse
import contextlib
import errno
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from minirl import calls, console
from minirl.cli.parser import make_parser
from minirl.errors import InputError, Interrupted, MinirlError


def main(argv: Sequence[str] | None = None) -> int:
    status = _run(argv)
    if argv is None and calls.left_running.is_set():  # Python would wait at its exit for threads that never end
        sys.stdout.flush()
        timer = threading.Timer(5, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


def _run(argv: Sequence[str] | None) -> int:
    top = make_parser()
    args, extra = top.parse_known_args(argv)
    words = next((getattr(args, name) for name in ("overrides", "words", "prompts") if hasattr(args, name)), None)
    flagged = any(word.startswith("-") for word in extra) and not hasattr(args, "overrides")  # --key=value is one
    if extra and (words is None or flagged):
        top.error(f"unrecognized arguments: {console.escaped(' '.join(extra))}")
    if words is not None:  # those that follow a flag
        words.extend(extra)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample must not crash a terminal that lacks its characters
        sys.stdout.reconfigure(errors="backslashreplace")
    # Where the output is all that a command makes, there is no reason to go on without a reader.
    with contextlib.nullcontext() if args.command == "generate" and not args.out else console.unfailing():
        return _status(args)


def _status(args: argparse.Namespace) -> int:
    try:
        importlib.import_module(f"minirl.cli.{args.command}").main(args)
    except MinirlError as error:
        console.fail(str(error) if isinstance(error, Interrupted) else f"error: {error}")
        return error.status
    except KeyboardInterrupt:
        console.fail("stopped" + ". The same command goes on from what is saved" * (args.command == "run"))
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
