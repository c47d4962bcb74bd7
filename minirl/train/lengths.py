"""The lengths that follow the models' contexts. A run settles them once, and saves them as numbers."""

import contextlib
from collections.abc import Iterable

from minirl.config import Job
from minirl.config.settings import MAX_AUTO_LENGTH
from minirl.errors import InputError
from minirl.models.source import context_length
from minirl.pins import Pins
from minirl.runs.former_models import source_class


def with_lengths(job: Job, pins: Pins) -> Job:
    """Return the job with a number for `data.max_length`, and with room for a prompt if it left the replies' unset."""
    config, uses = job.config, job.uses
    start = source_class(pins).start(config.model, pins)

    def contexts(names: Iterable[object]) -> list[int]:
        found = []
        for name in (name for name in names if isinstance(name, str)):
            with contextlib.suppress(InputError):  # it is raised again, with its key, when the model is loaded
                found.append(context_length(start.other(name, "").config()))
        return [each for each in found if each]

    own = context_length(start.config()) or MAX_AUTO_LENGTH
    max_length = config.data.max_length
    if max_length == "auto":
        max_length = min(MAX_AUTO_LENGTH, own, *contexts([uses.critic, *uses.frozen_models.values()]))
    changes = {"data.max_length": max_length}
    if "rollout.max_new_tokens" not in job.given:
        judges = contexts(reward.model for reward in config.rewards.values())
        room = min([own, max_length if job.online else own, *judges])
        fitting = min(config.rollout.max_new_tokens, room // 2)
        changes["rollout.max_new_tokens"] = max(fitting, config.rollout.min_length, 1)
    return job.changed(changes)
