"""A causal backbone with a head that gives one number: a critic, or a reward model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from minirl.core.batch import Batch
from minirl.core.example import Example
from minirl.models import lora
from minirl.models.network import Autocast, Network
from minirl.models.packing import Layout
from minirl.models.pretrained import HEAD, context_length
from minirl.models.saving import Extras
from minirl.models.scalar_head import ScalarHead


class Scorer(Network):
    """The head is the model's own `score` layer if it is a sequence classifier, and else one of ours beside it."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        name: str,
        autocast: Autocast,
        *,
        layout: type[Layout] | None = None,
        ending: Sequence[int] = (),
        extras: Extras | None = None,
    ) -> None:
        """For chat, `ending` is a turn's terminator and what the template puts after it."""
        super().__init__(model, tokenizer, name, autocast, layout=layout, extras=extras)
        self.ending = ending
        self.native = isinstance(getattr(model, "score", None), nn.Linear)
        self.head = ScalarHead(model.score) if self.native else ScalarHead.zero(self.width(), model.device)

    def values(self, batch: Batch) -> Tensor:
        """[N, T]: the value of the state from which each token was drawn."""
        layout = self.arranged(batch)
        return layout.scatter(self.head(layout.gather(self.hidden(layout.inputs))))

    def scores(self, batch: Batch) -> Tensor:
        """[N]: each completion's score, read at its last token."""
        if len(self.ending) > 1:
            batch = Batch([self._finished(example) for example in batch.examples], batch.device)
        layout = self.arranged(batch, ends=True)
        return self.head(layout.gather(self.hidden(layout.inputs)))

    def _finished(self, example: Example) -> Example:
        """With what follows the terminator, as users will render it. One that was cut short or has no room stays."""
        room = (context_length(self.model.config) or math.inf) - len(example.prompt) - len(self.ending) + 1
        whole = [
            [*c, *self.ending[1:]] if c[-1] == self.ending[0] and len(c) <= room else c for c in example.completions
        ]
        return example if isinstance(example.source, str) and example.source else Example(example.prompt, whole)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return super().named_parameters() | self.head.named_parameters()

    def save(self, folder: Path | None) -> None:
        super().save(folder)
        if not self.native or lora.has_adapters(self.model):
            self.head.save(folder)

    def _saved(self, folder: Path) -> dict[str, Tensor]:
        head = load_file(folder / HEAD) if (folder / HEAD).exists() else {}
        return super()._saved(folder) | {f"score.{name}": x for name, x in head.items()}
