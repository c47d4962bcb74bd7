"""`minirl ls`: the shipped configs."""

import argparse

from minirl.core import console
from minirl.core.paths import shipped_configs


def main(args: argparse.Namespace) -> None:
    for name, path in shipped_configs().items():
        console.show(f"{name:22}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
