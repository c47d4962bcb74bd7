"""Token ids in, sampled tokens and their log-probs out. The logits are thrown away."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minirl.core import seeds
from minirl.core.batch import to_device
from minirl.core.errors import MinirlError
from minirl.core.sizes import BatchSize
from minirl.models import selfcheck
from minirl.models.decoders import Decoder, GraphDecoder, PackedDecoder, StockDecoder, check_decoder
from minirl.models.graphs import CaptureFailed
from minirl.models.policy import Policy
from minirl.models.pretrained import quiet_transformers

STOP_CHECK_INTERVALS = {"cpu": 1}  # in tokens. Elsewhere it is 8, since each check waits for the device


@dataclass(frozen=True)
class Generation:
    """Generated positions only. Outside `mask` everything is 0."""

    tokens: Tensor  # [B, new], the token that ended a row included
    logprobs: Tensor  # [B, new], at the temperature, before top-k and top-p
    mask: Tensor  # [B, new]
    finished: Tensor  # [B]: whether the row met a stop, and was not cut off
    logits: Tensor | None = None  # [B, new, V], the model's own, on request
    values: Tensor | None = None  # [B, new], a shared critic's

    def completions(self) -> list[list[int]]:
        return [row[:length] for row, length in zip(self.tokens.tolist(), self.mask.sum(1).tolist(), strict=True)]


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


def uniforms(rows: int, new_tokens: int, *seed: int) -> Tensor:
    """One draw per row and position, made in advance so that a row's sample does not depend on its batch."""
    return torch.from_numpy(seeds.generator(*seed).random_sample((rows, new_tokens))).float()


