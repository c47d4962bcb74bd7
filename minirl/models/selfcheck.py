"""Checks at start-up: a fast path proves itself against the model's own forward, or is not used.

transformers has hundreds of families, and no list of which ones a fast path suits would stay true.
A check runs both ways on a small probe, and raises `Unsupported` with the reason if they differ.
"""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minirl import console
from minirl.allocation import is_out_of_memory
from minirl.data.batch import Batch, Example
from minirl.errors import InputError, first_line
from minirl.models import vocabulary
from minirl.models.attention import NAME, AttentionOptions, Unsupported, use_attention
from minirl.models.packing import FlashPacked, Layout, Packed, Padded, unmasked

# The relative distances within which two results count as equal.
_FLOAT32_TOLERANCE = 2e-4
_HALF_TOLERANCE = 0.06
_AMPERE = 8, 0  # its compute capability


# What every check uses


def probe(model: Any) -> Batch:
    """Return a batch of uneven rows, one with two completions. No token is in two places."""
    size = vocabulary.size(model)
    ids = [(3 + 7 * i) % size for i in range(17)]
    examples = [Example(ids[:3], [ids[3:6]]), Example(ids[6:11], [ids[11:13], ids[13:]])]
    return Batch(examples, model.device)


def large_probe(model: Any) -> Batch:
    """Return a probe for compiled code, whose kernels are tuned to the sizes that it first sees."""
    copies = 64 if model.device.type == "cuda" else 4
    return Batch(probe(model).examples * copies, model.device)


def failure_of(check: Callable[[], object]) -> str | None:
    """Return why `check` fails, or None if it passes."""
    try:
        check()
    except Exception as error:
        return reason_for(error)
    return None


def reason_for(error: Exception) -> str:
    """Return a check's error as the reason for a fallback.

    A model may raise anything on a path that it was not written for, so every error counts, except
    for a lack of memory, which is raised again.
    """
    if isinstance(error, Unsupported):
        return str(error)
    if is_out_of_memory(error):
        raise error
    return f"fails on that path ({type(error).__name__}: {first_line(error)})"


def report_fallback(name: str, reason: str | None, fallback: str) -> None:
    """Tell the user that the model `name` takes a slower path, if there is a `reason`."""
    if reason is not None:
        console.note(f"{name}: using {fallback}, because it {reason}")


def is_half(model: Any) -> bool:
    """Return whether the model now computes in half precision, by its weights or by autocast."""
    has_half_weights = model.get_input_embeddings().weight.element_size() < 4
    return has_half_weights or torch.is_autocast_enabled(model.device.type)


def _distance(x: Tensor, y: Tensor) -> Tensor:
    return (x.float() - y.float()).norm()


def is_close(ours: Tensor, own: Tensor, tolerance: float) -> bool:
    """Return whether `ours` is within `tolerance` of the model's `own`, relative to its norm."""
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
    """Raise `Unsupported(failure)` unless `ours` is as right as the model's `own` result.

    In half precision two right results can lie far apart, as where a model's keys are very large.
    Each is then judged by its distance from the `exact` result in float32, and ours may be twice as
    far as the model's own.
    """
    half = is_half(model)
    tolerance = _HALF_TOLERANCE if half else _FLOAT32_TOLERANCE
    if gradient:  # it has been through every layer twice
        tolerance *= 4
    if is_close(ours, own, tolerance):
        return
    if half and exact is not None:
        with contextlib.suppress(torch.OutOfMemoryError):  # the fallback needs no room for float32
            truth = exact()
            if _distance(ours, truth) <= 2 * _distance(own, truth) < torch.inf:
                return
    raise Unsupported(failure)


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Make the model compute in float32, without the memory for a float32 copy of it.

    A module's weights are cast for as long as it runs. Autograd is given the originals to save, and
    they are cast again for the backward pass.
    """
    originals: dict[int, Tensor] = {}  # by the addresses of their casts

    def cast(weights: dict[str, Any], module: Any, args: Any) -> None:
        for name, weight in weights.items():
            module._parameters[name] = weight.float()
            originals[module._parameters[name].data_ptr()] = weight

    def restore(weights: dict[str, Any], module: Any, args: Any, output: Any) -> None:
        for name, weight in weights.items():
            originals.pop(module._parameters[name].data_ptr(), None)
            module._parameters[name] = weight

    def pack(x: Tensor) -> Any:
        weight = originals.get(x.untyped_storage().data_ptr())
        if weight is None:
            return x.detach()
        return weight, x.shape, x.stride(), x.storage_offset()

    def unpack(saved: Any) -> Tensor:
        if not isinstance(saved, tuple):
            return saved
        weight, shape, stride, offset = saved
        return weight.detach().float().as_strided(shape, stride, offset)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            own = module.named_parameters(recurse=False)
            halves = {name: w for name, w in own if w.dtype in (torch.bfloat16, torch.float16)}
            if halves:
                before = module.register_forward_pre_hook(partial(cast, halves))
                stack.enter_context(before)
                after = module.register_forward_hook(partial(restore, halves), always_call=True)
                stack.enter_context(after)
            if hasattr(module, "compute_dtype"):  # what bitsandbytes unpacks its weights to
                stack.callback(setattr, module, "compute_dtype", module.compute_dtype)
                vars(module)["compute_dtype"] = torch.float32
        device = next(model.parameters()).device
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield


def require_triton(device: torch.device) -> None:
    """Raise `Unsupported` unless minirl's Triton kernels suit the card."""
    if torch.cuda.get_device_capability(device) < _AMPERE:
        raise Unsupported("is on a card older than Ampere, whose tensor cores Triton does not use")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("runs where Triton is not installed")


