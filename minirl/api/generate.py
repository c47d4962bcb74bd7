"""`minirl.generate`: the engine on a caller's own model, which is left as it was."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl import seeds
from minirl.allocation import BatchSize
from minirl.data.batch import to_device
from minirl.engine.generator import Engine, Paths, Sample, generate_all
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.models.attention import NAME, use_attention
from minirl.models.fast_layers import use_fast_layers
from minirl.models.policy import Policy
from minirl.models.source import context_length, quiet_transformers


@dataclass(frozen=True)
class Generation:
    """Generated positions only. Outside `mask` everything is 0."""

    tokens: Tensor  # [B, new], the token that ended a row included
    logprobs: Tensor  # [B, new], at the temperature, before top-k and top-p
    mask: Tensor  # [B, new]
    finished: Tensor  # [B]: whether the row met a stop, and was not cut off
    logits: Tensor | None = None  # [B, new, V], the model's own, on request

    def completions(self) -> list[list[int]]:
        """Return each row's tokens, without the padding."""
        lengths = self.mask.sum(1).tolist()
        return [row[:length] for row, length in zip(self.tokens.tolist(), lengths, strict=True)]

    @classmethod
    def of(cls, samples: list[Sample], new_tokens: int, device: torch.device) -> "Generation":
        """Return the samples as tensors that are padded to `new_tokens`."""
        shape = len(samples), new_tokens
        tokens = np.zeros(shape, int)
        logprobs = np.zeros(shape, np.float32)
        mask = np.zeros(shape, bool)
        first = samples[0].logits
        logits = None if first is None else first.new_zeros(*shape, first.shape[1])
        for row, sample in enumerate(samples):
            length = len(sample.tokens)
            tokens[row, :length] = sample.tokens
            logprobs[row, :length] = sample.scores[:, 0]
            mask[row, :length] = True
            if logits is not None and sample.logits is not None:
                logits[row, :length] = sample.logits
        return cls(
            tokens=to_device(tokens, device),
            logprobs=to_device(logprobs, device, torch.float32),
            mask=to_device(mask, device, torch.bool),
            finished=to_device([sample.stopped for sample in samples], device, torch.bool),
            logits=logits,
        )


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
    """Sample from a transformers causal model, given lists of token ids.

    The model is left as it was. Nothing in its `generation_config` applies, its end token included.
    `stop` strings need the `tokenizer`.
    """
    rows = [list(map(int, prompt)) for prompt in prompts]
    if not rows or not all(rows):
        raise ValueError("there must be a prompt, and each needs at least one token")
    if max_new_tokens < 1:
        raise ValueError("max_new_tokens must be at least 1")
    if not temperature > 0:
        raise ValueError("temperature must be above 0. For greedy decoding use top_k=1")
    if top_k is not None and top_k < 1:
        raise ValueError("top_k must be at least 1")
    if not 0 < top_p <= 1:
        raise ValueError("top_p must be above 0 and at most 1")
    if batch_size is not None and batch_size < 1:
        raise ValueError("batch_size must be at least 1")
    if stop and tokenizer is None:
        raise ValueError("stop strings need the tokenizer")
    context = context_length(model.config)
    if context is not None and max(map(len, rows)) + max_new_tokens > context:
        raise ValueError(f"the longest prompt and max_new_tokens exceed the model's {context} positions")

    params = SamplingParams(
        max_new_tokens,
        temperature,
        top_k,
        top_p,
        stop_token_ids=() if stop_token_ids is None else stop_token_ids,
        stop=[stop] if isinstance(stop, str) else stop or (),
        tokenizer=tokenizer,
        return_logits=return_logits,
    )
    draws = uniforms(len(rows), max_new_tokens, seeds.generator(seed))
    slots = batch_size or len(rows)
    with quiet_transformers(), torch.inference_mode(False), _borrowed(model, slots) as engine:
        samples = generate_all(engine, rows, params, draws)
        return Generation.of(samples, max_new_tokens, model.device)


@dataclass
class _Proved:
    """The checks that a model has passed, so that a second call does not make them again.

    It must not refer to the model, which could then never be freed.
    """

    conditions: tuple
    layers: dict[str, bool] = field(default_factory=dict)
    policy: Policy | None = None
    paths: Paths | None = None


_proved: "weakref.WeakKeyDictionary[Any, _Proved]" = weakref.WeakKeyDictionary()


def _proved_for(model: Any) -> _Proved:
    """Return what the model has passed, which is nothing if it or the precision has changed."""
    device = model.device
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    conditions = model.dtype, device, autocast, len(list(model.modules()))
    if model not in _proved or _proved[model].conditions != conditions:
        _proved[model] = _Proved(conditions)
    return _proved[model]


@contextlib.contextmanager
def _borrowed(model: Any, slots: int) -> Iterator[Engine]:
    """Give an engine on the model, without dropout and with the fast layers, and then undo that.

    The fields are set directly, since `eval()` and `set_attn_implementation` can fetch kernels from
    the hub and install them.
    """
    proved = _proved_for(model)
    name = model.name_or_path or type(model).__name__
    with contextlib.ExitStack() as undo:
        if model.device.type == "cuda":
            # Triton launches on the current card, wherever its tensors are.
            undo.enter_context(torch.cuda.device(model.device))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if hasattr(module, "set_attn_implementation"):
                for config in _with_sub_configs(module.config):
                    attention = config._attn_implementation
                    undo.callback(setattr, config, "_attn_implementation_internal", attention)
        for module in use_fast_layers(model, name, gradients=False, verdicts=proved.layers):
            undo.callback(delattr, module, "forward")

        if proved.policy is None:
            policy = Policy(model, None, name, contextlib.nullcontext)
        else:
            policy = proved.policy.with_model(model)
        if not policy.layout.padded:
            use_attention(model, NAME)
        engine = Engine(policy, BatchSize("batch_size", slots, model.device), paths=proved.paths)
        proved.policy = policy.with_model(None)
        proved.paths = engine.paths
        yield engine


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        inner = getattr(config, name, None)
        if inner is not None:
            yield from _with_sub_configs(inner)
