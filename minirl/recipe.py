"""All that a recipe imports from minirl, besides `minirl.ops`. See docs/custom-recipes.md."""

from minirl.config.job import Uses
from minirl.config.schema import REQUIRED, setting
from minirl.config.settings import Config
from minirl.core.batch import Batch
from minirl.core.console import warn
from minirl.core.errors import InputError
from minirl.core.example import Example
from minirl.core.metrics import Metrics
from minirl.sampling.sampler import Rollout
from minirl.training.facade import Run
from minirl.training.label_metrics import label_metrics, with_margin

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
