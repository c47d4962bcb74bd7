"""A causal language model as recipes see it: per-token log-probs."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl import ops
from minirl.batch import Batch
from minirl.models import selfcheck
from minirl.models.decoding import Decoder, Next, PackedDecoder, StaticDecoder, StockDecoder, check_decoder
from minirl.models.head import Head
from minirl.models.loading import quiet_transformers
from minirl.models.network import Autocast, Network


class PolicyOutput(NamedTuple):
    """Each [N, T]."""

    logps: Tensor
    entropy: Tensor
    values: Tensor | None  # with a shared critic


class Policy(Network):
    temperature = 1.0
    compiled = False
    value_head: Head | None = None

    def __init__(self, model: Any, tokenizer: Any, name: str, autocast: Autocast) -> None:
        super().__init__(model, tokenizer, name, autocast)
        shaping = selfcheck.declared_shaping(model)
        with autocast(), quiet_transformers():
            reason = selfcheck.why_not(lambda: selfcheck.check_head(model, self.layout, shaping))
        selfcheck.report(self.name, reason, "its own logits")
        self.shaping = None if reason else shaping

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
            "compile": self.compiled,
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
            hidden, head = read(self.hidden(inputs)), self.model.get_output_embeddings()
            return Next(self.shaping(head(hidden.to(head.weight.dtype))), hidden)

    @torch.no_grad()
    def logit_size(self) -> float:
        """How far from 0 the likeliest token's logit typically is. Softmax ignores that, but rounding does not."""
        layout = self.layout(selfcheck.probe(self.model))
        return float(self.next(layout.inputs, layout.read).logits.amax(-1).abs().median())

    @cached_property
    def decoder(self) -> type[Decoder]:
        """The fastest way to decode that passes its check."""
        kinds: list[type[Decoder]] = [StockDecoder if self.layout.padded else PackedDecoder]
        if self.compiled and self.model.device.type == "cuda" and not self.layout.padded:
            kinds.insert(0, StaticDecoder)
        for kind in kinds:
            with self.autocast(), quiet_transformers():
                reason = selfcheck.why_not(partial(check_decoder, self, kind))
            if reason is None:
                return kind
            selfcheck.report(self.name, reason, "no CUDA graph" if kind is StaticDecoder else "no cache to sample")
        return Decoder
