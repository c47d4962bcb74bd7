"""`minirl cp`: a copy of a shipped config."""

import argparse
import os
from pathlib import Path

from minirl import console
from minirl.errors import InputError
from minirl.files import shipped_config


def main(args: argparse.Namespace) -> None:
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
