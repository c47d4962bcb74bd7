"""`minirl report`: runs on one HTML page."""

import argparse

from minirl import console
from minirl.runs import report


def main(args: argparse.Namespace) -> None:
    out = args.out or args.runs[0] / "report.html"
    report.write_report(args.runs, out)
    console.show(str(out))
