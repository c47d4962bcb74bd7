"""`minirl run`: train, or continue a run."""

import argparse

from minirl import config
from minirl.api import run
from minirl.runtime import tune_allocators


def main(args: argparse.Namespace) -> None:
    tune_allocators()
    run.train(config.load(args.config, args.overrides))
