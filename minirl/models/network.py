"""What a policy and a scorer share: a transformers model, and how its passes are made."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minirl.data.batch import Batch
from minirl.errors import InputError
from minirl.models import experts, families, layers, lora, packing, selfcheck, sharding
from minirl.models.attention import Unsupported, use_attention
from minirl.models.layers import Activations, Compiled
from minirl.models.packing import IMAGES, FlashPacked, Layout
from minirl.models.saving import Extras, adapter_state, load_adapter, save_adapter, save_model
from minirl.models.source import quiet_transformers, without_hub_kernels
from minirl.models.streaming import sharded_as_read
from minirl.ops.grouped import recorded_choices
from minirl.patching import patched

Autocast = Callable[[], contextlib.AbstractContextManager]

_COMPILED_NAMES = {
    "whole": "compiled layers",
    "in parts": "layers compiled in parts",
    None: "uncompiled layers",
}


class ImageUse(NamedTuple):
    """That a run's passes hold images, or may come to."""

    processor: Any  # a `vision.processor.Processor`
    is_certain: bool  # if not, images are not worth a slower path for the text


class Network:
    """A transformers model, with the fastest layout of a batch that gives its own results."""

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
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.autocast = autocast
        self.extras = extras or Extras()
        self.compiled: Compiled = None
        self.activations = Activations()
        self._expert_loads: list[Tensor] | None = None  # inside `counting_experts`
        self._without_fsdp: Any = None  # once `model` is under FSDP2: its twin, which has placeholders
        if layout is None:
            with autocast(), quiet_transformers():
                layout, reason = selfcheck.choose_layout(model, name)
            fallback = layout.description if layout.padded else "one attention call per row"
            selfcheck.report_fallback(name, reason, fallback)
        self.layout = layout
        self.original_context = packing.original_context(model)  # under LongRoPE
        self.tower: Any = None  # a `tower.Tower`, once it takes images
        self._why_no_images = "was loaded for text alone"

    def take_images(self, use: ImageUse | None) -> None:
        """Prove a layout for passes with images, and use that from now on."""
        if use is None:
            return
        from minirl.models.tower import Tower

        attention = self.model.config._attn_implementation

        def prove() -> None:
            if not families.image_parts(self.model.base_model):
                raise Unsupported("has no image part")
            tower = Tower(self.model, use.processor, self.autocast)
            with self.autocast(), quiet_transformers():
                layout, reason = tower.choose_layout(self.model, self.layout)
            if reason and not use.is_certain:
                raise Unsupported(f"{reason}, and the rows have no image that would be worth a slower path")
            fallback = layout.description if tower.encodes_apart else "padded batches, each of which encodes its images"
            selfcheck.report_fallback(self.name, reason, fallback)
            self.layout = layout
            self.tower = tower
            self.extras = replace(self.extras, files=use.processor.with_options(self.extras.files))

        failure = selfcheck.failure_of(prove)
        if failure is None:
            return
        use_attention(self.model, attention)
        self._why_no_images = failure
        if use.is_certain:
            raise self._no_images()

    def _no_images(self) -> InputError:
        return InputError(f"{self.name} cannot take images, because it {self._why_no_images}")

    def paths(self) -> list[str]:
        """Return the ways of computing that are in use, in words."""
        paths = [self.layout.description, _COMPILED_NAMES[self.compiled]]
        return [*paths, "images encoded apart"] if self.tower and self.tower.encodes_apart else paths

    # Forward passes

    def arrange(self, batch: Batch, *, ends: bool = False) -> Layout:
        """Return the batch laid out for a pass, to read at each token or at completions' `ends`."""
        return self.layout(batch, ends=ends, short=self.original_context)

    @contextlib.contextmanager
    def _forward_pass(self) -> Iterator[None]:
        """Set up what a call of the model needs: autocast, and LongRoPE by sequence."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.autocast())
            if self.original_context:
                stack.enter_context(packing.long_rope_by_sequence(self.model))
            yield

    def call(self, module: Any, inputs: dict[str, Any]) -> Any:
        """Return the output of the model, or of its backbone, for inputs that may have images."""
        if IMAGES not in inputs:
            return module(**inputs)
        if self.tower is None:
            raise self._no_images()
        return self.tower.call(self.model, module, inputs)

    def hidden(self, inputs: dict[str, Any]) -> Tensor:
        """Return the last hidden states for a layout's `inputs`."""
        with self._forward_pass():
            return self.call(self.model.base_model, inputs | {"use_cache": False})[0]

    def read_hidden(self, layout: Layout) -> Tensor:
        """Return [n, H]: the last hidden states at the places that the layout reads."""
        with self._counted(layout):
            return layout.gather(self.hidden(layout.inputs))

    @contextlib.contextmanager
    def counting_experts(self) -> Iterator[list[Tensor]]:
        """Yield a list that gets `experts.count_load` of each pass with gradients through a mixture."""
        loads: list[Tensor] = []
        with patched(self, "_expert_loads", loads):
            yield loads

    @contextlib.contextmanager
    def _counted(self, layout: Layout) -> Iterator[None]:
        """Enclose the pass over a layout."""
        if self._expert_loads is None or not torch.is_grad_enabled():
            yield
            return
        with recorded_choices() as choices:
            yield
        load = experts.count_load(self.model, choices, layout) if choices else None
        if load is not None:
            self._expert_loads.append(load)

    @torch.no_grad()
    def width(self) -> int:
        """Return the size of the last hidden states, which is not always `config.hidden_size`."""
        layout = self.layout(selfcheck.probe(self.model))
        return self.hidden(layout.inputs).shape[-1]

    def is_half(self) -> bool:
        """Return whether passes are computed in half precision."""
        with self.autocast():
            return selfcheck.is_half(self.model)

    def is_exact(self) -> bool:
        """Return whether it computes in float32 on a CPU, where results repeat bit for bit."""
        return self.model.device.type == "cpu" and not self.is_half()

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """Make passes uncompiled and in float32, as the measure for those in half precision."""
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "autocast", self.autocast)
            stack.callback(setattr, self, "layout", self.layout)
            self.autocast = contextlib.nullcontext
            self.layout = self.layout.without_flash or self.layout  # flash attention has no float32
            if self.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(selfcheck.in_float32(self.model))
            yield

    # Activation checkpointing and compiling

    def wrap_layers(self, activations: Activations, *, compiled: bool) -> None:
        """Say how the layers hold `activations`, and compile them if they then prove equal."""

        def wrap(how: Compiled) -> None:
            self.compiled = how
            layers.wrap(self.model, self.activations, how)

        if any(activations) or compiled:
            self.hold(activations)
        if not compiled:
            return
        batch = selfcheck.large_probe(self.model)
        uncompiled = self._probe_results(batch)
        # Only flash attention can be inside a graph. Other attention depends on the batch's rows.
        choices: list[Compiled] = ["in parts"]
        if self.layout is FlashPacked:
            choices.insert(0, "whole")
        last_reason = None
        for how in choices:
            wrap(how)
            reason = selfcheck.failure_of(partial(self._check_compiled, batch, uncompiled))
            if reason is None:
                break
            last_reason = reason
        else:
            wrap(None)
        selfcheck.report_fallback(self.name, last_reason, _COMPILED_NAMES[self.compiled])

    def hold(self, activations: Activations) -> None:
        """Change how the layers hold activations. Tiles are used only if they prove equal."""
        if activations.long_pass is not None:
            reason = selfcheck.failure_of(self._check_tiles)
            selfcheck.report_fallback(self.name, reason, "no tiles for long rows")
            if reason:
                activations = activations._replace(checkpointed=True, long_pass=None)
        self.activations = activations
        layers.wrap(self.model, activations, self.compiled)

    @torch.no_grad()
    def _check_tiles(self) -> None:
        layout = self.layout(selfcheck.probe(self.model))

        def hidden(long_pass: int | None) -> Tensor:
            layers.wrap(self.model, Activations(long_pass=long_pass), None)
            return self.read_hidden(layout)

        def exact() -> Tensor:
            with self.in_float32():
                layers.wrap(self.model, Activations(), None)
                return self.read_hidden(self.layout(layout.batch))

        with self.autocast():
            selfcheck.expect_close(hidden(12), hidden(None), self.model, "gives other results in tiles", exact=exact)

    def _check_compiled(self, batch: Batch, uncompiled: dict[str, Tensor]) -> None:
        """Raise `Unsupported` unless the layers now give the `uncompiled` results."""

        def exact(what: str) -> Tensor:
            with self.in_float32():
                return self._probe_results(batch)[what]

        for what, ours in self._probe_results(batch).items():
            with self.autocast():
                selfcheck.expect_close(
                    ours,
                    uncompiled[what],
                    self.model,
                    f"gives other {what} when compiled",
                    gradient=what == "gradients",
                    exact=partial(exact, what),
                )

    def _probe_results(self, batch: Batch) -> dict[str, Tensor]:
        """Return results that pass through all that is compiled, by their names in a message."""
        with torch.no_grad():
            results = {"hidden states": self.read_hidden(self.layout(batch))}
        # Every layer lies between the first one's weights and the output.
        first_layer = layers.layers(self.model, "model.compile")[0]
        weights = [weight for weight in first_layer.parameters() if weight.requires_grad]
        if weights:
            with torch.enable_grad():
                loss = self._probe_loss(batch)
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            results["gradients"] = torch.cat([gradient.flatten() for gradient in gradients])
        return results

    def _probe_loss(self, batch: Batch) -> Tensor:
        return self.read_hidden(self.layout(batch))[:, 0].float().mean()

    # Weights

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return the weights that train, by name."""
        weights = self.model.named_parameters()
        return {name: weight for name, weight in weights if weight.requires_grad}

    def copy_model(self, dtype: torch.dtype | None = None) -> Any:
        """Return a copy of the model that shares its frozen weights, such as a LoRA base."""
        replacements = {}  # deepcopy takes these in place of the objects with their ids
        for weight in self.model.parameters():
            value = sharding.share_of(weight)
            if weight.requires_grad:
                value = value.detach().to(dtype=dtype, copy=True)
            if sharding.is_placeholder(weight):
                replacements[id(weight)] = sharding.placeholder(value, trains=weight.requires_grad)
            else:
                replacements[id(weight)] = nn.Parameter(value) if weight.requires_grad else weight
        return copy.deepcopy(self.model, replacements)

    def _autocast_dtype(self) -> torch.dtype | None:
        device = self.model.device.type
        with self.autocast():
            return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def use_fsdp(self) -> None:
        """Hand a model that was loaded into shards to FSDP2. It cannot be copied afterwards."""
        if sharding.has_placeholders(self.model):
            self._without_fsdp = self.model
            self.model = sharding.with_fsdp(self.model, self._autocast_dtype())

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Give this process its own copy of sharded weights for a while. All processes enter together."""
        with contextlib.ExitStack() as stack:
            if self._without_fsdp is not None:
                stack.callback(setattr, self, "model", self.model)
                self.model = self._without_fsdp
            stack.enter_context(sharding.whole(self.model, self._autocast_dtype()))
            yield

    def save(self, folder: Path | None) -> None:
        """Write the model or its adapters, and the tokenizer.

        Every process calls this, to gather sharded weights. The one that is given a folder writes.
        """
        adapted = lora.has_adapters(self.model)
        state = adapter_state(self.model) if adapted else self.model.state_dict()
        pieces = sharding.whole_pieces(state)
        if folder is None:
            for _ in pieces:
                pass
            return
        folder.mkdir(parents=True, exist_ok=True)
        with quiet_transformers():
            if adapted:
                save_adapter(self.model, {name: x for piece in pieces for name, x in piece.items()}, folder)
            else:
                save_model(self.model, next(pieces) | self.extras.tensors, folder, pieces)
            self.tokenizer.save_pretrained(folder)
        self.extras.write_files(folder)

    def load(self, folder: Path) -> None:
        """Take the weights that `save` wrote."""
        state = self._read_saved(folder)
        with torch.no_grad():
            for name, parameter in self.named_parameters().items():
                saved = sharding.share_of(state[name])
                parameter.copy_(sharding.placed_like(saved, parameter) if sharding.is_sharded(parameter) else saved)

    def _read_saved(self, folder: Path) -> dict[str, Tensor]:
        """Return the weights that `save` wrote, under the names that they have in memory."""
        if lora.has_adapters(self.model):
            return load_adapter(folder)
        # Through transformers, since names and shapes on disk can differ from those in memory.
        is_sharded = self._without_fsdp is not None
        with quiet_transformers(), without_hub_kernels(), sharded_as_read() if is_sharded else contextlib.nullcontext():
            saved = type(self.model).from_pretrained(
                folder,
                dtype=self.model.dtype,
                config=copy.deepcopy(self.model.config),
                device_map={"": self.model.device} if is_sharded else None,
                attn_implementation="eager",
                use_kernels=False,
            )
            return saved.state_dict(keep_vars=True)
