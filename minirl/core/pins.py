"""What a run settles when it starts, and keeps to when it is resumed, exported or sampled from."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Pins:
    format_1: bool = False  # the run began in that format, whose rows and models it keeps
    commits: dict[str, str] = field(default_factory=dict)  # by `name@revision` on the hub
    token_rows: dict[str, list[int]] = field(default_factory=dict)  # that train beside LoRA, by the model's config key

    @classmethod
    def of(cls, saved: dict[str, Any] | None) -> "Pins":
        """From a run's record or a checkpoint's state. Format 1 had none."""
        return cls() if saved is None else cls(**saved.get("pins", {"format_1": True}))
