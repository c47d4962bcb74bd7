"""How a batch is laid out for one forward pass: padded, or packed with each prompt fed once.

The shift by one between inputs and targets happens here, and nowhere else.
"""

import contextlib
import inspect
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from minirl.data.batch import Batch, Example, Segment, segments, to_device
from minirl.errors import InputError
from minirl.images import ImageToken, image_tokens
from minirl.models.attention import AttentionOptions, Biases, Unsupported, attend

LONG_AND_PADDED = (
    "model.name: with LongRoPE in padded batches, a row past the original context would change "
    "the others. Set data.max_length to the config's original_max_position_embeddings"
)

# torch 2.11 has no such argument, and takes fewer key heads than query heads without being told.
_TAKES_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_GQA_OPTION = {"enable_gqa": True} if _TAKES_GQA else {}


IMAGES = "minirl_images"  # the key of a pass's inputs that has its `PlacedImage`s, if it has any


class PlacedImage(NamedTuple):
    """Where an image begins in a pass's `input_ids`, and up to where the tokens follow it."""

    row: int
    start: int
    reach: int
    token: ImageToken


def images_in(rows: list[list[int]], width: int, *, left: bool = False) -> dict[str, list[PlacedImage]]:
    """Return what to add to the inputs of rows that are padded to `width`, on the right or the `left`."""
    placed = []
    for row, tokens in enumerate(rows):
        padding = width - len(tokens) if left else 0
        placed += [PlacedImage(row, padding + place, width, token) for place, token in image_tokens(tokens)]
    return {IMAGES: placed} if placed else {}


class _Row(NamedTuple):
    """A prompt, and the tokens that are fed of completions which can share it."""

    prompt: list[int]
    completions: list[list[int]]
    is_long: bool  # to LongRoPE


class _Sequence(NamedTuple):
    """What is fed and what is read for one segment of a completion."""

    prompt: list[int]
    fed: list[int]
    is_long: bool
    reads: list[int]  # counted from the prompt's last token
    targets: list[int]
    slots: list[int]  # where each result belongs in a flattened [N, T]


class Layout:
    """The `inputs` of a model for a batch, and where in its flattened output to read.

    One place is read for each token that trains: the place before it, which predicts it. A
    completion is then fed only up to the last such place. With `ends`, one place is read for each
    completion instead: that of its last token.

    Sequences of more than `short` tokens are long to LongRoPE, and share no prompt with short ones.
    """

    inputs: dict[str, Any]
    description: str
    padded = False
    without_flash: "type[Layout] | None" = None  # the same layout for float32, if that is another

    def __init__(self, batch: Batch, *, ends: bool = False, short: int | None = None) -> None:
        self.batch = batch
        self.device = batch.device
        sequences = []
        rows = []
        first = 0  # the number of the example's first completion, in the batch
        for example in batch.examples:
            own = _sequences(example, first, batch.width, ends, short)
            sequences += own
            for (prompt, is_long), sharing in groupby(own, lambda each: (each.prompt, each.is_long)):
                rows.append(_Row(prompt, [each.fed for each in sharing], is_long))
            first += len(example.completions)

        reads = []
        targets = []
        slots = []
        for sequence, places in zip(sequences, self._arrange(rows), strict=True):
            reads += [places[offset] for offset in sequence.reads]
            targets += sequence.targets
            slots += sequence.slots
        self._reads = to_device(reads, self.device)
        self.targets = to_device(targets, self.device)
        self._slots = to_device(slots, self.device)

    def _arrange(self, rows: list[_Row]) -> list[list[int]]:
        """Set `inputs`, and return each completion's places in the flattened output.

        Those are the place of its prompt's last token, and then the places of its own tokens.
        """
        raise NotImplementedError

    def gather(self, output: Tensor) -> Tensor:
        """Return [n, ...]: a model's `output` [B, L, ...] at the places that are read."""
        return output.flatten(0, 1).index_select(0, self._reads)

    def scatter(self, values: Tensor) -> Tensor:
        """Return [N, T] from one value for each place that was read, with 0 elsewhere."""
        count = len(self.batch.index)
        flat = values.new_zeros(count * self.batch.width).index_copy(0, self._slots, values)
        return flat.view(count, self.batch.width)


