"""What a run settles when it starts, and keeps to when it is resumed, exported or sampled from."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Pins:
    format_1: bool = False  # the run began in that format, whose rows and models it keeps
    format_2: bool = False  # it began in that format or the one before, and reads its rows and adapters as it did
    commits: dict[str, str] = field(default_factory=dict)  # by `name@revision` on the hub
    token_rows: dict[str, list[int]] = field(default_factory=dict)  # that train beside LoRA, by the model's config key
    batch_sizes: list[list[int]] = field(default_factory=list)  # before a branch changed it: [last step, size] each

    @classmethod
    def of(cls, saved: dict[str, Any] | None) -> "Pins":
        """From a run's record or a checkpoint's state. Format 1 had none."""
        if saved is None:
            return cls()
        return cls(**{"format_2": True} | saved.get("pins", {"format_1": True}))
