"""From logits and a random number to a token, and from tokens to a stop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl import seeds
from minirl.data.batch import to_device
from minirl.models.attention import Unsupported

_WINDOWS = 2**20  # places in the noise at which a draw can start
# Of the logits' size. In SmolLM2 and GPT-2, batching moves the gap between two float32 logits by up to a sixth of this.
_CLOSE = 2**-16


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
    noise: Tensor | None = None  # from `gumbel_noise`, to sample by Gumbel-max
    exact: bool = False  # with `noise`: a close race is run again on the row alone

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


def gumbel_noise(seed: int, model: Any) -> Tensor:
    """Each draw picks a window of it, as long as the vocabulary."""
    size = _WINDOWS + len(model.get_input_embeddings().weight)
    return to_device(seeds.generator(seed).gumbel(size=size), model.device, torch.float32)


def _race(logps: Tensor, probs: Tensor, uniform: Tensor, noise: Tensor) -> Tensor:
    starts = (uniform * _WINDOWS).long().clamp_(max=_WINDOWS - 1)
    return noise.unfold(0, logps.shape[1], 1).index_select(0, starts).add_(logps).masked_fill_(probs == 0, -torch.inf)


def close_races(logits: Tensor, uniform: Tensor, params: SamplingParams) -> list[int]:
    """The rows in which rounding could decide between two tokens."""
    assert params.noise is not None
    logps = (logits / params.temperature).log_softmax(-1)
    leaders, places = _race(logps, _likeliest(logps.exp(), params), uniform, params.noise).topk(2)
    size = logits.gather(1, places).abs().amax(1).clamp(min=16) / params.temperature
    return (leaders[:, 0] - leaders[:, 1] < _CLOSE * size).nonzero()[:, 0].tolist()


def _likeliest(probs: Tensor, params: SamplingParams) -> Tensor:
    """With 0 for the tokens that top-k and top-p leave out."""
    if params.top_k is not None and params.top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(params.top_k).values[:, -1:])
    if params.top_p < 1:
        ranked = probs.sort(descending=True).values
        needed = ranked.cumsum(-1) - ranked < params.top_p * ranked.sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(1, (needed.sum(-1, keepdim=True) - 1).clamp(min=0)))
    return probs


def kept_mass(probs: Tensor, params: SamplingParams) -> Tensor:
    """Return, for each row of `probs` [B, V], the probability of the tokens that top-k and top-p keep."""
    return _likeliest(probs, params).sum(-1)


def sample_tokens(logits: Tensor, uniform: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor, Tensor | None]:
    """Tokens [B], their log-probs, and on request the entropy.

    Under the inverse CDF, rounding moves every token's edge, and a draw lies near one of them quite often. Under
    Gumbel-max it matters only where the first two tokens are all but tied.
    """
    logps = (logits if params.temperature == 1 else logits / params.temperature).log_softmax(-1)
    probs = logps.exp()
    entropy = -(probs * logps).nansum(-1) if params.return_entropy else None  # -inf adds nothing
    probs = _likeliest(probs, params)
    if params.noise is not None:
        tokens = _race(logps, probs, uniform, params.noise).argmax(1, keepdim=True)
        return tokens[:, 0], logps.gather(1, tokens)[:, 0], entropy
    cdf = probs.cumsum_(-1)
    # Strictly below the total, so that the search cannot run past the last token with any probability.
    target = uniform[:, None].clamp(max=1 - 2**-23) * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[-1] - 1)
    return tokens[:, 0], logps.gather(1, tokens)[:, 0], entropy


class FusedDraw:
    """`sample_tokens` as one Triton kernel. Its settings and its noise never move, so a CUDA graph can hold them."""

    def __init__(self, vocab: int, device: torch.device) -> None:
        self._settings = torch.zeros(4, device=device, dtype=torch.float32)
        self._noise = torch.zeros(_WINDOWS + vocab, device=device, dtype=torch.float32)

    def configure(self, params: SamplingParams) -> None:
        windows = 0 if params.noise is None else _WINDOWS
        settings = [params.temperature, params.top_k or 0, params.top_p, windows]
        self._settings.copy_(to_device(settings, self._settings.device, torch.float32))
        if params.noise is not None:
            self._noise.copy_(params.noise)

    def __call__(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, ...]:
        """Return the tokens, as floats, with their log-probs and the entropy."""
        from minirl.ops.cuda import token_draw

        return token_draw.draw(logits, uniform, self._settings, self._noise).unbind(1)

    def check(self) -> None:
        """Raise unless it draws what torch does. Eight tokens hold nearly all the mass, so rounding decides no draw."""
        generator = seeds.generator(0)
        device = self._noise.device
        scores = generator.randn(8, len(self._noise) - _WINDOWS)
        for row in scores:
            row[generator.randint(len(row), size=8)] = np.linspace(24, 25, 8)
        logits, uniform, noise = (
            to_device(x, device, torch.float32)
            for x in (scores, np.linspace(0.03, 0.97, 8), generator.gumbel(size=len(self._noise)))
        )
        plain = SamplingParams(1, temperature=0.9, return_entropy=True)
        for params in plain, replace(plain, top_k=3), replace(plain, top_p=0.6), replace(plain, noise=noise):
            self.configure(params)
            for ours, own in zip(self(logits, uniform), sample_tokens(logits, uniform, params), strict=True):
                if own is None or not (ours - own).abs().max() < 1e-3:
                    raise Unsupported("draws other tokens with the Triton kernel")
