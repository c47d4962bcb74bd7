"""What a policy and a scorer share: a transformers model, the layout it has proved, and saving and loading."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minirl.data.batch import Batch
from minirl.errors import InputError
from minirl.models import adapters, lora, packing, selfcheck
from minirl.models.packing import FlashPacked, Layout, Packed
from minirl.models.saving import Extras, save_model
from minirl.models.sharding import assign, unsharded
from minirl.models.source import quiet_transformers, without_hub_kernels
from minirl.ops import tiles

# A layer as one graph, as several with uncompiled work between them, or not compiled.
Compiled = Literal["whole", "in parts"] | None


def layers(model: Any, key: str) -> list[nn.Module]:
    """The model's repeated blocks. `key` is the setting to blame if it names none."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    names = set(model._no_split_modules or ())
    found = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    found = found or [m for m in model.modules() if type(m).__name__ in names]
    if not found:
        raise InputError(f"{key}: {type(model).__name__} does not say which of its modules are its layers")
    return found


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return run


_CHECKPOINTED = _checkpointed(_forward)


def wrap_layers(model: Any, *, checkpointed: bool, compiled: Compiled) -> None:
    """All layers share what is compiled, since their weights are inputs to it.

    transformers' own checkpointing acts only in `train()` mode, which would turn dropout on.
    """
    scoring = tiles.compile_function(_forward) if compiled else _forward
    if compiled == "whole":  # seeing the checkpoint, the compiler recomputes only what backward needs
        training = tiles.compile_function(_CHECKPOINTED if checkpointed else _forward, fullgraph=True)
    else:  # a graph break inside a checkpoint would leave the whole layer uncompiled
        training = _checkpointed(scoring) if checkpointed else scoring

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (training if torch.is_grad_enabled() else scoring)(self, *args, **kwargs)

    for layer in layers(model, "model.activation_checkpointing" if checkpointed else "model.compile"):
        layer.forward = MethodType(forward, layer)


Autocast = Callable[[], contextlib.AbstractContextManager]


