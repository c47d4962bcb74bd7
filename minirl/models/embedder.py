"""Embeddings of prompts from an encoder: the mean of its last hidden states, at unit length."""

import torch
from torch import Tensor

from minirl.core.example import Example, as_text
from minirl.models.packing import pad
from minirl.models.pretrained import ModelSource, context_length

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
