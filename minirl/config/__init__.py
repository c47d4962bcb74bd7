"""From a YAML file and overrides to checked settings."""

from minirl.config.job import Job
from minirl.config.loader import load

__all__ = ["Job", "load"]
