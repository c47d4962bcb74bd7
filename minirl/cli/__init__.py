"""The command line. A command's file is imported only when it is called, so that the quick ones stay quick."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from minirl.cli.parser import make_parser
from minirl.core import console
from minirl.core.errors import Interrupted, MinirlError


def main(argv: Sequence[str] | None = None) -> int:
    top = make_parser()
    args, extra = top.parse_known_args(argv)
    if extra and not hasattr(args, "overrides"):
        top.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:  # overrides that follow a flag
        args.overrides += extra
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample must not crash a terminal that lacks its characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        importlib.import_module(f"minirl.cli.{args.command}").main(args)
    except MinirlError as error:
        console.fail(str(error) if isinstance(error, Interrupted) else f"error: {error}")
        return error.status
    except KeyboardInterrupt:
        console.fail("stopped at once. The same command continues from the last checkpoint")
        return 128 + signal.SIGINT
    return 0
