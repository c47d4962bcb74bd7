"""The decode loop. It keeps each sampled token's log-prob and throws the logits away."""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.batch import to_device
from minirl.errors import MinirlError
from minirl.models import selfcheck
from minirl.models.attention import NAME, use_attention
from minirl.models.decoding import Decoder, PackedDecoder
from minirl.models.graphs import CaptureFailed
from minirl.models.kernels import borrowed
from minirl.models.loading import context_length, quiet_transformers
from minirl.models.policy import Policy

LOOK_EVERY = {"cpu": 1}  # tokens between looks for ended rows. Elsewhere it is 8, since a look waits for the device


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
class Sampling:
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
    draws = np.random.RandomState(seed).random_sample((rows, new_tokens))  # numpy keeps this stream fixed
    return torch.from_numpy(draws).float()


def draw_tokens(logits: Tensor, uniform: Tensor, how: Sampling) -> tuple[Tensor, Tensor]:
    """Inverse-CDF sampling: tokens [B] and their log-probs."""
    logps = (logits if how.temperature == 1 else logits / how.temperature).log_softmax(-1)
    odds = logps.exp()
    if how.top_k is not None and how.top_k < odds.shape[-1]:
        odds = odds * (odds >= odds.topk(how.top_k).values[:, -1:])
    if how.top_p < 1:
        ranked = odds.sort(descending=True).values
        needed = ranked.cumsum(-1) - ranked < how.top_p * ranked.sum(-1, keepdim=True)
        odds = odds * (odds >= ranked.gather(1, (needed.sum(-1, keepdim=True) - 1).clamp(min=0)))
    cdf = odds.cumsum_(-1)
    # Strictly below the total, so that the search cannot run past the last token with any probability.
    target = uniform[:, None].clamp(max=1 - 2**-23) * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[-1] - 1)
    return tokens[:, 0], logps.gather(1, tokens)[:, 0]


def _end(tokens: list[int], since: int, how: Sampling) -> int | None:
    """The length at which a row first stops, looking from token `since` on."""
    reach = 1 + max((len(stop.encode()) for stop in how.stop), default=0)  # a token is at least a byte
    for length in range(since + 1, len(tokens) + 1):
        if tokens[length - 1] in how.stop_token_ids:
            return length
        if how.stop:
            tail = how.tokenizer.decode(tokens[max(0, length - reach) : length], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in how.stop):
                return length
    return None


def _decode(decoder: Decoder, draws: Tensor, how: Sampling) -> Generation:
    policy, prompts = decoder.policy, decoder.prompts
    device, shape = decoder.device, (len(prompts), how.max_new_tokens)
    following = decoder.start()
    tokens, logps = torch.zeros(shape, dtype=torch.long, device=device), torch.zeros(shape, device=device)
    values = None if policy.value_head is None else torch.zeros_like(logps)
    logits = logps.new_zeros(*shape, following.logits.shape[-1]) if how.return_logits else None
    rows, ends, seen = list(range(len(prompts))), {}, 0
    live, draws = to_device(rows, device), to_device(draws, device, draws.dtype)
    every = LOOK_EVERY.get(device.type, 8)
    for t in range(how.max_new_tokens):
        drawn, logps[live, t] = draw_tokens(following.logits, draws[live, t], how)
        tokens[live, t] = drawn
        if values is not None and policy.value_head is not None:
            values[live, t] = policy.value_head(following.hidden)
        if logits is not None:
            logits[live, t] = following.logits
        last = t + 1 == how.max_new_tokens
        if (how.stop or how.stop_token_ids) and (last or (t + 1) % every == 0):
            for row, so_far in zip(rows, tokens[live, : t + 1].tolist(), strict=True):
                if (end := _end(so_far, seen, how)) is not None:
                    ends[row] = end
            seen, going = t + 1, [slot for slot, row in enumerate(rows) if row not in ends]
            if not going:
                break
            if len(going) < len(rows) and not last:
                # Rows from the back fill the gaps, so that as little of the cache as possible moves.
                spare = (slot for slot in going if slot >= len(going))
                slots = [next(spare) if rows[slot] in ends else slot for slot in range(len(going))]
                decoder.keep(slots)
                rows, drawn = [rows[slot] for slot in slots], drawn[to_device(slots, device)]
                live = to_device(rows, device)
        if not last:
            following = decoder.step(drawn)
    lengths = to_device([ends.get(row, how.max_new_tokens) for row in range(len(prompts))], device)
    mask = torch.arange(how.max_new_tokens, device=device) < lengths[:, None]
    return Generation(
        tokens * mask,
        torch.where(mask, logps, 0),
        mask,
        to_device([row in ends for row in range(len(prompts))], device, torch.bool),
        None if logits is None else logits.masked_fill_(~mask[..., None], 0),
        None if values is None else torch.where(mask, values, 0),
    )


