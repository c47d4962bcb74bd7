"""A causal backbone with a head that gives one number: a critic, or a reward model."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from minirl.batch import Batch
from minirl.models import adapters
from minirl.models.head import FILE, Head
from minirl.models.layouts import Layout
from minirl.models.network import Autocast, Network


class Scorer(Network):
    """The head is the model's own `score` layer if it is a sequence classifier, and else one of ours beside it."""

    def __init__(
        self, model: Any, tokenizer: Any, name: str, autocast: Autocast, layout: type[Layout] | None = None
    ) -> None:
        super().__init__(model, tokenizer, name, autocast, layout)
        self.native = isinstance(getattr(model, "score", None), nn.Linear)
        self.head = Head(model.score) if self.native else Head.zero(self.width(), model.device)

    def values(self, batch: Batch) -> Tensor:
        """[N, T]: the value of the state from which each token was drawn."""
        layout = self.layout(batch)
        return layout.spread(self.head(layout.read(self.hidden(layout.inputs))))

    def scores(self, batch: Batch) -> Tensor:
        """[N]: each completion's score, read at its last token."""
        layout = self.layout(batch, ends=True)
        return self.head(layout.read(self.hidden(layout.inputs)))

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return super().named_parameters() | self.head.named_parameters()

    def save(self, folder: Path | None) -> None:
        super().save(folder)
        if not self.native or adapters.has_adapters(self.model):
            self.head.save(folder)

    def _saved(self, folder: Path) -> dict[str, Tensor]:
        head = load_file(folder / FILE) if (folder / FILE).exists() else {}
        return super()._saved(folder) | {f"score.{name}": x for name, x in head.items()}
