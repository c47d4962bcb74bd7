"""`minirl report`: runs on one HTML page."""

import argparse

from minirl.core import console
from minirl.outputs.html_report import write_report


def main(args: argparse.Namespace) -> None:
    out = args.out or args.runs[0] / "report.html"
    write_report(args.runs, out)
    console.show(str(out))
