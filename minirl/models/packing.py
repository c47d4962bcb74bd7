"""How a batch is laid out for one forward pass. The shift by one between inputs and targets happens here."""

import contextlib
import inspect
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from minirl.data.batch import Batch, Example, to_device
from minirl.errors import InputError
from minirl.models.attention import AttentionOptions, Biases, Unsupported, attend


def _rotary_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]


def original_context(model: Any) -> int | None:
    """Return the most tokens that a short sequence has, or None if the model has no such thing."""
    return next(
        (each.config.rope_parameters["original_max_position_embeddings"] for each in _rotary_layers(model)), None
    )


def marked(positions: Any) -> Any:
    """Return the positions of a long sequence as the model is to be given them, and the other way round."""
    return -1 - positions


def _by_sequence(layer: Any, args: tuple, kwargs: dict[str, Any], short: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The layer has given the short sequences' angles, since it saw no position beyond theirs."""
    x, positions = [*args, *kwargs.values()][:2]
    beyond = torch.full_like(positions[:, :1], layer.config.rope_parameters["original_max_position_embeddings"])
    long = layer.forward(x, torch.cat([marked(positions), beyond], 1))
    return tuple(torch.where(positions[..., None] < 0, a[:, :-1], b) for a, b in zip(long, short, strict=True))


@contextlib.contextmanager
def long_rope_by_sequence(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in _rotary_layers(model):
            hooks.enter_context(layer.register_forward_hook(_by_sequence, with_kwargs=True))
        yield


# torch 2.11 has no such argument, and takes fewer key heads than query heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
LONG_AND_PADDED = (
    "model.name: with LongRoPE in padded batches, a row past the original context would change the others. "
    "Set data.max_length to the config's original_max_position_embeddings"
)


class Layout:
    """`inputs` for a model, and where in its flattened output to read.

    With `ends`, one place is read per completion: its last token. Otherwise one per token that counts: the place
    before it, which predicts it. A completion is then fed only up to that place for its last such token.

    Sequences of more than `short` tokens are long ones to `long_rope`, and share no prompt with the others.
    """

    inputs: dict[str, Any]
    description: str
    padded = False

    def __init__(self, batch: Batch, *, ends: bool = False, short: int | None = None) -> None:
        self.batch, self.device = batch, batch.device
        prompts, fed = [], []
        self._long: list[bool] = []  # for each prompt
        for e in batch.examples:
            is_long = [short is not None and len(e.prompt) + len(c) > short for c in e.completions]
            for long, numbers in groupby(range(len(is_long)), is_long.__getitem__):
                prompts.append(e.prompt)
                fed.append([e.completions[i][: None if ends else _last(e, i)] for i in numbers])
                self._long.append(long)
        reads, targets, slots = [], [], []
        places = iter(enumerate(self._arrange(prompts, fed)))
        for example in batch.examples:
            for i, completion in enumerate(example.completions):
                number, path = next(places)
                if ends:
                    reads.append(path[-1])
                    continue
                counted = [t for t in range(len(completion)) if not example.trained or example.trained[i][t]]
                reads += [path[t] for t in counted]
                targets += [completion[t] for t in counted]
                slots += [number * batch.width + t for t in counted]
        self._reads, self.targets, self._slots = (to_device(x, self.device) for x in (reads, targets, slots))

    def _arrange(self, prompts: list[list[int]], completions: list[list[list[int]]]) -> list[list[int]]:
        """Sets `inputs`. Returns for each completion the places of its prompt's last token and of its own."""
        raise NotImplementedError

    def gather(self, output: Tensor) -> Tensor:
        return output.flatten(0, 1).index_select(0, self._reads)

    def scatter(self, values: Tensor) -> Tensor:
        """One value per token read, as [N, T]."""
        shape = len(self.batch.index), self.batch.width
        return values.new_zeros(shape[0] * shape[1]).index_copy(0, self._slots, values).view(shape)


def _last(example: Example, number: int) -> int:
    """The place of a completion's last token that counts, or 0."""
    if not example.trained:
        return len(example.completions[number]) - 1
    flags = example.trained[number]
    return len(flags) - 1 - flags[::-1].index(True) if any(flags) else 0


class Padded(Layout):
    """One sequence per completion, padded on the right, where no causal model can see it.

    It needs no mask, and some models would take one for a sign of padding on the left.
    """

    description, padded = "padded batches", True

    def _arrange(self, prompts: list[list[int]], completions: list[list[list[int]]]) -> list[list[int]]:
        if any(self._long):
            raise InputError(LONG_AND_PADDED)
        rows = [(prompt, own) for prompt, several in zip(prompts, completions, strict=True) for own in several]
        self.inputs = unmasked([prompt + own for prompt, own in rows], self.device)
        width = self.inputs["input_ids"].shape[1]
        return [list(range(n * width + len(p) - 1, n * width + len(p) + len(c))) for n, (p, c) in enumerate(rows)]


def unmasked(rows: list[list[int]], device: torch.device) -> dict[str, Any]:
    width = max(map(len, rows))
    return {"input_ids": to_device([row + [0] * (width - len(row)) for row in rows], device)}


def pad(rows: list[list[int]], device: torch.device, *, left: bool = False, fill: int = 0) -> dict[str, Any]:
    """A stock model's inputs for rows of uneven length."""
    width = max(map(len, rows))

    def padded(row: list[int], value: int) -> list[int]:
        gap = [value] * (width - len(row))
        return gap + row if left else row + gap

    return {
        "input_ids": to_device([padded(row, fill) for row in rows], device),
        "attention_mask": to_device([padded([1] * len(row), 0) for row in rows], device),
    }


class Packed(Layout):
    """One flat sequence: each prompt once, then its completions, which see the prompt and themselves."""

    description = "packed rows"

    def _arrange(self, prompts: list[list[int]], completions: list[list[list[int]]]) -> list[list[int]]:
        tokens: list[int] = []
        positions: list[int] = []
        paths = []
        self.sizes: list[int] = []  # of the segments
        self.parents: list[int | None] = []  # the segment that each continues
        self._biases: Biases = {}
        for prompt, several, long in zip(prompts, completions, self._long, strict=True):
            start = len(positions)
            parent, last = len(self.sizes), len(tokens) + len(prompt) - 1
            tokens += prompt
            positions += range(len(prompt))
            self.sizes.append(len(prompt))
            self.parents.append(None)
            for own in several:
                paths.append([last, *range(len(tokens), len(tokens) + len(own))])
                tokens += own
                positions += range(len(prompt), len(prompt) + len(own))
                if len(several) == 1:
                    self.sizes[-1] += len(own)
                elif own:
                    self.sizes.append(len(own))
                    self.parents.append(parent)
            if long:
                positions[start:] = map(marked, positions[start:])
        self._flat = {
            "input_ids": to_device([tokens], self.device),
            "position_ids": to_device([positions], self.device),
        }
        return paths

    @property
    def inputs(self) -> dict[str, Any]:  # type: ignore[override]
        return {**self._flat, "minirl_layout": self}

    @torch.compiler.disable  # each new number of segments would compile again
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        # One split has one backward. Slices would each make a gradient of the full size.
        qs, ks, vs = ([x.transpose(1, 2) for x in whole.transpose(1, 2).split(self.sizes, 1)] for whole in (q, k, v))
        outputs = []
        for query, key, value, parent in zip(qs, ks, vs, self.parents, strict=True):
            if parent is not None:
                key, value = torch.cat([ks[parent], key], 2), torch.cat([vs[parent], value], 2)
            outputs.append(attend(query, key, value, options, self._biases).transpose(1, 2))
        return torch.cat(outputs, 1)


class FlashPacked(Packed):
    """The same layout, as one variable-length flash attention call per layer. CUDA and half precision only.

    Every batch takes the same steps with other sizes, so a compiled layer holds its attention and never compiles again.
    """

    description = "packed rows with flash attention"

    def __init__(self, batch: Batch, *, ends: bool = False, short: int | None = None) -> None:
        super().__init__(batch, ends=ends, short=short)
        edges = list(accumulate(self.sizes, initial=0))
        spans = [np.arange(start, stop) for start, stop in pairwise(edges)]
        keys = [own if p is None else np.append(spans[p], own) for own, p in zip(spans, self.parents, strict=True)]
        key_edges = list(accumulate(map(len, keys), initial=0))
        self._keys = to_device(np.concatenate(keys), self.device)
        self._edges = [to_device(x, self.device, torch.int32) for x in (edges, key_edges)]
        self._longest = max(2, *self.sizes), max(2, *map(len, keys))  # the compiler treats 1 as a case of its own

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap is not None or options.sinks is not None:
            raise Unsupported("needs soft-capping or sinks, which torch's flash attention lacks")
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        q, k, v = q.contiguous(), k.index_select(0, self._keys), v.index_select(0, self._keys)
        window = (-1 if options.window is None else options.window - 1, 0)
        call: Any = varlen.varlen_attn
        return call(q, k, v, *self._edges, *self._longest, scale=options.scale, window_size=window, **_GROUPED)[None]
