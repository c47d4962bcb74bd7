"""A causal language model as recipes see it: per-token log-probs."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl import ops
from minirl.batch import Batch
from minirl.models import selfcheck
from minirl.models.decoding import Decoder, GraphDecoder, Next, PackedDecoder, StockDecoder, check_decoder
from minirl.models.head import Head
from minirl.models.loading import quiet_transformers
from minirl.models.network import Autocast, Network
from minirl.ops.matmul import operand_dtype, wide_product


class PolicyOutput(NamedTuple):
    """Each [N, T]."""

    logps: Tensor
    entropy: Tensor
    values: Tensor | None  # with a shared critic


class Policy(Network):
    temperature = 1.0
    compiles_sampling = False  # whether compiled layers also serve the decode step
    value_head: Head | None = None
    _head_weight: Tensor | None = None  # while sampling

    def __init__(self, model: Any, tokenizer: Any, name: str, autocast: Autocast) -> None:
        super().__init__(model, tokenizer, name, autocast)
        shaping = selfcheck.declared_shaping(model)
        with autocast(), quiet_transformers():
            reason = selfcheck.why_not(lambda: selfcheck.check_head(model, self.layout, shaping))
        selfcheck.report(self.name, reason, "its own logits")
        self.shaping = None if reason else shaping
        self._cast_in_each_pass = self._find_casts() if model.device.type == "cuda" else []

    def logprobs(self, batch: Batch) -> Tensor:
        """[N, T]: the log-prob of each token of each completion."""
        layout = self.layout(batch)
        return layout.spread(self._score(layout, entropy=False)[0])

    def outputs(self, batch: Batch) -> PolicyOutput:
        """The log-probs, with the entropy at each token and a shared critic's values."""
        layout = self.layout(batch)
        logps, entropy, hidden = self._score(layout, entropy=True)
        values = None if self.value_head is None else layout.spread(self.value_head(hidden))
        return PolicyOutput(layout.spread(logps), layout.spread(entropy), values)

    def _score(self, layout: Any, *, entropy: bool) -> tuple[Tensor, Any, Tensor]:
        if self.shaping is None:
            logits, hidden = self.next(layout.inputs, layout.read)
            logits = logits / self.temperature
            spread = torch.distributions.Categorical(logits=logits, validate_args=False).entropy() if entropy else None
            return ops.selective_log_softmax(logits, layout.targets), spread, hidden
        hidden, head = layout.read(self.hidden(layout.inputs)), self.model.get_output_embeddings()
        options = {
            "bias": head.bias,
            "temperature": self.temperature,
            "compile": self.compiled is not None,
            **self.shaping._asdict(),
        }
        with self.autocast():
            if entropy:
                return *ops.linear_logprobs(hidden, head.weight, layout.targets, return_entropy=True, **options), hidden
            return ops.linear_logprobs(hidden, head.weight, layout.targets, **options), None, hidden

    def next(self, inputs: dict[str, Any], read: Callable[[Tensor], Tensor]) -> Next:
        """The logits and hidden states at the places that `read` picks."""
        with self.autocast():
            if self.shaping is None:
                output = self.model(**inputs, use_cache=False, output_hidden_states=True)
                return Next(read(output.logits).float(), read(output.hidden_states[-1]))
        hidden = read(self.hidden(inputs))
        return Next(self.logits(hidden), hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """[B, V] from [B, H], with the arithmetic of training's head. Only with `shaping`, and without gradients."""
        assert self.shaping is not None
        head = self.model.get_output_embeddings()
        weight = self._head_operand() if self._head_weight is None else self._head_weight
        with torch.autocast(hidden.device.type, enabled=False):
            return self.shaping(wide_product(hidden.to(weight.dtype), weight, head.bias))

    def _head_operand(self) -> Tensor:
        weight = self.model.get_output_embeddings().weight.detach()
        with self.autocast():
            return weight.to(operand_dtype(weight))

    @torch.no_grad()
    def _find_casts(self) -> list[tuple[str, torch.dtype]]:
        """The linear layers whose float32 weights are multiplied in half precision."""
        from transformers.pytorch_utils import Conv1D

        found = {}

        def note(name: str, module: Any, args: Any, output: Tensor) -> None:
            if module.weight.dtype == torch.float32 and output.element_size() == 2:
                found[name] = output.dtype

        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if type(module) in (torch.nn.Linear, Conv1D):
                    hooks.enter_context(module.register_forward_hook(partial(note, name)))
            self.hidden(self.layout(selfcheck.probe(self.model)).inputs)
        return list(found.items())

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Casts each weight once, and not once per token. Autocast's own cache does not reach into compiled code."""
        with contextlib.ExitStack() as stack, torch.no_grad(), self.autocast():
            if self.compiled and not self.compiles_sampling:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(setattr, self, "_head_weight", self._head_weight)
            self._head_weight = None if self.shaping is None else self._head_operand()
            for name, dtype in self._cast_in_each_pass:
                for weight in self.model.get_submodule(name).parameters():
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.data = weight.data.to(dtype)
            yield

    @torch.no_grad()
    def logit_size(self) -> float:
        """How far from 0 the likeliest token's logit typically is. Softmax ignores that, but rounding does not."""
        layout = self.layout(selfcheck.probe(self.model))
        return float(self.next(layout.inputs, layout.read).logits.amax(-1).abs().median())

    @cached_property
    def decoder(self) -> type[Decoder]:
        """The fastest way to decode that passes its check."""

        def passes(kind: type[Decoder], fallback: str) -> bool:
            with self.sampling(), quiet_transformers():
                reason = selfcheck.why_not(partial(check_decoder, self, kind))
            selfcheck.report(self.name, reason, fallback)
            return reason is None

        cached = StockDecoder if self.layout.padded else PackedDecoder
        if self.compiled and self.compiles_sampling:
            self.compiles_sampling = passes(cached, "uncompiled layers to sample")
        if not (self.compiled and self.compiles_sampling) and not passes(cached, "no cache to sample"):
            return Decoder
        on_cuda = self.model.device.type == "cuda"
        return GraphDecoder if cached is PackedDecoder and on_cuda and passes(GraphDecoder, "no CUDA graph") else cached

    def _evidence(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            outputs = self.outputs(batch)
        return super()._evidence(batch) | {"log-probs": outputs.logps, "entropies": outputs.entropy}

    def _probe_loss(self, batch: Batch) -> Tensor:
        return self.logprobs(batch).mean()

    def paths(self) -> list[str]:
        return [*super().paths(), "its own logits" if self.shaping is None else "a tiled head"]
