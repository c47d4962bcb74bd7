"""Embeddings of prompts from an encoder: the mean of its last hidden states, at unit length."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from minirl.chat.messages import as_text
from minirl.data.batch import Batch, Example
from minirl.models import lora
from minirl.models.network import Autocast, Network
from minirl.models.packing import Layout, pad
from minirl.models.saving import Extras
from minirl.models.source import HEAD, ModelSource, context_length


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


_BATCH = 32


class Embedder:
    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self.model, self.tokenizer = source.weights("AutoModel", torch.float32, device)[0], source.tokenizer()
        self.tokenizer.truncation_side = "left"  # a prompt's end says most about what is asked
        self.length = min(context_length(self.model.config) or 512, self.tokenizer.model_max_length)

    @torch.no_grad()
    def __call__(self, examples: list[Example]) -> Tensor:
        """[len(examples), H]."""
        texts, vectors = [as_text(example.source) for example in examples], []
        for start in range(0, len(texts), _BATCH):
            rows = self.tokenizer(texts[start : start + _BATCH], truncation=True, max_length=self.length)["input_ids"]
            inputs = pad([row or [0] for row in rows], self.model.device)
            vectors.append((self.model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(vectors), dim=-1)
