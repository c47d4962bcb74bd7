"""From a YAML file and overrides to checked settings.

`settings` declares the keys, in the terms of `schema`. `loader` takes a config through `parsing`,
`overrides` and `validation`, and gives a `Job`. `secrets` hides credentials in what is shared.
"""

from minirl.config.job import Job
from minirl.config.loader import load, load_sampling, read_file

__all__ = ["Job", "load", "load_sampling", "read_file"]
