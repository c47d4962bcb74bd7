"""`minirl report`: runs on one HTML page."""

import argparse

from minirl.core import console
from minirl.outputs import html_report


def main(args: argparse.Namespace) -> None:
    out = args.out or args.runs[0] / "report.html"
    html_report.write_report(args.runs, out)
    console.show(str(out))
