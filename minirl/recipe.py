"""All that a recipe imports from minirl, besides `minirl.ops`. See docs/custom-recipes.md."""

from minirl.config.job import Uses
from minirl.config.schema import REQUIRED, setting
from minirl.config.settings import Config
from minirl.console import warn
from minirl.data.batch import Batch, Example
from minirl.errors import InputError
from minirl.metrics import Metrics
from minirl.rollout.sampler import Rollout
from minirl.train.facade import Run
from minirl.train.label_metrics import label_metrics, with_margin

__all__ = [
    "REQUIRED",
    "Batch",
    "Config",
    "Example",
    "InputError",
    "Metrics",
    "Rollout",
    "Run",
    "Uses",
    "label_metrics",
    "setting",
    "warn",
    "with_margin",
]
