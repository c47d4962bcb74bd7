"""A causal language model as recipes see it: per-token log-probs."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl import ops
from minirl.data.batch import Batch
from minirl.models import selfcheck, vocabulary
from minirl.models.network import Autocast, Network
from minirl.models.saving import Extras
from minirl.models.scorer import ScalarHead
from minirl.models.source import quiet_transformers
from minirl.ops.divergence import jsd_from_logps
from minirl.ops.tiles import PatchedWeight, operand_dtype, wide_product

_TOKENS_AT_ONCE = 128  # whose whole distributions are held


class PolicyOutput(NamedTuple):
    """Each [N, T]."""

    logps: Tensor
    entropy: Tensor
    values: Tensor | None  # with a shared critic


class NextToken(NamedTuple):
    logits: Tensor  # [B, V], float32
    hidden: Tensor  # [B, H]


class _States(NamedTuple):
    """At the places that predict a trained token."""

    hidden: Tensor
    logits: Tensor | None  # only from a model whose head cannot be tiled


class Policy(Network):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        name: str,
        autocast: Autocast,
        *,
        temperature: float = 1.0,
        extras: Extras | None = None,
    ) -> None:
        super().__init__(model, tokenizer, name, autocast, extras=extras)
        self.temperature = temperature
        self.value_head: ScalarHead | None = None
        self.vocab: int | None = None  # the tokens that it can predict, if it was grown to read more
        self.prepared_head: Tensor | None = None  # the engine sets it: the head's weight, cast once
        transform = selfcheck.declared_transform(model)
        with autocast(), quiet_transformers():
            reason = selfcheck.failure_of(lambda: selfcheck.check_head(model, self.layout, transform))
        selfcheck.report_fallback(self.name, reason, "its own logits")
        self.logit_transform = None if reason else transform  # None where only the model's own head is right
        if reason:
            with selfcheck.text_alone(name), quiet_transformers():
                self.logit_size()

    def with_model(self, model: Any) -> "Policy":
        """A policy for a copy of this one's model, which has nothing to prove again."""
        other = copy.copy(self)
        other.model = model
        other.value_head = None
        return other

    def add_value_head(self) -> ScalarHead:
        """A shared critic, whose values then come with `outputs` and with samples."""
        self.value_head = ScalarHead.zero(self.width(), self.model.device)
        return self.value_head

    def logprobs(self, batch: Batch) -> Tensor:
        """[N, T]: the log-prob of each token of each completion."""
        layout = self.arranged(batch)
        return layout.scatter(self._score(self._states(layout), layout.targets, entropy=False)[0])

    def outputs(self, batch: Batch) -> PolicyOutput:
        """The log-probs, with the entropy at each token and a shared critic's values."""
        layout = self.arranged(batch)
        states = self._states(layout)
        logps, entropy = self._score(states, layout.targets, entropy=True)
        values = None if self.value_head is None else layout.scatter(self.value_head(states.hidden))
        return PolicyOutput(layout.scatter(logps), layout.scatter(entropy), values)

    def values(self, batch: Batch) -> Tensor:
        """[N, T]: a shared critic's values, whose gradient reaches its head and leaves the policy as it is."""
        assert self.value_head is not None
        layout = self.arranged(batch)
        with torch.no_grad():
            hidden = self._states(layout).hidden
        return layout.scatter(self.value_head(hidden))

    @torch.no_grad()
    def map_probabilities(self, batch: Batch, function: Callable[[Tensor], Tensor]) -> Tensor:
        """[N, T]: `function`, from [n, V] to [n], of the next token's probabilities. It gets a few tokens at a time."""
        layout = self.arranged(batch)
        hidden, logits = self._states(layout)
        head = self._head_operand() if logits is None else None
        results = []
        for start in range(0, max(len(hidden), 1), _TOKENS_AT_ONCE):
            tile = slice(start, start + _TOKENS_AT_ONCE)
            scores = self.logits(hidden[tile], head) if logits is None else logits[tile]
            results.append(function((scores / self.temperature).softmax(-1)))
        return layout.scatter(torch.cat(results))

    def divergence(self, batch: Batch, teacher: "Policy", *, beta: float = 1.0) -> Tensor:
        """[N, T]: `ops.linear_jsd` at each token, which by default is the exact KL to the frozen `teacher`."""
        with torch.no_grad():
            targets = teacher._states(teacher.arranged(batch))
        layout = self.arranged(batch)
        return layout.scatter(self._divergence(self._states(layout), teacher, targets, beta))

    def _states(self, layout: Any) -> _States:
        if self.logit_transform is None:
            logits, hidden = self.next_token(layout.inputs, layout.gather)
            return _States(hidden, logits)
        return _States(layout.gather(self.hidden(layout.inputs)), None)

    def _tiled_head(self) -> tuple[Tensor | PatchedWeight, dict[str, Any]]:
        """The head's weight, and its options as the tiled ops take them."""
        assert self.logit_transform is not None
        head = self.model.get_output_embeddings()
        own, weight = vocabulary.of(head), head.weight if self.vocab is None else head.weight[: self.vocab]
        options = {"bias": head.bias, **self.logit_transform._asdict()}
        return weight if own is None else PatchedWeight(weight, own.ids, own.index, own.rows), options

    def _all_logits(self, states: _States) -> Tensor:
        if states.logits is not None:
            return states.logits[:, : self.vocab]
        assert self.logit_transform is not None
        with self.autocast():
            return self.logit_transform(self.model.get_output_embeddings()(states.hidden))[:, : self.vocab]

    def _score(self, states: _States, targets: Tensor, *, entropy: bool) -> tuple[Tensor, Any]:
        if states.logits is not None:
            logits = self._all_logits(states) / self.temperature
            entropies = (
                torch.distributions.Categorical(logits=logits, validate_args=False).entropy() if entropy else None
            )
            return ops.selective_log_softmax(logits, targets), entropies
        weight, options = self._tiled_head()
        options |= {"temperature": self.temperature, "compile": self.compiled is not None}
        with self.autocast():
            if entropy:
                return ops.linear_logprobs(states.hidden, weight, targets, return_entropy=True, **options)
            return ops.linear_logprobs(states.hidden, weight, targets, **options), None

    def _divergence(self, states: _States, teacher: "Policy", targets: _States, beta: float) -> Tensor:
        if states.logits is not None or targets.logits is not None:
            sides = self._all_logits(states), teacher._all_logits(targets).detach()
            vocab = min(side.shape[1] for side in sides)
            logps, teacher_logps = ((side[:, :vocab] / self.temperature).log_softmax(1) for side in sides)
            return jsd_from_logps(logps, teacher_logps, beta)
        (weight, options), (teacher_weight, theirs) = self._tiled_head(), teacher._tiled_head()
        options |= {f"teacher_{name}": value for name, value in theirs.items()}
        options |= {"beta": beta, "temperature": self.temperature, "compile": self.compiled is not None}
        with self.autocast():
            return ops.linear_jsd(states.hidden, weight, targets.hidden, teacher_weight, **options)

    def next_token(self, inputs: dict[str, Any], read: Callable[[Tensor], Tensor]) -> NextToken:
        """The logits and hidden states at the places that `read` picks."""
        if self.logit_transform is None:
            with self._passing():
                output = self.model(**inputs, use_cache=False, output_hidden_states=True)
                return NextToken(read(output.logits).float(), read(output.hidden_states[-1]))
        hidden = read(self.hidden(inputs))
        return NextToken(self.logits(hidden), hidden)

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """[B, V] from [B, H], with the arithmetic of training's tiled head, and without gradients.

        `weight` is the head's, if it has been cast already.
        """
        assert self.logit_transform is not None
        head = self.model.get_output_embeddings()
        if weight is None:
            weight = self._head_operand() if self.prepared_head is None else self.prepared_head
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(weight.dtype)
            raw = wide_product(hidden, weight, head.bias)
            if (own := vocabulary.of(head)) is not None:
                bias = None if head.bias is None else head.bias[own.index]
                raw.index_copy_(1, own.index, wide_product(hidden, own.rows.detach().to(weight.dtype), bias))
            return self.logit_transform(raw)

    def head_dtype(self) -> torch.dtype:
        """Return the precision that the head's weight is multiplied in."""
        with self.autocast():
            return operand_dtype(self.model.get_output_embeddings().weight)

    def _head_operand(self) -> Tensor:
        return self.model.get_output_embeddings().weight.detach().to(self.head_dtype())

    @torch.no_grad()
    def logit_size(self) -> float:
        """How far from 0 the likeliest token's logit typically is. Softmax ignores that, but rounding does not."""
        layout = self.layout(selfcheck.probe(self.model))
        return float(self.next_token(layout.inputs, layout.gather).logits.amax(-1).abs().median())

    def _probe_results(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            outputs = self.outputs(batch)
        return super()._probe_results(batch) | {"log-probs": outputs.logps, "entropies": outputs.entropy}

    def _probe_loss(self, batch: Batch) -> Tensor:
        return self.logprobs(batch).mean()

    def paths(self) -> list[str]:
        return [*super().paths(), "its own logits" if self.logit_transform is None else "a tiled head"]
