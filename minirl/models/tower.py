"""Images in a model's passes: encoded once, and fed in whatever layout proves right.

An image-text model's forward calls its own `get_image_features`, and puts the result in the place
of the placeholders. minirl answers that call with what it has encoded before, and leaves the rest of
the pass to the model. So it need not know how a family's encoder is built.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from minirl.data.batch import Batch, Example, to_device
from minirl.images import Picture
from minirl.models import families, selfcheck, vocabulary
from minirl.models.attention import NAME, Unsupported, use_attention
from minirl.models.image_layouts import grid_positions, two_way
from minirl.models.packing import IMAGES, Layout, Padded, PlacedImage
from minirl.patching import patched
from minirl.vision.processor import Processor
from minirl.vision.store import Store

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # by which a model knows where images are
_OF_TEXT = ("input_ids", "attention_mask", *_TOKEN_TYPES)
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class _Encoded(Exception):
    """Ends a forward pass that was made only for its call of the encoder."""


class Tower:
    """The image part of a model. Copies of the model share this, and give themselves in each call."""

    def __init__(self, model: Any, processor: Processor, autocast: Callable[[], Any]) -> None:
        self.processor = processor
        self.encodes_apart = True  # if not, the model's own forward gets each pass's pixels
        self.probe_ids: list[int] = []  # a short prompt with an image, once `choose_layout` has run
        self._autocast = autocast
        self._store = Store()
        self._token_types: list[str] = []

        ids = [getattr(model.config, name, None) for name in _PLACEHOLDERS]
        size = vocabulary.size(model)
        self.placeholders = [id for id in ids if id is not None and id < size]
        self._placeholder_index = to_device(self.placeholders, model.device)

        # What is frozen gives the same for an image in every pass, and in every copy of the model.
        def is_frozen(module: Any) -> bool:
            return not any(weight.requires_grad for weight in module.parameters())

        parts = families.image_parts(model.base_model)
        self._is_frozen = all(map(is_frozen, parts.values()))
        self._frozen_encoders = [name for name, part in parts.items() if families.is_encoder(part) and is_frozen(part)]

    def without_placeholders(self, logits: Tensor) -> Tensor:
        """Return logits under which no placeholder is sampled, since no image would fill it."""
        return logits.index_fill(1, self._placeholder_index, -1e30)

    # A pass

    def call(self, model: Any, module: Any, inputs: dict[str, Any]) -> Any:
        """Return the output of `module`, which is the model or its backbone, for inputs with images."""
        inputs = dict(inputs)
        images: list[PlacedImage] = inputs.pop(IMAGES)
        if "minirl_layout" not in inputs:  # the model makes its own masks
            types = (inputs["input_ids"] == self.processor.image_id).long()
            inputs |= dict.fromkeys(self._token_types, types)
        if not self.encodes_apart:
            rows = [[each.token.picture for each in row] for _, row in groupby(images, lambda each: each.row)]
            pixels = self._own_inputs(model, rows)
            return module(**inputs, **{name: value for name, value in pixels.items() if name not in _OF_TEXT})

        if images[0].token.grid:
            inputs["position_ids"] = grid_positions(inputs, images)
        pictures = [each.token.picture for each in images]
        encodings = {picture: self._encoding(model, picture) for picture in dict.fromkeys(pictures)}
        joined = _joined([encodings[picture] for picture in pictures])
        with patched(model.base_model, "get_image_features", lambda *args, **kwargs: joined):
            return module(**inputs, pixel_values=torch.empty(0, device=model.device))

    def _own_inputs(self, model: Any, rows: list[list[Picture]], texts: list[str] | None = None) -> dict[str, Any]:
        texts = texts or [self.processor.placeholder * len(row) for row in rows]
        inputs = self.processor.inputs(texts, [[picture.to_pil() for picture in row] for row in rows])
        dtype = model.get_input_embeddings().weight.dtype

        def moved(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x.to(model.device, dtype if x.is_floating_point() else None)

        return {name: moved(value) for name, value in inputs.items()}

    # Encoding

    def _encoding(self, model: Any, picture: Picture) -> Any:
        """Return `get_image_features` of one picture. Alone, it is the same in every batch."""
        encode = partial(self._encode, model, picture)
        if self._is_frozen:
            return self._stored(picture.digest, encode, model.device)
        with contextlib.ExitStack() as stack:
            for name in self._frozen_encoders:
                encoder = getattr(model.base_model, name)

                def forward(*args: Any, own: Any = encoder.forward, name: str = name, **kwargs: Any) -> Any:
                    return self._stored(f"{picture.digest} {name}", partial(own, *args, **kwargs), model.device)

                stack.enter_context(patched(encoder, "forward", forward))
            return encode()

    def _stored(self, key: str, compute: Callable[[], Any], device: torch.device) -> Any:
        value = self._store.get(key, device)
        if value is None:
            with torch.no_grad():
                value = compute()
            self._store.put(key, value)
        return value

    def _encode(self, model: Any, picture: Picture) -> Any:
        """Begin the model's own forward, which knows what its encoder takes, and end it there."""
        backbone = model.base_model
        own = backbone.get_image_features

        def encode(*args: Any, **kwargs: Any) -> None:
            raise _Encoded(_features_alone(own(*args, **kwargs)))

        try:
            with self._autocast(), patched(backbone, "get_image_features", encode):
                backbone(**self._own_inputs(model, [[picture]]), use_cache=False)
        except _Encoded as encoded:
            return encoded.args[0]
        raise Unsupported("does not call its get_image_features")

    # The self-check

    @torch.no_grad()
    def choose_layout(self, model: Any, layout: type[Layout]) -> tuple[type[Layout], str | None]:
        """Return the fastest layout under which images give the model's own states, and why no faster.

        `layout` is the one that text has proved. The model is left on the attention that is needed.
        """
        stock = model.config._attn_implementation
        if stock == NAME:
            stock = "sdpa" if model._supports_sdpa else "eager"
        picture = self.processor.probe()
        text = f"Look at {self.processor.placeholder} and say what it shows."
        inputs = self._own_inputs(model, [[picture]], [text])
        self._token_types = [name for name in _TOKEN_TYPES if name in inputs]
        ids = self.probe_ids = self.processor.marked(inputs["input_ids"][0].tolist(), [picture])

        def own_states(attention: str) -> Tensor:
            use_attention(model, attention)
            states = model.base_model(**inputs, use_cache=False)[0][0, :-1]
            return torch.cat([states, states[-3:], states[-3:]])

        with self._noting_the_encoding(model, picture):
            own = own_states("eager")
        # One row is read at every token, and in the other, two completions share the image.
        batch = Batch([Example(ids[:1], [ids[1:]]), Example(ids[:-3], [ids[-3:]] * 2)], model.device)

        def exact() -> Tensor:
            with selfcheck.in_float32(model):
                return own_states("eager")

        def states_in(kind: type[Layout]) -> Tensor:
            arranged = kind(batch)
            return arranged.gather(self.call(model, model.base_model, arranged.inputs | {"use_cache": False})[0])

        def closest_of(kinds: list[type[Layout]]) -> type[Layout]:
            attention = stock if kinds[0].padded else NAME
            use_attention(model, attention)
            results = {}
            for kind in kinds:
                results[kind] = states_in(kind)
                if selfcheck.is_close(results[kind], own, 1e-4):  # no other could be closer
                    break
            best = min(results, key=lambda kind: float((results[kind].float() - own.float()).norm()))
            selfcheck.expect_close(results[best], own, model, "gives other results for images", exact=exact)
            use_attention(model, attention)
            return best

        # From the fastest on: whether images are encoded apart, and the layouts of which one may suit.
        attempts: list[tuple[bool, list[type[Layout]]]] = [(True, [Padded]), (False, [Padded])]
        if not layout.padded:
            both_ways = [two_way(layout, only_windowed=only) for only in (False, True)]
            attempts.insert(0, (True, [layout, *both_ways]))
        reason = None
        for encodes_apart, kinds in attempts:
            self.encodes_apart = encodes_apart
            try:
                return closest_of(kinds), reason
            except Exception as error:
                reason = selfcheck.reason_for(error)
        raise Unsupported(f"{reason}, even in padded batches")

    @contextlib.contextmanager
    def _noting_the_encoding(self, model: Any, picture: Picture) -> Iterator[None]:
        """Store what the model encodes inside, since on a CPU that is most of the check's time."""
        own = getattr(model.base_model, "get_image_features", None)
        if own is None or not self._is_frozen:
            yield
            return

        def encode(*args: Any, **kwargs: Any) -> Any:
            output = own(*args, **kwargs)
            if hasattr(output, "pooler_output"):
                self._store.put(picture.digest, _features_alone(output))
            return output

        with patched(model.base_model, "get_image_features", encode):
            yield


# What `get_image_features` returns. The features are in `pooler_output`, and in Qwen3-VL some layers
# get more in `deepstack_features`. Each is a tensor, or a list with one for each image.


def _features_alone(output: Any) -> dict[str, Any]:
    return {name: getattr(output, name, None) for name in ("pooler_output", "deepstack_features")}


def _joined(encodings: list[dict[str, Any]]) -> Any:
    def join(values: Any) -> Any:
        if isinstance(values[0], Tensor):
            return torch.cat(list(values))
        return [item for value in values for item in value]

    by_layer = zip(*(each["deepstack_features"] or () for each in encodings), strict=True)
    joined = BaseModelOutputWithPooling(pooler_output=join([each["pooler_output"] for each in encodings]))
    joined.deepstack_features = [join(values) for values in by_layer]
    return joined
