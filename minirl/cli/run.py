"""`minirl run`: train, or continue a run."""

import argparse

from minirl import config
from minirl.core.runtime import tune_allocators
from minirl.training import launch


def main(args: argparse.Namespace) -> None:
    tune_allocators()
    launch.train(config.load(args.config, args.overrides))
