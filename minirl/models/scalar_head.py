"""A linear map from hidden states to one number, in float32."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from minirl.models.pretrained import HEAD


class ScalarHead:
    def __init__(self, linear: nn.Linear) -> None:
        self.linear = linear

    @classmethod
    def zero(cls, size: int, device: torch.device) -> "ScalarHead":
        """A critic that starts by predicting 0 adds no noise to the first advantages."""
        linear = nn.Linear(size, 1, device=device, dtype=torch.float32)
        for parameter in linear.parameters():
            nn.init.zeros_(parameter)
        return cls(linear)

    def __call__(self, hidden: Tensor) -> Tensor:
        """[n, H] to [n]. Not a matrix product, which autocast would round to bf16."""
        out = (hidden.float() * self.linear.weight.float()).sum(-1)
        return out if self.linear.bias is None else out + self.linear.bias.float()

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {f"score.{name}": p for name, p in self.linear.named_parameters()}

    def save(self, folder: Path | None) -> None:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            save_file(self.linear.state_dict(), folder / HEAD)

    def load(self, folder: Path) -> None:
        self.linear.load_state_dict(load_file(folder / HEAD))
