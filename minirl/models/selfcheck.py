"""A fast path proves itself against the model's own forward at start-up, or is not used."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minirl import console
from minirl.data.batch import Batch, Example
from minirl.errors import InputError, first_line
from minirl.models.attention import NAME, Attends, AttentionOptions, Unsupported, use_attention
from minirl.models.packing import FlashPacked, Layout, Packed, Padded, unmasked
from minirl.runtime import is_out_of_memory


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Make each module compute in float32. Its weights are cast for as long as it runs, and again in backward."""
    sources: dict[int, Tensor] = {}  # the weights, by the addresses of their copies

    def widen(weights: dict[str, Any], module: Any, args: Any) -> None:
        for name, weight in weights.items():
            module._parameters[name] = weight.float()
            sources[module._parameters[name].data_ptr()] = weight

    def restore(weights: dict[str, Any], module: Any, args: Any, output: Any) -> None:
        for name, weight in weights.items():
            sources.pop(module._parameters[name].data_ptr(), None)
            module._parameters[name] = weight

    def pack(x: Tensor) -> Any:
        weight = sources.get(x.untyped_storage().data_ptr())
        return x.detach() if weight is None else (weight, x.shape, x.stride(), x.storage_offset())

    def unpack(saved: Any) -> Tensor:
        return saved[0].detach().float().as_strided(*saved[1:]) if isinstance(saved, tuple) else saved

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            own = module.named_parameters(recurse=False)
            if weights := {name: p for name, p in own if p.dtype in (torch.bfloat16, torch.float16)}:
                stack.enter_context(module.register_forward_pre_hook(partial(widen, weights)))
                stack.enter_context(module.register_forward_hook(partial(restore, weights), always_call=True))
            if hasattr(module, "compute_dtype"):  # what bitsandbytes unpacks its weights to
                stack.callback(setattr, module, "compute_dtype", module.compute_dtype)
                vars(module)["compute_dtype"] = torch.float32
        stack.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield


