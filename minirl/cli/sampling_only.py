"""A recipe that trains nothing, under which `minirl generate` reads data, rollout and rewards keys for any model."""

from dataclasses import dataclass

from minirl.config.job import Uses

ROWS = "prompts"


@dataclass(frozen=True)
class Settings:
    pass


def uses(settings: Settings) -> Uses:
    return Uses(rewards=False)


Recipe = object  # never made, since no step is taken
