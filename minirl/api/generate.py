"""`minirl.generate`: the engine on a caller's own model, which is left as it was."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from minirl.engine.generator import Engine, Generation, Paths
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.models.attention import NAME, use_attention
from minirl.models.fast_layers import use_fast_layers
from minirl.models.policy import Policy
from minirl.models.source import context_length, quiet_transformers
from minirl.runtime import BatchSize


@dataclass
class _Proved:
    """What a model has passed, so that a second call does not check again. It must not refer to the model."""

    conditions: tuple
    layers: dict[str, bool] = field(default_factory=dict)
    policy: Policy | None = None
    paths: Paths | None = None


_proved: "weakref.WeakKeyDictionary[Any, _Proved]" = weakref.WeakKeyDictionary()


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)


@contextlib.contextmanager
def _borrowed(model: Any, batch_size: int) -> Iterator[Engine]:
    """An engine on the model, without dropout and with the fast layers.

    The fields are set directly: `eval()` and `set_attn_implementation` can fetch kernels from the hub and install them.
    """
    autocast = torch.is_autocast_enabled(model.device.type) and torch.get_autocast_dtype(model.device.type)
    conditions = model.dtype, model.device, autocast, len(list(model.modules()))
    if model not in _proved or _proved[model].conditions != conditions:
        _proved[model] = _Proved(conditions)
    proved, name = _proved[model], model.name_or_path or type(model).__name__
    with contextlib.ExitStack() as undo:
        if model.device.type == "cuda":  # Triton launches on the current card, wherever its tensors are
            undo.enter_context(torch.cuda.device(model.device))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            for config in _configs(module.config) if hasattr(module, "set_attn_implementation") else ():
                undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
        for module in use_fast_layers(model, name, gradients=False, verdicts=proved.layers):
            undo.callback(delattr, module, "forward")
        policy = proved.policy.with_model(model) if proved.policy else Policy(model, None, name, contextlib.nullcontext)
        if not policy.layout.padded:
            use_attention(model, NAME)
        engine = Engine(policy, BatchSize("batch_size", batch_size, model.device), paths=proved.paths)
        proved.policy = policy.with_model(None)
        proved.paths = engine.paths
        yield engine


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
    stop = [stop] if isinstance(stop, str) else stop or ()
    stop_token_ids = () if stop_token_ids is None else stop_token_ids
    params = SamplingParams(max_new_tokens, temperature, top_k, top_p, stop_token_ids, stop, tokenizer, return_logits)
    with quiet_transformers(), torch.inference_mode(False), _borrowed(model, batch_size or len(rows)) as engine:
        return engine.generate(rows, uniforms(len(rows), max_new_tokens, seed), params)
