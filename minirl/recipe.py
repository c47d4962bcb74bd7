"""All that a recipe imports from minirl, besides `minirl.ops`. See docs/custom-recipes.md."""

from minirl.batch import Batch
from minirl.console import warn
from minirl.context import Run
from minirl.errors import InputError
from minirl.learner import Metrics
from minirl.settings import Config, setting

__all__ = ["Batch", "Config", "InputError", "Metrics", "Run", "setting", "warn"]