@contextlib.contextmanager
def text_alone(name: str) -> Iterator[None]:
    """Explain the errors by which a model's own forward complains of an input that it lacks."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{name} does not run on text alone: {first_line(error)}") from error


# The layout of a batch


def choose_layout(model: Any, name: str) -> tuple[type[Layout], str | None]:
    """Return the fastest layout that gives the model's own hidden states, and why no faster one.

    The model is left on the attention that the layout needs.
    """
    batch = probe(model)
    stock = model.config._attn_implementation

    # Eager attention has every feature of every model. In half precision it can be the less
    # accurate one, so the stock attention's results count as the model's own too.
    attentions = ["eager"]
    if is_half(model) and stock != "eager":
        attentions.append(stock)
    with text_alone(name):
        own = [_own_states(model, batch, attention) for attention in attentions]
    if not any(states.abs().max().isfinite() for states in own):
        advice = "It is damaged"
        if is_half(model):
            advice = "In half precision it may overflow: set model.precision=fp32"
        raise InputError(f"{name} gives hidden states that are not finite. {advice}")

    use_attention(model, NAME)
    gradients: list[Tensor] = []
    reason = failure_of(lambda: gradients.append(_check_packed(model, Packed(batch), own)))
    if reason is not None:
        _use_causal_attention(model, name, batch, stock)
        return Padded, reason
    if model.device.type != "cuda":
        return Packed, None
    reason = failure_of(lambda: _check_flash(model, batch, own, gradients[0]))
    return (Packed if reason else FlashPacked), reason


def _hidden(model: Any, inputs: dict[str, Any]) -> Tensor:
    return model.base_model(**inputs, use_cache=False)[0]


@torch.no_grad()
def _own_states(model: Any, batch: Batch, attention: str) -> Tensor:
    """Return the states that predict each completion, a row at a time under a stock `attention`."""
    use_attention(model, attention)
    states = []
    for example in batch.examples:
        for completion in example.completions:
            hidden = _hidden(model, unmasked([example.prompt + completion], model.device))
            states.append(hidden[0, len(example.prompt) - 1 : -1])
    return torch.cat(states)


@torch.no_grad()
def _use_causal_attention(model: Any, name: str, batch: Batch, stock: str) -> None:
    """Put the model on a stock attention under which a prompt's states ignore what follows it."""
    prompt = batch.examples[0].prompt
    ending = batch.examples[0].completions[0]
    other_ending = batch.examples[-1].completions[-1][: len(ending)]

    def prompt_states(following: list[int]) -> Tensor:
        return _hidden(model, unmasked([prompt + following], model.device))[0, : len(prompt)]

    for attention in dict.fromkeys([stock, "eager"]):
        use_attention(model, attention)
        one = prompt_states(ending)
        other = prompt_states(other_ending)
        if failure_of(partial(expect_close, one, other, model, "")) is None:
            return
    raise InputError(f"{name} is not a causal model: its outputs depend on later tokens")


class _WindowRecorder:
    """A layout that notes the sliding window that each layer asks for."""

    def __init__(self, layout: Packed) -> None:
        self.layout = layout
        self.windows: list[int | None] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.append(options.window)
        return self.layout.attend(q, k, v, options)