def _decode_group(policy: Policy, prompts: list[list[int]], draws: Tensor, how: Sampling) -> Generation:
    try:
        with contextlib.closing(policy.decoder(policy, prompts, how.max_new_tokens)) as decoder:
            return _decode(decoder, draws, how)
    except CaptureFailed as reason:
        selfcheck.report(policy.name, str(reason), "no CUDA graph")
        policy.decoder = PackedDecoder
    return _decode_group(policy, prompts, draws, how)


@torch.no_grad()
def sample(policy: Policy, prompts: list[list[int]], draws: Tensor, how: Sampling, batch_size: int) -> Generation:
    """`batch_size` rows at a time. Rows of like length go together, and so do those with the same prompt."""
    order = sorted(range(len(prompts)), key=lambda row: (-len(prompts[row]), prompts[row]))
    groups = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    with policy.sampling():
        pieces = [_decode_group(policy, [prompts[row] for row in rows], draws[rows], how) for rows in groups]
    back = to_device(order, policy.model.device).argsort()
    columns = ([getattr(piece, field.name) for piece in pieces] for field in fields(Generation))
    generation = Generation(*(None if column[0] is None else torch.cat(column)[back] for column in columns))  # type: ignore[arg-type]
    if generation.logprobs.isnan().any():
        raise MinirlError(f"{policy.name} gives logits that are not numbers, so there is nothing to sample from")
    return generation


# What each caller's model has proved, so that a second call does not check again.
_proved: "weakref.WeakKeyDictionary[Any, tuple[tuple, dict[str, Any]]]" = weakref.WeakKeyDictionary()


def _policy_of(model: Any) -> Policy:
    autocast = torch.is_autocast_enabled(model.device.type) and torch.get_autocast_dtype(model.device.type)
    state = model.dtype, model.device, autocast, len(list(model.modules()))
    if model in _proved and _proved[model][0] == state:
        policy = Policy.__new__(Policy)
        vars(policy).update(_proved[model][1], model=model)
        if not policy.layout.padded:
            use_attention(model, NAME)
        return policy
    policy = Policy(model, None, model.name_or_path or type(model).__name__, contextlib.nullcontext)
    _proved[model] = state, {"decoder": policy.decoder} | {k: v for k, v in vars(policy).items() if k != "model"}
    return policy


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_token_ids: Sequence[int] = (),
    stop: Sequence[str] = (),
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    return_logits: bool = False,
) -> Generation:
    """Sample from a transformers causal model, given lists of token ids. The model is left as it was.

    Nothing in its `generation_config` applies, its end token included. `stop` strings need the `tokenizer`.
    """
    rows = [[int(token) for token in prompt] for prompt in prompts]
    context = context_length(model.config)
    for wrong, message in (
        (not rows or not all(rows), "there must be a prompt, and each needs at least one token"),
        (max_new_tokens < 1, "max_new_tokens must be at least 1"),
        (not temperature > 0, "temperature must be above 0. For greedy decoding use top_k=1"),
        (top_k is not None and top_k < 1, "top_k must be at least 1"),
        (not 0 < top_p <= 1, "top_p must be above 0 and at most 1"),
        (batch_size is not None and batch_size < 1, "batch_size must be at least 1"),
        (stop and tokenizer is None, "stop strings need the tokenizer"),
        (
            context is not None and max(map(len, rows), default=0) + max_new_tokens > context,
            f"the longest prompt and max_new_tokens exceed the model's {context} positions",
        ),
    ):
        if wrong:
            raise ValueError(message)
    stop = [stop] if isinstance(stop, str) else stop
    how = Sampling(max_new_tokens, temperature, top_k, top_p, stop_token_ids, stop, tokenizer, return_logits)
    with quiet_transformers(), borrowed(model), torch.inference_mode(False):
        return sample(_policy_of(model), rows, uniforms(len(rows), max_new_tokens, seed), how, batch_size or len(rows))