class Network:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        name: str,
        autocast: Autocast,
        *,
        layout: type[Layout] | None = None,
        extras: Extras | None = None,
    ) -> None:
        """`layout` is for a copy of a model that has proved one already."""
        self.model, self.tokenizer, self.name, self.autocast = model, tokenizer, name, autocast
        self.extras = extras or Extras()
        self.compiled: Compiled = None
        if layout is None:
            with autocast(), quiet_transformers():
                layout, reason = selfcheck.choose_layout(model, name)
            selfcheck.report_fallback(
                name, reason, layout.description if layout.padded else "one attention call per row"
            )
        self.layout = layout
        self.short = packing.original_context(model)

    def arranged(self, batch: Batch, *, ends: bool = False) -> Layout:
        return self.layout(batch, ends=ends, short=self.short)

    @contextlib.contextmanager
    def _passing(self) -> Iterator[None]:
        """Around a forward pass."""
        with self.autocast(), packing.reading_marks(self.model) if self.short else contextlib.nullcontext():
            yield

    def is_half(self) -> bool:
        with self.autocast():
            return selfcheck.is_half(self.model)

    def is_exact(self) -> bool:
        """Whether it computes in float32 on a CPU, where results repeat bit for bit and rounding is slight."""
        return self.model.device.type == "cpu" and not self.is_half()

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """Make passes uncompiled and in float32, for a self-check to judge those in half precision by."""
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).update, autocast=self.autocast, layout=self.layout)
            self.autocast = contextlib.nullcontext
            self.layout = Packed if self.layout is FlashPacked else self.layout
            if self.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(selfcheck.in_float32(self.model))
            yield

    def hidden(self, inputs: dict[str, Any]) -> Tensor:
        with self._passing():
            return self.model.base_model(**inputs, use_cache=False)[0]

    @torch.no_grad()
    def width(self) -> int:
        """The size of the last hidden states, which is not always the config's `hidden_size`."""
        return self.hidden(self.layout(selfcheck.probe(self.model)).inputs).shape[-1]

    def wrap_layers(self, *, checkpointed: bool, compiled: bool) -> None:
        """Compiled layers must give the values and gradients of the uncompiled ones, or are not used."""

        def wrap(kind: Compiled) -> None:
            self.compiled = kind
            wrap_layers(self.model, checkpointed=checkpointed, compiled=kind)

        if checkpointed or compiled:
            wrap(None)
        if not compiled:
            return
        batch = selfcheck.large_probe(self.model)
        own = self._probe_results(batch)

        def exact(what: str) -> Tensor:
            with self.in_float32():
                return self._probe_results(batch)[what]

        def check() -> None:
            for what, ours in self._probe_results(batch).items():
                failure = f"gives other {what} when compiled"
                with self.autocast():
                    selfcheck.expect_close(
                        ours, own[what], self.model, failure, gradient=what == "gradients", exact=partial(exact, what)
                    )

        kinds: list[Compiled] = ["whole", "in parts"] if self.layout is FlashPacked else ["in parts"]
        reasons: list[str] = []
        for kind in kinds:
            wrap(kind)
            if (reason := selfcheck.failure_of(check)) is None:
                selfcheck.report_fallback(self.name, reasons[0] if reasons else None, "layers compiled in parts")
                return
            reasons.append(reason)
        wrap(None)
        selfcheck.report_fallback(self.name, reasons[-1], "uncompiled layers")

    def _probe_results(self, batch: Batch) -> dict[str, Tensor]:
        """Results that pass through all that is compiled."""
        layout = self.layout(batch)
        with torch.no_grad():
            results = {"hidden states": layout.gather(self.hidden(layout.inputs))}
        # Every layer lies between the first one's weights and the output.
        first = next(iter(layers(self.model, "model.compile")))
        if weights := [p for p in first.parameters() if p.requires_grad]:
            with torch.enable_grad():
                gradients = torch.autograd.grad(self._probe_loss(batch), weights, materialize_grads=True)
            results["gradients"] = torch.cat([gradient.flatten() for gradient in gradients])
        return results

    def _probe_loss(self, batch: Batch) -> Tensor:
        layout = self.layout(batch)
        return layout.gather(self.hidden(layout.inputs))[:, 0].float().mean()

    def paths(self) -> list[str]:
        """The ways of computing that are in use."""
        layers = {"whole": "compiled layers", "in parts": "layers compiled in parts", None: "uncompiled layers"}
        return [self.layout.description, layers[self.compiled]]

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Those that train."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def copy_model(self, dtype: torch.dtype | None = None) -> Any:
        """A copy that shares the weights that do not train. Under LoRA that is all but the adapters."""
        weights = {
            id(p): nn.Parameter(p.detach().to(dtype=dtype, copy=True)) if p.requires_grad else p
            for p in self.model.parameters()
        }
        return copy.deepcopy(self.model, weights)

    def save(self, folder: Path | None) -> None:
        """Every process calls it, to gather sharded weights. The one that is given a `folder` writes."""
        adapted = lora.has_adapters(self.model)
        own = {name: p for name, p in self.model.named_parameters() if adapters.is_adapter_weight(name)}
        state = unsharded(own if adapted else self.model.state_dict(), keep=folder is not None)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            with quiet_transformers():
                if adapted:
                    adapters.save(self.model, state, folder)
                else:
                    save_model(self.model, state | self.extras.tensors, folder)
                self.tokenizer.save_pretrained(folder)
            self.extras.write_files(folder)

    def _saved(self, folder: Path) -> dict[str, Tensor]:
        if lora.has_adapters(self.model):
            return adapters.load(folder)
        # Through transformers, since names and shapes on disk can differ from those in memory.
        with quiet_transformers(), without_hub_kernels():
            options = {"config": copy.deepcopy(self.model.config), "attn_implementation": "eager", "use_kernels": False}
            return type(self.model).from_pretrained(folder, dtype=self.model.dtype, **options).state_dict()

    def load(self, folder: Path) -> None:
        """Take the weights that `save` wrote."""
        state = self._saved(folder)
        with torch.no_grad():
            for name, parameter in self.named_parameters().items():
                assign(parameter, state[name])