def _sequences(example: Example, first: int, width: int, ends: bool, short: int | None) -> list[_Sequence]:
    """Return what to feed of an example, whose first completion has the number `first` in its batch."""

    def sequence(number: int, segment: Segment) -> _Sequence:
        prompt, lead, start, stop = segment
        completion = example.completions[number]
        tokens = lead + completion[start:stop]
        is_long = short is not None and len(prompt) + len(tokens) > short
        if ends:
            return _Sequence(prompt, tokens, is_long, [len(tokens)], [], [])
        trained = [t for t in range(start, stop) if not example.trained or example.trained[number][t]]
        reads = [len(lead) + t - start for t in trained]
        targets = [completion[t] for t in trained]
        slots = [(first + number) * width + t for t in trained]
        return _Sequence(prompt, tokens[: max(reads, default=0)], is_long, reads, targets, slots)

    numbers = range(len(example.completions))
    if ends:
        return [sequence(number, segments(example, number)[-1]) for number in numbers]
    found = [sequence(number, segment) for number in numbers for segment in segments(example, number)]
    # Only neighbours share a prompt.
    return sorted(found, key=lambda each: each.prompt is not example.prompt)


class Padded(Layout):
    """One sequence for each completion, padded on the right, where no causal model can see it.

    It needs no mask, and some models would take one for a sign of padding on the left.
    """

    description = "padded batches"
    padded = True

    def _arrange(self, rows: list[_Row]) -> list[list[int]]:
        if any(row.is_long for row in rows):
            raise InputError(LONG_AND_PADDED)
        pairs = [(row.prompt, completion) for row in rows for completion in row.completions]
        sequences = [prompt + completion for prompt, completion in pairs]
        width = max(map(len, sequences))
        self.inputs = unmasked(sequences, self.device) | images_in(sequences, width)
        places = []
        for number, (prompt, completion) in enumerate(pairs):
            prompt_end = number * width + len(prompt)
            places.append(list(range(prompt_end - 1, prompt_end + len(completion))))
        return places


def unmasked(rows: list[list[int]], device: torch.device) -> dict[str, Any]:
    """Return a causal model's inputs for uneven rows, padded on the right and without a mask."""
    width = max(map(len, rows))
    return {"input_ids": to_device([row + [0] * (width - len(row)) for row in rows], device)}


def pad(rows: list[list[int]], device: torch.device, *, left: bool = False, fill: int = 0) -> dict[str, Any]:
    """Return any stock model's inputs for uneven rows, with an attention mask."""
    width = max(map(len, rows))

    def padded(row: list[int], value: int) -> list[int]:
        gap = [value] * (width - len(row))
        return gap + row if left else row + gap

    return {
        "input_ids": to_device([padded(row, fill) for row in rows], device),
        "attention_mask": to_device([padded([1] * len(row), 0) for row in rows], device),
    }


class Packed(Layout):
    """One flat sequence: each prompt once, then its completions, which see it and themselves.

    The sequence is made of segments. A prompt with one completion is a single segment. With
    several, the prompt is a segment, and each completion is one whose parent is the prompt.
    """

    description = "packed rows"

    def _arrange(self, rows: list[_Row]) -> list[list[int]]:
        self.sizes: list[int] = []  # of the segments
        self.parents: list[int | None] = []  # the segment that each continues
        self._biases: Biases = {}
        self.images: list[PlacedImage] = []
        self.tokens: list[int] = []
        tokens = self.tokens
        positions: list[int] = []
        places = []
        for prompt, completions, is_long in rows:
            row_start = len(tokens)
            prompt_segment = len(self.sizes)
            tokens += prompt
            positions += range(len(prompt))
            self.sizes.append(len(prompt))
            self.parents.append(None)
            last_of_prompt = len(tokens) - 1
            self._note_images(prompt, row_start, len(tokens) + sum(map(len, completions)))
            for completion in completions:
                self._note_images(completion, len(tokens), len(tokens) + len(completion))
                places.append([last_of_prompt, *range(len(tokens), len(tokens) + len(completion))])
                tokens += completion
                positions += range(len(prompt), len(prompt) + len(completion))
                if len(completions) == 1:
                    self.sizes[-1] += len(completion)
                elif completion:
                    self.sizes.append(len(completion))
                    self.parents.append(prompt_segment)
            if is_long:
                positions[row_start:] = map(marked, positions[row_start:])
        self._flat = {
            "input_ids": to_device([tokens], self.device),
            "position_ids": to_device([positions], self.device),
        }
        return places

    def _note_images(self, tokens: list[int], start: int, reach: int) -> None:
        self.images += [PlacedImage(0, start + place, reach, token) for place, token in image_tokens(tokens)]

    @property
    def inputs(self) -> dict[str, Any]:  # type: ignore[override]
        # Made anew each time: a stored one would be a reference cycle, and outlive its pass.
        return {**self._flat, "minirl_layout": self} | ({IMAGES: self.images} if self.images else {})

    @torch.compiler.disable  # each new number of segments would compile again
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Return attention by one call for each segment."""
        queries = self._segments(q)
        keys = self._segments(k)
        values = self._segments(v)
        outputs = []
        for number, (query, key, value, parent) in enumerate(zip(queries, keys, values, self.parents, strict=True)):
            if parent is not None:
                key = torch.cat([keys[parent], key], 2)
                value = torch.cat([values[parent], value], 2)
            outputs.append(self.attend_segment(number, query, key, value, options).transpose(1, 2))
        return torch.cat(outputs, 1)

    def attend_segment(self, number: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Return one segment's attention, given the keys and values of all that it sees."""
        return attend(q, k, v, options, self._biases)

    def _segments(self, x: Tensor) -> list[Tensor]:
        """Return `x` [1, heads, L, D] by segment.

        One split has one backward pass, where slices would each make a gradient of the full size.
        """
        return [segment.transpose(1, 2) for segment in x.transpose(1, 2).split(self.sizes, 1)]