class LogitTransform(NamedTuple):
    """What a model does to its head's output, as `linear_logprobs` takes it."""

    logit_scale: float
    softcap: float | None

    def __call__(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.logit_scale == 1 else raw.float() * self.logit_scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap


def probe(model: Any) -> Batch:
    """Uneven rows, one with two completions. No token is in two places."""
    size = model.get_input_embeddings().weight.shape[0]
    ids = [(3 + 7 * i) % size for i in range(17)]
    examples = [Example(ids[:3], [ids[3:6]]), Example(ids[6:11], [ids[11:13], ids[13:]])]
    return Batch(examples, model.device)


def large_probe(model: Any) -> Batch:
    """For compiled code, whose kernels are laid out for the sizes that it first sees."""
    return Batch(probe(model).examples * (64 if model.device.type == "cuda" else 4), model.device)


def is_half(model: Any) -> bool:
    return model.get_input_embeddings().weight.element_size() < 4 or torch.is_autocast_enabled(model.device.type)


def _distance(x: Tensor, y: Tensor) -> Tensor:
    return (x.float() - y.float()).norm()


def is_close(ours: Tensor, own: Tensor, tolerance: float) -> bool:
    return bool(_distance(ours, own) <= tolerance * own.float().norm())


def expect_close(
    ours: Tensor,
    own: Tensor,
    model: Any,
    failure: str,
    *,
    gradient: bool = False,
    exact: Callable[[], Tensor] | None = None,
) -> None:
    """Raise `failure` unless `ours` is right. A `gradient` has been through every layer twice, and has more room.

    In half precision two right results can lie far apart, as where a model's keys are very large. Each is then judged
    by its distance from the `exact` result in float32, and ours may be twice as far as the model's own.
    """
    half = is_half(model)
    if is_close(ours, own, (0.06 if half else 2e-4) * (4 if gradient else 1)):
        return
    if half and exact is not None:
        with contextlib.suppress(torch.OutOfMemoryError):  # the fallback needs no room for float32
            truth = exact()
            if _distance(ours, truth) <= 2 * _distance(own, truth) < torch.inf:
                return
    raise Unsupported(failure)


def require_triton(device: torch.device) -> None:
    """Raise unless minirl's Triton kernels suit the card."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported("is on a card older than Ampere, whose tensor cores Triton does not use")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("runs where Triton is not installed")


def failure_of(check: Callable[[], object]) -> str | None:
    """Why `check` fails, or None. Whatever a model raises on a path that it was not written for counts."""
    try:
        check()
    except Unsupported as reason:
        return str(reason)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"fails on that path ({type(error).__name__}: {first_line(error)})"
    return None


def report_fallback(name: str, reason: str | None, fallback: str) -> None:
    if reason is not None:
        console.note(f"{name}: using {fallback}, because it {reason}")


@contextlib.contextmanager
def text_alone(name: str) -> Iterator[None]:
    """Around a model's own forward, which complains in these ways of an input that it lacks."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{name} does not run on text alone: {first_line(error)}") from error


def choose_layout(model: Any, name: str) -> tuple[type[Layout], str | None]:
    """The fastest layout that gives the model's own hidden states, and why it is not a faster one.

    Leaves the model on the attention that the layout needs.
    """
    batch, stock = probe(model), model.config._attn_implementation
    rows, own = [(e.prompt, c) for e in batch.examples for c in e.completions], []
    # Eager attention has every feature of every model, but in half precision it can be the less accurate one.
    for attention in dict.fromkeys(["eager", stock] if is_half(model) else ["eager"]):
        with text_alone(name):
            own.append(_own_states(model, batch, attention))
    if not any(states.abs().max().isfinite() for states in own):
        advice = "In half precision it may overflow: set model.precision=fp32" if is_half(model) else "It is damaged"
        raise InputError(f"{name} gives hidden states that are not finite. {advice}")
    use_attention(model, NAME)
    gradients: list[Tensor] = []
    if (reason := failure_of(lambda: gradients.append(_check_packed(model, Packed(batch), own)))) is None:
        if model.device.type != "cuda":
            return Packed, None
        reason = failure_of(lambda: _check_flash(model, batch, own, gradients[0]))
        return Packed if reason else FlashPacked, reason
    prompt, completion = rows[0]
    for attention in dict.fromkeys([stock, "eager"]):
        use_attention(model, attention)
        with torch.no_grad():
            one, other = (
                _hidden(model, unmasked([prompt + end], model.device)) for end in (completion, rows[-1][1][:3])
            )
        if failure_of(partial(expect_close, one[0, : len(prompt)], other[0, : len(prompt)], model, "")) is None:
            return Padded, reason
    raise InputError(f"{name} is not a causal model: its outputs depend on later tokens")


def _hidden(model: Any, inputs: dict[str, Any]) -> Tensor:
    return model.base_model(**inputs, use_cache=False)[0]


@torch.no_grad()
def _own_states(model: Any, batch: Batch, attention: str) -> Tensor:
    """Return the hidden states that predict each completion, from one row at a time under a stock `attention`."""
    use_attention(model, attention)
    rows = [(example.prompt, completion) for example in batch.examples for completion in example.completions]
    return torch.cat([_hidden(model, unmasked([p + c], model.device))[0, len(p) - 1 : -1] for p, c in rows])


class _WindowRecorder:
    """Stands in for a layout, and notes each layer's window."""

    def __init__(self, layout: Packed) -> None:
        self.layout = layout
        self.windows: list[int | None] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.append(options.window)
        return self.layout.attend(q, k, v, options)


def _packed_pass(model: Any, layout: Packed, attends: Attends) -> tuple[Tensor, Tensor]:
    """Return the hidden states, and the gradient of the embeddings from those of all rows but the first."""
    embedded = []

    def watch(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        states = layout.gather(_hidden(model, layout.inputs | {"minirl_layout": attends}))
        first = layout.batch.examples[0]
        (gradient,) = torch.autograd.grad(states[len(first.completions[0]) :, 0].sum(), embedded[0])
    return states.detach(), gradient


def _check_packed(model: Any, layout: Packed, own: list[Tensor]) -> Tensor:
    """Returns a gradient of the embeddings."""
    recorder = _WindowRecorder(layout)
    ours, gradient = _packed_pass(model, layout, recorder)
    if not recorder.windows:
        raise Unsupported("does not use transformers' attention interface")
    # A gradient shows a leak between rows exactly, however small it is and whatever the precision.
    if gradient[0, : layout.sizes[0]].count_nonzero():
        raise Unsupported("carries state from token to token outside attention")
    _check_windows(model.config.get_text_config(), recorder.windows)

    def exact() -> Tensor:
        with in_float32(model), contextlib.ExitStack() as undo:
            undo.callback(use_attention, model, NAME)
            return _own_states(model, layout.batch, "eager")

    nearest = min(own, key=lambda states: float((states - ours).norm().nan_to_num(torch.inf)))
    expect_close(ours, nearest, model, "gives other results when rows are packed", exact=exact)
    with torch.no_grad():  # some devices then take another kernel
        scored = layout.gather(_hidden(model, layout.inputs))
    failure = "gives other results when rows are packed and no gradient is taken"
    expect_close(scored, ours, model, failure, exact=exact)
    return gradient


def _check_flash(model: Any, batch: Batch, own: list[Tensor], gradient: Tensor) -> None:
    if not is_half(model):
        raise Unsupported("runs in float32, and flash attention needs half precision")
    if torch.cuda.get_device_capability(model.device) < (8, 0):
        raise Unsupported("is on a card older than Ampere, which has no flash attention")

    def exact() -> Tensor:
        layout = Packed(batch)
        with in_float32(model):
            return _packed_pass(model, layout, layout)[1]

    ours = _check_packed(model, FlashPacked(batch), own)
    expect_close(ours, gradient, model, "gets other gradients from flash attention", gradient=True, exact=exact)


def _check_windows(config: Any, seen: list[int | None]) -> None:
    """A short probe cannot see a long window, so what the layers ask for is held against the config."""
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None) or None
    if getattr(config, "attention_chunk_size", None) or set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise Unsupported("has layers that are neither full nor sliding attention")
    expected = [kind == "sliding_attention" for kind in kinds] if kinds else [window is not None] * len(seen)
    if any(expected) and expected != [size is not None for size in seen]:
        raise Unsupported("does not tell its attention about its sliding window")


def declared_transform(model: Any) -> LogitTransform:
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return LogitTransform(scale, getattr(config, "final_logit_softcapping", None))


@torch.no_grad()
def check_head(model: Any, layout: type[Layout], logit_transform: LogitTransform) -> None:
    """The logits must be `logit_transform` of a plain linear map of the last hidden states."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        raise Unsupported(f"has an output head that is no plain linear layer ({type(head).__module__})")
    inputs, seen = layout(probe(model)).inputs, []

    def swap(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
        # Large made-up outputs show a cap that a probe's own small ones would not.
        ramp = torch.linspace(-200, 200, output.shape[-1], device=output.device).to(output.dtype).expand_as(output)
        seen.extend([args[0], ramp])
        return ramp.clone()

    with head.register_forward_hook(swap):
        logits = model(**inputs, use_cache=False).logits
    if len(seen) != 2 or logits.shape != seen[1].shape:
        raise Unsupported("does not take its logits straight from its output head")
    expect_close(_hidden(model, inputs), seen[0], model, "changes its hidden states before the output head")
    expect_close(logit_transform(seen[1]), logits, model, "changes its logits after the output head")