def sample_tokens(logits: Tensor, uniform: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Inverse-CDF sampling: tokens [B] and their log-probs."""
    logps = (logits if params.temperature == 1 else logits / params.temperature).log_softmax(-1)
    probs = logps.exp()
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
    return tokens[:, 0], logps.gather(1, tokens)[:, 0]


def _stop_length(tokens: list[int], since: int, params: SamplingParams) -> int | None:
    """The length at which a row first stops, looking from token `since` on."""
    reach = 1 + max((len(stop.encode()) for stop in params.stop), default=0)  # a token is at least a byte
    for length in range(since + 1, len(tokens) + 1):
        if tokens[length - 1] in params.stop_token_ids:
            return length
        if params.stop:
            tail = params.tokenizer.decode(tokens[max(0, length - reach) : length], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in params.stop):
                return length
    return None


def _decode(decoder: Decoder, draws: Tensor, params: SamplingParams) -> Generation:
    policy, prompts = decoder.policy, decoder.prompts
    device, shape = decoder.device, (len(prompts), params.max_new_tokens)
    output = decoder.start()
    tokens, logps = torch.zeros(shape, dtype=torch.long, device=device), torch.zeros(shape, device=device)
    values = None if policy.value_head is None else torch.zeros_like(logps)
    logits = logps.new_zeros(*shape, output.logits.shape[-1]) if params.return_logits else None
    rows, ends, seen = list(range(len(prompts))), {}, 0
    active, draws = to_device(rows, device), to_device(draws, device, draws.dtype)
    every = STOP_CHECK_INTERVALS.get(device.type, 8)
    for t in range(params.max_new_tokens):
        sampled, logps[active, t] = sample_tokens(output.logits, draws[active, t], params)
        tokens[active, t] = sampled
        if values is not None and policy.value_head is not None:
            values[active, t] = policy.value_head(output.hidden)
        if logits is not None:
            logits[active, t] = output.logits
        last = t + 1 == params.max_new_tokens
        if (params.stop or params.stop_token_ids) and (last or (t + 1) % every == 0):
            for row, so_far in zip(rows, tokens[active, : t + 1].tolist(), strict=True):
                if (end := _stop_length(so_far, seen, params)) is not None:
                    ends[row] = end
            seen, unfinished = t + 1, [slot for slot, row in enumerate(rows) if row not in ends]
            if not unfinished:
                break
            if len(unfinished) < len(rows) and not last:
                # Rows from the back fill the gaps, so that as little of the cache as possible moves.
                movable = (slot for slot in unfinished if slot >= len(unfinished))
                slots = [next(movable) if rows[slot] in ends else slot for slot in range(len(unfinished))]
                decoder.keep(slots)
                rows, sampled = [rows[slot] for slot in slots], sampled[to_device(slots, device)]
                active = to_device(rows, device)
        if not last:
            output = decoder.step(sampled)
    lengths = to_device([ends.get(row, params.max_new_tokens) for row in range(len(prompts))], device)
    mask = torch.arange(params.max_new_tokens, device=device) < lengths[:, None]
    return Generation(
        tokens * mask,
        torch.where(mask, logps, 0),
        mask,
        to_device([row in ends for row in range(len(prompts))], device, torch.bool),
        None if logits is None else logits.masked_fill_(~mask[..., None], 0),
        None if values is None else torch.where(mask, values, 0),
    )


class Engine:
    """Samples from a policy, by the fastest decoder that passes its check."""

    def __init__(
        self, policy: Policy, batch_size: BatchSize, *, compiled: bool = False, decoder: type[Decoder] | None = None
    ) -> None:
        """With `compiled`, compiled layers serve the decode step too. `decoder` is one that was proved before."""
        self.policy, self.batch_size, self.compiled = policy, batch_size, compiled and policy.compiled is not None
        self.decoder = decoder or self._choose_decoder()

    def _choose_decoder(self) -> type[Decoder]:
        def passes(kind: type[Decoder], fallback: str) -> bool:
            with self.policy.sampling(compiled=self.compiled), quiet_transformers():
                reason = selfcheck.failure_of(partial(check_decoder, self.policy, kind))
            selfcheck.report_fallback(self.policy.name, reason, fallback)
            return reason is None

        cached = StockDecoder if self.policy.layout.padded else PackedDecoder
        self.compiled = self.compiled and passes(cached, "uncompiled layers to sample")
        if not self.compiled and not passes(cached, "no cache to sample"):
            return Decoder
        on_cuda = self.policy.model.device.type == "cuda"
        return GraphDecoder if cached is PackedDecoder and on_cuda and passes(GraphDecoder, "no CUDA graph") else cached

    def generate(self, prompts: list[list[int]], draws: Tensor, params: SamplingParams) -> Generation:
        """`draws` are the rows' `uniforms`. Rows of like length, and so those with the same prompt, go together."""
        order = sorted(range(len(prompts)), key=lambda row: (-len(prompts[row]), prompts[row]))

        def work() -> list[Generation]:
            size = self.batch_size.value
            groups = (order[start : start + size] for start in range(0, len(order), size))
            with self.policy.sampling(compiled=self.compiled):
                return [self._decode_batch([prompts[row] for row in rows], draws[rows], params) for rows in groups]

        pieces = self.batch_size.retry_on_oom(work, len(prompts), 1)
        back = to_device(order, self.policy.model.device).argsort()
        columns = ([getattr(piece, field.name) for piece in pieces] for field in fields(Generation))
        generation = Generation(*(None if column[0] is None else torch.cat(column)[back] for column in columns))  # type: ignore[arg-type]
        if generation.logprobs.isnan().any():
            raise MinirlError(
                f"{self.policy.name} gives logits that are not numbers, so there is nothing to sample from"
            )
        return generation

    def _decode_batch(self, prompts: list[list[int]], draws: Tensor, params: SamplingParams) -> Generation:
        try:
            with contextlib.closing(self.decoder(self.policy, prompts, params.max_new_tokens)) as decoder:
                return _decode(decoder, draws, params)
        except CaptureFailed as reason:
            selfcheck.report_fallback(self.policy.name, str(reason), "no CUDA graph")
            self.decoder = PackedDecoder
        return self._decode_batch(prompts, draws, params)
