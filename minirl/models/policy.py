"""A causal language model as recipes see it: the log-probs of a batch's tokens.

The logits of a whole batch would be the largest tensor of a step. So the output head is applied a
tile at a time, by `ops`, wherever the model's logits prove to be a known function of a linear head.
Any other model falls back to its own logits.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl import ops
from minirl.data.batch import Batch
from minirl.models import selfcheck, vocabulary
from minirl.models.network import Autocast, Network
from minirl.models.packing import Layout
from minirl.models.saving import Extras
from minirl.models.scorer import ScalarHead
from minirl.models.source import quiet_transformers
from minirl.ops.divergence import jsd_from_logps
from minirl.ops.tiles import PatchedWeight, operand_dtype, wide_product

_TOKENS_AT_ONCE = 128  # whose whole distributions `map_probabilities` holds


class PolicyOutput(NamedTuple):
    """What one pass gives for each token of each completion. Each is [N, T]."""

    logps: Tensor
    entropy: Tensor
    values: Tensor | None  # with a shared critic


class NextToken(NamedTuple):
    """The model's prediction at some places of a pass."""

    logits: Tensor  # [B, V], float32
    hidden: Tensor  # [B, H]


class Policy(Network):
    """A causal language model, whose distributions are those at `temperature`."""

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
        self.vocab: int | None = None  # how many tokens it predicts, if it has grown to read more
        self.prepared_head: Tensor | None = None  # the engine sets it: the head's weight, cast once

        transform = selfcheck.declared_transform(model)
        with autocast(), quiet_transformers():
            check = partial(selfcheck.check_head, model, self.layout, transform)
            reason = selfcheck.failure_of(check)
        selfcheck.report_fallback(name, reason, "its own logits")
        self.logit_transform = None if reason else transform  # None for a head that is not tiled
        if reason:  # then the model's whole forward pass must work, so try it before training does
            with selfcheck.text_alone(name), quiet_transformers():
                self.logit_size()

    def paths(self) -> list[str]:
        head = "its own logits" if self.logit_transform is None else "a tiled head"
        return [*super().paths(), head]

    def with_model(self, model: Any) -> "Policy":
        """Return a policy for a copy of this one's model, which has nothing to prove again."""
        other = copy.copy(self)
        other.model = model
        other.value_head = None
        return other

    def add_value_head(self) -> ScalarHead:
        """Add and return a shared critic's head, whose values then come with `outputs`."""
        self.value_head = ScalarHead.zero(self.width(), self.model.device)
        return self.value_head

    # What recipes call

    def logprobs(self, batch: Batch) -> Tensor:
        """Return [N, T]: the log-prob of each token of each completion."""
        layout = self.arrange(batch)
        hidden, logits = self._predict(layout)
        logps, _ = self._score(hidden, logits, layout.targets, with_entropy=False)
        return layout.scatter(logps)

    def outputs(self, batch: Batch) -> PolicyOutput:
        """Return the log-probs, with the entropy at each token and a shared critic's values."""
        layout = self.arrange(batch)
        hidden, logits = self._predict(layout)
        logps, entropy = self._score(hidden, logits, layout.targets, with_entropy=True)
        values = None
        if self.value_head is not None:
            values = layout.scatter(self.value_head(hidden))
        return PolicyOutput(layout.scatter(logps), layout.scatter(entropy), values)

    def values(self, batch: Batch) -> Tensor:
        """Return [N, T]: a shared critic's values, whose gradient reaches only its head."""
        assert self.value_head is not None
        layout = self.arrange(batch)
        with torch.no_grad():
            hidden = self._predict(layout)[0]
        return layout.scatter(self.value_head(hidden))

    def divergence(self, batch: Batch, teacher: "Policy", *, beta: float = 1.0) -> Tensor:
        """Return [N, T]: `ops.linear_jsd` at each token, by default the exact KL to `teacher`."""
        with torch.no_grad():
            teacher_hidden, teacher_logits = teacher._predict(teacher.arrange(batch))
        layout = self.arrange(batch)
        hidden, logits = self._predict(layout)

        if logits is not None or teacher_logits is not None:  # one of the heads cannot be tiled
            logits = self._all_logits(hidden, logits)
            teacher_logits = teacher._all_logits(teacher_hidden, teacher_logits).detach()
            shared = min(logits.shape[1], teacher_logits.shape[1])
            logps = (logits[:, :shared] / self.temperature).log_softmax(1)
            teacher_logps = (teacher_logits[:, :shared] / self.temperature).log_softmax(1)
            return layout.scatter(jsd_from_logps(logps, teacher_logps, beta))

        weight, options = self._tiled_head()
        teacher_weight, teacher_options = teacher._tiled_head()
        for name, value in teacher_options.items():
            options[f"teacher_{name}"] = value
        options["temperature"] = self.temperature
        options["compile"] = self.compiled is not None
        with self.autocast():
            jsd = ops.linear_jsd(hidden, weight, teacher_hidden, teacher_weight, beta=beta, **options)
        return layout.scatter(jsd)

    @torch.no_grad()
    def map_probabilities(self, batch: Batch, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return [N, T]: `function` of the distribution from which each token was drawn.

        `function` maps probabilities [n, V] to [n], and is given a few tokens at a time.
        """
        layout = self.arrange(batch)
        hidden, logits = self._predict(layout)
        weight = self._cast_head() if logits is None else None
        results = []
        for start in range(0, max(len(hidden), 1), _TOKENS_AT_ONCE):
            tile = slice(start, start + _TOKENS_AT_ONCE)
            tile_logits = self.logits(hidden[tile], weight) if logits is None else logits[tile]
            results.append(function((tile_logits / self.temperature).softmax(-1)))
        return layout.scatter(torch.cat(results))

    def _predict(self, layout: Layout) -> tuple[Tensor, Tensor | None]:
        """Return the hidden states that the layout reads, and their logits if no tiles can do."""
        if self.logit_transform is None:
            with self._counted(layout):
                logits, hidden = self.next_token(layout.inputs, layout.gather)
            return hidden, logits
        return self.read_hidden(layout), None

    def _score(
        self, hidden: Tensor, logits: Tensor | None, targets: Tensor, *, with_entropy: bool
    ) -> tuple[Tensor, Any]:
        """Return the log-probs of the `targets`, and the entropies or None."""
        if logits is not None:
            logits = self._all_logits(hidden, logits) / self.temperature
            entropy = None
            if with_entropy:
                distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
                entropy = distribution.entropy()
            return ops.selective_log_softmax(logits, targets), entropy

        weight, options = self._tiled_head()
        options["temperature"] = self.temperature
        options["compile"] = self.compiled is not None
        with self.autocast():
            if with_entropy:
                return ops.linear_logprobs(hidden, weight, targets, return_entropy=True, **options)
            return ops.linear_logprobs(hidden, weight, targets, **options), None

    def _tiled_head(self) -> tuple[Tensor | PatchedWeight, dict[str, Any]]:
        """Return the head's weight and its other properties, as the tiled ops take them."""
        assert self.logit_transform is not None
        head = self.model.get_output_embeddings()
        weight = head.weight if self.vocab is None else head.weight[: self.vocab]
        trained = vocabulary.of(head)
        if trained is not None:
            weight = PatchedWeight(weight, trained.ids, trained.index, trained.rows)
        return weight, {"bias": head.bias, **self.logit_transform._asdict()}

    def _all_logits(self, hidden: Tensor, logits: Tensor | None) -> Tensor:
        """Return [n, V]: the logits of the tokens that it can predict, computed if need be."""
        if logits is None:
            assert self.logit_transform is not None
            with self.autocast():
                logits = self.logit_transform(self.model.get_output_embeddings()(hidden))
        return logits[:, : self.vocab]

    # What sampling calls

    def next_token(self, inputs: dict[str, Any], read: Callable[[Tensor], Tensor]) -> NextToken:
        """Return the logits and hidden states at the places that `read` picks from an output."""
        if self.logit_transform is None:
            with self._forward_pass():
                output = self.call(self.model, inputs | {"use_cache": False, "output_hidden_states": True})
                return NextToken(read(output.logits).float(), read(output.hidden_states[-1]))
        hidden = read(self.hidden(inputs))
        return NextToken(self.logits(hidden), hidden)

    def logits(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return logits [B, V] from `hidden` [B, H], without gradients.

        The arithmetic is that of the tiled head, so that sampling and training agree. `weight` is
        the head's, if the caller has cast it already.
        """
        assert self.logit_transform is not None
        if weight is None:
            weight = self.prepared_head
        if weight is None:
            weight = self._cast_head()
        head = self.model.get_output_embeddings()
        trained = vocabulary.of(head)
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(weight.dtype)
            raw = wide_product(hidden, weight, head.bias)
            if trained is not None:
                rows = trained.rows.detach().to(weight.dtype)
                bias = None if head.bias is None else head.bias[trained.index]
                raw.index_copy_(1, trained.index, wide_product(hidden, rows, bias))
            return self.logit_transform(raw)

    def head_dtype(self) -> torch.dtype:
        """Return the precision that the head's weight is multiplied in."""
        with self.autocast():
            return operand_dtype(self.model.get_output_embeddings().weight)

    def _cast_head(self) -> Tensor:
        return self.model.get_output_embeddings().weight.detach().to(self.head_dtype())

    # What the checks at start-up call

    @torch.no_grad()
    def logit_size(self) -> float:
        """Return how far from 0 the likeliest token's logit typically is.

        Softmax ignores that, but rounding does not.
        """
        layout = self.layout(selfcheck.probe(self.model))
        logits = self.next_token(layout.inputs, layout.gather).logits
        return float(logits.amax(-1).abs().median())

    def _probe_results(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            outputs = self.outputs(batch)
        results = super()._probe_results(batch)
        return results | {"log-probs": outputs.logps, "entropies": outputs.entropy}

    def _probe_loss(self, batch: Batch) -> Tensor:
        return self.logprobs(batch).mean()