def _packed_pass(model: Any, layout: Packed) -> tuple[Tensor, Tensor]:
    """Return the hidden states, and the embeddings' gradient from all rows but the first."""
    embedded = []

    def make_leaf(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # some models change their embeddings in place

    first_row = len(layout.batch.examples[0].completions[0])
    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(make_leaf):
        states = layout.gather(_hidden(model, layout.inputs | {"minirl_layout": layout}))
        (gradient,) = torch.autograd.grad(states[first_row:, 0].sum(), embedded[0])
    return states.detach(), gradient


def _check_packed(model: Any, layout: Packed, own: list[Tensor]) -> Tensor:
    """Check that `layout` gives one of the model's `own` results, and return its gradient."""
    ours, gradient = _packed_pass(model, layout)
    recorder = _WindowRecorder(layout)
    with torch.no_grad():  # some devices then take another kernel
        scored = layout.gather(_hidden(model, layout.inputs | {"minirl_layout": recorder}))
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

    def distance(states: Tensor) -> float:
        return float((states - ours).norm().nan_to_num(torch.inf))

    failure = "gives other results when rows are packed"
    expect_close(ours, min(own, key=distance), model, failure, exact=exact)
    expect_close(scored, ours, model, f"{failure} and no gradient is taken", exact=exact)
    return gradient


def _check_windows(config: Any, asked: list[int | None]) -> None:
    """Check the layers' windows against the config, since a short probe cannot see a long one."""
    kinds = getattr(config, "layer_types", None) or ()
    other_kinds = set(kinds) - {"full_attention", "sliding_attention"}
    if other_kinds or getattr(config, "attention_chunk_size", None):
        raise Unsupported("has layers that are neither full nor sliding attention")
    if kinds:
        should_slide = [kind == "sliding_attention" for kind in kinds]
    else:
        has_window = bool(getattr(config, "sliding_window", None))
        should_slide = [has_window for _ in asked]
    slides = [window is not None for window in asked]
    if any(should_slide) and slides != should_slide:
        raise Unsupported("does not tell its attention about its sliding window")


def _check_flash(model: Any, batch: Batch, own: list[Tensor], gradient: Tensor) -> None:
    """Check that flash attention gives the model's `own` results, and plain packing's gradient."""
    if not is_half(model):
        raise Unsupported("runs in float32, and flash attention needs half precision")
    if torch.cuda.get_device_capability(model.device) < _AMPERE:
        raise Unsupported("is on a card older than Ampere, which has no flash attention")

    def exact() -> Tensor:
        layout = Packed(batch)
        with in_float32(model):
            return _packed_pass(model, layout)[1]

    ours = _check_packed(model, FlashPacked(batch), own)
    failure = "gets other gradients from flash attention"
    expect_close(ours, gradient, model, failure, gradient=True, exact=exact)


# The output head


class HeadScaling(NamedTuple):
    """What a model does to its head's output, in the terms of `ops.linear_logprobs`."""

    logit_scale: float
    softcap: float | None

    def __call__(self, raw: Tensor) -> Tensor:
        """Return the float32 logits for the head's `raw` output."""
        logits = raw.float()
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.softcap is None:
            return logits
        return (logits / self.softcap).tanh() * self.softcap


def declared_transform(model: Any) -> HeadScaling:
    """Return what the model's config says that it does to its head's output."""
    config = model.config.get_text_config()
    multiplier = getattr(config, "logit_scale", None) or 1.0  # as in Cohere
    divisor = getattr(config, "logits_scaling", None) or 1.0  # as in Granite
    return HeadScaling(multiplier / divisor, getattr(config, "final_logit_softcapping", None))


@torch.no_grad()
def check_head(model: Any, layout: type[Layout], logit_transform: HeadScaling) -> None:
    """Check that the logits are `logit_transform` of a linear map of the last hidden states."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        raise Unsupported(f"has an output head that is no plain linear layer ({type(head).__module__})")
    inputs = layout(probe(model)).inputs
    head_inputs = []
    head_outputs = []

    def replace_output(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
        # Large made-up outputs show a cap that a probe's own small ones would not.
        ramp = torch.linspace(-200, 200, output.shape[-1], device=output.device)
        ramp = ramp.to(output.dtype).expand_as(output)
        head_inputs.append(args[0])
        head_outputs.append(ramp)
        return ramp.clone()

    with head.register_forward_hook(replace_output):
        logits = model(**inputs, use_cache=False).logits
    if len(head_outputs) != 1 or logits.shape != head_outputs[0].shape:
        raise Unsupported("does not take its logits straight from its output head")
    hidden = _hidden(model, inputs)
    expect_close(hidden, head_inputs[0], model, "changes its hidden states before the output head")
    expected = logit_transform(head_outputs[0])
    expect_close(expected, logits, model, "changes its logits after the output head")
