"""From logits and a random number to a token, and from tokens to a stop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl import seeds
from minirl.data.batch import to_device
from minirl.models import vocabulary
from minirl.models.attention import Unsupported

_WINDOWS = 2**20  # the places in the Gumbel noise at which a draw's window can start

# Two tokens whose scores differ by less than this share of their logits are in a close race. In
# SmolLM2 and GPT-2, batching moves the gap between two float32 logits by up to a sixth of it.
_CLOSE = 2**-16


@dataclass(frozen=True)
class SamplingParams:
    """How to sample, and where to stop."""

    # It sizes the cache's blocks and decides on prepacking. A request's own limit is its draws.
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_token_ids: Sequence[int] = ()
    stop: Sequence[str] = ()
    tokenizer: Any = None  # to find the `stop` strings
    return_logits: bool = False
    return_entropy: bool = False
    # With a seed, tokens are drawn by Gumbel-max. That is for requests whose batch depends on
    # timing, since rounding then seldom changes a token, and never in float32 on a CPU.
    noise_seed: int | None = None

    @property
    def batch_key(self) -> tuple:
        """The settings on which requests must agree to be decoded in one batch."""
        distribution = self.temperature, self.top_k, self.top_p
        return *distribution, self.noise_seed, self.return_logits, self.return_entropy

    def stops(self, tokens: list[int], start: int) -> bool:
        """Return whether the last token ends a turn that began at `tokens[start]`."""
        if tokens[-1] in self.stop_token_ids:
            return True
        if not self.stop:
            return False
        reach = 1 + max(len(stop.encode()) for stop in self.stop)  # a token is at least a byte
        tail = tokens[max(start, len(tokens) - reach) :]
        text = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self.stop)


def uniforms(rows: int, new_tokens: int, rng: np.random.RandomState) -> np.ndarray:
    """Return [rows, new_tokens] uniform numbers in float32, one for each token to be sampled.

    They are drawn in advance, so that a row's sample does not depend on its batch.
    """
    return rng.random_sample((rows, new_tokens)).astype(np.float32)


def gumbel_noise(seed: int, model: Any) -> Tensor:
    """Return Gumbel noise. A uniform number picks a window of it, as long as the vocabulary."""
    size = _WINDOWS + vocabulary.size(model)
    return to_device(seeds.generator(seed).gumbel(size=size), model.device, torch.float32)


def sample_tokens(
    logits: Tensor, uniform: Tensor, params: SamplingParams, noise: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a token for each row of `logits` [B, V], its log-prob, and on request the entropy.

    With `noise` it samples by Gumbel-max, and otherwise by the inverse CDF. Under the inverse CDF,
    rounding moves every token's edge, and a draw lies near one of them quite often. Under
    Gumbel-max it matters only where the first two tokens are all but tied.
    """
    if params.temperature != 1:
        logits = logits / params.temperature
    logps = logits.log_softmax(-1)
    probs = logps.exp()
    entropy = None
    if params.return_entropy:
        entropy = -(probs * logps).nansum(-1)  # an impossible token gives 0 * -inf
    probs = _filtered(probs, params)
    if noise is None:
        tokens = _inverse_cdf(probs, uniform)
    else:
        tokens = _perturbed(logps, probs, uniform, noise).argmax(1, keepdim=True)
    return tokens[:, 0], logps.gather(1, tokens)[:, 0], entropy


def close_races(logits: Tensor, uniform: Tensor, params: SamplingParams, noise: Tensor) -> list[int]:
    """Return the rows in which rounding could decide which token wins under Gumbel-max."""
    logps = (logits / params.temperature).log_softmax(-1)
    probs = _filtered(logps.exp(), params)
    scores, leaders = _perturbed(logps, probs, uniform, noise).topk(2)
    size = logits.gather(1, leaders).abs().amax(1).clamp(min=16) / params.temperature
    close = scores[:, 0] - scores[:, 1] < _CLOSE * size
    return close.nonzero()[:, 0].tolist()


