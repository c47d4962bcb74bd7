"""Sentence embeddings from an encoder: the mean of its last hidden states, at unit length."""

import torch
from torch import Tensor

from minirl.models.layouts import pad
from minirl.models.loading import Source, context_length

_BATCH = 32


class Embedder:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.model, self.tokenizer = source.weights("AutoModel", torch.float32, device)[0], source.tokenizer()
        self.tokenizer.truncation_side = "left"  # a prompt's end says most about what is asked
        self.length = min(context_length(self.model.config) or 512, self.tokenizer.model_max_length)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        vectors = []
        for start in range(0, len(texts), _BATCH):
            rows = self.tokenizer(texts[start : start + _BATCH], truncation=True, max_length=self.length)["input_ids"]
            inputs = pad([row or [0] for row in rows], self.model.device)
            vectors.append((self.model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(vectors), dim=-1)
