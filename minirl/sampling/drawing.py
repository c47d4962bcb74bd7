"""From logits and a random number to a token, and from tokens to a stop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.core import seeds


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_token_ids: Sequence[int] = ()
    stop: Sequence[str] = ()
    tokenizer: Any = None
    return_logits: bool = False
    return_entropy: bool = False

    def stops(self, tokens: list[int], start: int) -> bool:
        """Whether the last token ends a completion that began at `start`."""
        if tokens[-1] in self.stop_token_ids:
            return True
        if not self.stop:
            return False
        reach = 1 + max(len(stop.encode()) for stop in self.stop)  # a token is at least a byte
        tail = self.tokenizer.decode(tokens[max(start, len(tokens) - reach) :], clean_up_tokenization_spaces=False)
        return any(stop in tail for stop in self.stop)


def uniforms(rows: int, new_tokens: int, *seed: int) -> Tensor:
    """One draw per row and position, made in advance so that a row's sample does not depend on its batch."""
    return next_uniforms(rows, new_tokens, seeds.generator(*seed))


def next_uniforms(rows: int, new_tokens: int, generator: np.random.RandomState) -> Tensor:
    return torch.from_numpy(generator.random_sample((rows, new_tokens))).float()


def sample_tokens(logits: Tensor, uniform: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor, Tensor | None]:
    """Inverse-CDF sampling: tokens [B], their log-probs, and on request the entropy."""
    logps = (logits if params.temperature == 1 else logits / params.temperature).log_softmax(-1)
    probs = logps.exp()
    entropy = -(probs * logps).nansum(-1) if params.return_entropy else None  # -inf adds nothing
    if params.top_k is not None and params.top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(params.top_k).values[:, -1:])
    if params.top_p < 1:
        ranked = probs.sort(descending=True).values
        needed = ranked.cumsum(-1) - ranked < params.top_p * ranked.sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(1, (needed.sum(-1, keepdim=True) - 1).clamp(min=0)))
    cdf = probs.cumsum_(-1)
    # Strictly below the total, so that the search cannot run past the last token with any probability.
    target = uniform[:, None].clamp(max=1 - 2**-23) * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[-1] - 1)
    return tokens[:, 0], logps.gather(1, tokens)[:, 0], entropy