def kept_mass(probs: Tensor, params: SamplingParams) -> Tensor:
    """Return, for each row of `probs` [B, V], the probability that top-k and top-p keep."""
    return _filtered(probs, params).sum(-1)


def _filtered(probs: Tensor, params: SamplingParams) -> Tensor:
    """Return `probs` with 0 for the tokens that top-k and top-p leave out. Ties are all kept."""
    if params.top_k is not None and params.top_k < probs.shape[-1]:
        threshold = probs.topk(params.top_k).values[:, -1:]
        probs = probs * (probs >= threshold)
    if params.top_p < 1:
        ranked = probs.sort(descending=True).values
        mass_before = ranked.cumsum(-1) - ranked
        needed = mass_before < params.top_p * ranked.sum(-1, keepdim=True)
        last_needed = (needed.sum(-1, keepdim=True) - 1).clamp(min=0)
        probs = probs * (probs >= ranked.gather(1, last_needed))
    return probs


def _inverse_cdf(probs: Tensor, uniform: Tensor) -> Tensor:
    """Return [B, 1]: the token on which each uniform number falls. `probs` is overwritten."""
    cdf = probs.cumsum_(-1)
    # Strictly below the total, so that the search cannot pass the last token that is possible.
    target = uniform[:, None].clamp(max=1 - 2**-23) * cdf[:, -1:]
    return torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[-1] - 1)


def _perturbed(logps: Tensor, probs: Tensor, uniform: Tensor, noise: Tensor) -> Tensor:
    """Return the log-probs plus each row's window of the noise, and -inf where `probs` is 0."""
    starts = (uniform * _WINDOWS).long().clamp_(max=_WINDOWS - 1)
    windows = noise.unfold(0, logps.shape[1], 1).index_select(0, starts)
    return windows.add_(logps).masked_fill_(probs == 0, -torch.inf)


class FusedDraw:
    """`sample_tokens` as one Triton kernel.

    Its settings and its noise lie in tensors that never move, so one CUDA graph serves them all.
    """

    def __init__(self, model: Any) -> None:
        self._vocab = vocabulary.size(model)
        self._device = model.device
        self._settings = torch.zeros(4, device=self._device, dtype=torch.float32)
        self._noise = torch.zeros(_WINDOWS + self._vocab, device=self._device, dtype=torch.float32)

    def configure(self, params: SamplingParams, noise: Tensor | None) -> None:
        windows = 0 if noise is None else _WINDOWS
        settings = [params.temperature, params.top_k or 0, params.top_p, windows]
        self._settings.copy_(to_device(settings, self._device, torch.float32))
        if noise is not None:
            self._noise.copy_(noise)

    def __call__(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, ...]:
        """Return the tokens, as floats, with their log-probs and the entropy."""
        from minirl.ops.cuda import token_draw

        return token_draw.draw(logits, uniform, self._settings, self._noise).unbind(1)

    def check(self) -> None:
        """Raise `Unsupported` unless the kernel draws what torch does."""
        rng = seeds.generator(0)
        scores = rng.randn(8, self._vocab)
        for row in scores:  # eight tokens hold nearly all the mass, so rounding decides no draw
            row[rng.randint(len(row), size=8)] = np.linspace(24, 25, 8)
        logits = to_device(scores, self._device, torch.float32)
        uniform = to_device(np.linspace(0.03, 0.97, 8), self._device, torch.float32)
        gumbel = to_device(rng.gumbel(size=len(self._noise)), self._device, torch.float32)

        plain = SamplingParams(1, temperature=0.9, return_entropy=True)
        cases = [
            (plain, None),
            (replace(plain, top_k=3), None),
            (replace(plain, top_p=0.6), None),
            (plain, gumbel),
        ]
        for params, noise in cases:
            self.configure(params, noise)
            found = self(logits, uniform)
            expected = sample_tokens(logits, uniform, params, noise)
            for ours, torchs in zip(found, expected, strict=True):
                if torchs is None or not (ours - torchs).abs().max() < 1e-3:
                    raise Unsupported("draws other tokens with the Triton kernel")