class FlashPacked(Packed):
    """The same layout, with one call of variable-length flash attention in each layer.

    It needs CUDA and half precision. Every batch takes the same steps with other sizes, so a
    compiled layer can hold its attention and never compiles again.
    """

    description = "packed rows with flash attention"
    without_flash = Packed

    def __init__(self, batch: Batch, *, ends: bool = False, short: int | None = None) -> None:
        super().__init__(batch, ends=ends, short=short)
        query_edges = list(accumulate(self.sizes, initial=0))
        spans = [np.arange(start, stop) for start, stop in pairwise(query_edges)]
        # The kernel shares no keys, so each segment gets a copy of its parent's before its own.
        keys = []
        for span, parent in zip(spans, self.parents, strict=True):
            keys.append(span if parent is None else np.append(spans[parent], span))
        key_edges = list(accumulate(map(len, keys), initial=0))
        self._keys = to_device(np.concatenate(keys), self.device)
        self._edges = [to_device(x, self.device, torch.int32) for x in (query_edges, key_edges)]
        # At least 2, since the compiler treats 1 as a case of its own.
        self._longest = max(2, *self.sizes), max(2, *map(len, keys))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap is not None or options.sinks is not None:
            raise Unsupported("needs soft-capping or sinks, which torch's flash attention lacks")
        q = q[0].transpose(0, 1).contiguous()
        k = k[0].transpose(0, 1).index_select(0, self._keys)
        v = v[0].transpose(0, 1).index_select(0, self._keys)
        seen_before = -1 if options.window is None else options.window - 1
        flash_attention: Any = varlen.varlen_attn
        out = flash_attention(
            q,
            k,
            v,
            *self._edges,
            *self._longest,
            scale=options.scale,
            window_size=(seen_before, 0),
            **_GQA_OPTION,
        )
        return out[None]


# LongRoPE, as in Phi, gives a sequence that is longer than the original context other frequencies
# at every position. transformers decides that for a whole pass, by its longest sequence, so a row
# would depend on its neighbours. Here each token says which kind its sequence is: one of a long
# sequence has the position `-1 - p` in place of `p`.


def _long_rope_layers(model: Any) -> list[Any]:
    modules = model.modules()
    return [module for module in modules if getattr(module, "rope_type", None) == "longrope"]


def _original_context_of(layer: Any) -> int:
    return layer.config.rope_parameters["original_max_position_embeddings"]


def original_context(model: Any) -> int | None:
    """Return the most tokens that a short sequence has, or None if the model has no LongRoPE."""
    layers = _long_rope_layers(model)
    return _original_context_of(layers[0]) if layers else None


def marked(positions: Any) -> Any:
    """Return a long sequence's positions as the model is given them, or the other way round."""
    return -1 - positions


@contextlib.contextmanager
def long_rope_by_sequence(model: Any) -> Iterator[None]:
    """Make the model's rotary layers give the long frequencies to `marked` positions."""
    with contextlib.ExitStack() as hooks:
        for layer in _long_rope_layers(model):
            hooks.enter_context(layer.register_forward_hook(_choose_angles, with_kwargs=True))
        yield


def _choose_angles(
    layer: Any,
    args: tuple,
    kwargs: dict[str, Any],
    short_angles: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """Return the cosines and sines of each token's own kind of sequence.

    The layer has given those for short sequences, since it saw no position beyond theirs. One more
    position, beyond the original context, makes it give those for long ones.
    """
    x, positions = [*args, *kwargs.values()][:2]
    beyond = torch.full_like(positions[:, :1], _original_context_of(layer))
    long_angles = layer.forward(x, torch.cat([marked(positions), beyond], 1))
    is_long = positions[..., None] < 0
    pairs = zip(long_angles, short_angles, strict=True)
    return tuple(torch.where(is_long, long[:, :-1], short) for long, short in pairs)
