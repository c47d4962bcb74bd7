"""A causal language model as recipes see it: per-token log-probs."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl import ops
from minirl.data.batch import Batch
from minirl.engine import weights
from minirl.models import selfcheck, vocabulary
from minirl.models.fast_layers import is_plain_lora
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
        self._head_weight: Tensor | None = None  # while sampling
        self.kept_head: Tensor | None = None  # a copy that CUDA graphs read in every rollout
        transform = selfcheck.declared_transform(model)
        with autocast(), quiet_transformers():
            reason = selfcheck.failure_of(lambda: selfcheck.check_head(model, self.layout, transform))
        selfcheck.report_fallback(self.name, reason, "its own logits")
        self.logit_transform = None if reason else transform  # None where only the model's own head is right
        if reason:
            with selfcheck.text_alone(name), quiet_transformers():
                self.logit_size()
        self._cast_in_each_pass = self._find_casts() if model.device.type == "cuda" else []

    def with_model(self, model: Any) -> "Policy":
        """A policy for a copy of this one's model, which has nothing to prove again."""
        other = copy.copy(self)
        other.model = model
        other.value_head = other.kept_head = None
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
            weight = self._head_operand() if self._head_weight is None else self._head_weight
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(weight.dtype)
            raw = wide_product(hidden, weight, head.bias)
            if (own := vocabulary.of(head)) is not None:
                bias = None if head.bias is None else head.bias[own.index]
                raw.index_copy_(1, own.index, wide_product(hidden, own.rows.detach().to(weight.dtype), bias))
            return self.logit_transform(raw)

    def _head_operand(self, *, keep: bool = False) -> Tensor:
        """Return the head's weight in the precision that it is multiplied in.

        The embedding may share the weight's memory, so a copy that must `keep` its address needs memory of its own.
        """
        weight = self.model.get_output_embeddings().weight.detach()
        with self.autocast():
            dtype = operand_dtype(weight)
        if not keep or dtype == weight.dtype:
            return weight.to(dtype)
        if self.kept_head is None:
            self.kept_head = torch.empty_like(weight, dtype=dtype)
        return self.kept_head.copy_(weight)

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
    def sampling(self, *, compiled: bool, steps: int = 0, in_place: bool = False) -> Iterator[None]:
        """Prepare each weight once for all `steps` decode steps. Autocast's cache does not reach compiled code.

        With `in_place`, each is at the address that it had the last time, as CUDA graphs that outlast a rollout need.
        """
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.enter_context(weights.merged_adapters(self.model, in_place=in_place))
            stack.enter_context(self.autocast())
            if self.model.device.type == "cuda":  # a graph would go on reading autocast's copies after they are freed
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
            if self.compiled and not compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(setattr, self, "_head_weight", self._head_weight)
            if self.logit_transform is not None:
                self._head_weight = self._head_operand(keep=in_place)
            for name, dtype in self._cast_in_each_pass:
                for weight in self.model.get_submodule(name).parameters():
                    stack.enter_context(weights.replaced(weight, weight.data.to(dtype), in_place=in_place))
            stack.enter_context(weights.prepacked_weights(self.model, self._head_weight, steps))
            yield

    def addresses(self) -> list[object]:
        """Return what a CUDA graph of a decode step rests on: where the weights lie, and which adapters are merged."""
        tensors = [*self.model.parameters(), *self.model.buffers(), self._head_weight]
        tensors += self.value_head.linear.parameters() if self.value_head else ()
        merged = [module.disable_adapters for module in self.model.modules() if is_plain_lora(module)]
        return [(x.data_ptr(), x.dtype) for x in tensors if x is not None] + merged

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
