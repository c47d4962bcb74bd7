"""`minirl ls`: the shipped configs."""

import argparse

from minirl import console
from minirl.files import shipped_configs


def main(args: argparse.Namespace) -> None:
    for name, path in shipped_configs().items():
        console.show(f"{name:22}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
