"""The choices that a run makes once, and keeps when it is resumed, exported or sampled from."""

from dataclasses import dataclass, field


@dataclass
class Pins:
    # The commit of each repository on the hub, by `name@revision`.
    commits: dict[str, str] = field(default_factory=dict)
    # The tokens whose embeddings train beside LoRA, by the config key of their model.
    token_rows: dict[str, list[int]] = field(default_factory=dict)
    # The batch sizes from before a branch changed them, each as [last step, size].
    batch_sizes: list[list[int]] = field(default_factory=list)
