"""Ways to get the next token's logits, and the check that each must pass.

Here are the decoders that need little from a model: one without a cache, and two that use the
model's own, for models whose rows cannot be packed, such as those with recurrent layers.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from minirl.data.batch import Batch, Example, to_device
from minirl.engine.graphs import Graphs
from minirl.images import total_shift
from minirl.models import vocabulary
from minirl.models.attention import Unsupported
from minirl.models.packing import images_in, pad
from minirl.models.policy import NextToken, Policy
from minirl.models.selfcheck import expect_close, probe
from minirl.models.source import context_length

PREFILL_TOKENS = 1024  # per forward pass on a CPU, and eight times as many elsewhere

# From the model's output and a uniform number for each row, to tensors with an entry for each row.
Draw = Callable[[NextToken, Tensor], list[Tensor]]


def prefill_tokens(device: torch.device) -> int:
    return PREFILL_TOKENS if device.type == "cpu" else 8 * PREFILL_TOKENS


def whole_pass(policy: Policy, sequences: list[list[int]]) -> NextToken:
    """Return what follows each sequence, from a forward pass without a cache."""
    # The layout reads the place that predicts a completion's first token, and does not feed that.
    batch = Batch([Example(tokens, [[0]]) for tokens in sequences], policy.model.device)
    layout = policy.layout(batch, short=policy.original_context and policy.original_context + 1)
    return policy.next_token(layout.inputs, layout.gather)


def concatenated(outputs: list[NextToken]) -> NextToken:
    logits = torch.cat([output.logits for output in outputs])
    hidden = torch.cat([output.hidden for output in outputs])
    return NextToken(logits, hidden)


def rows_of(output: NextToken, index: Tensor) -> NextToken:
    return NextToken(output.logits[index], output.hidden[index])


class Decoder:
    """Feeds the whole sequence again for each token. It is slow, and right for any causal model.

    A row stands for the tokens that were fed to one sequence. What it holds is each decoder's own
    affair, and here it is the list of those tokens.
    """

    description = "without a cache"
    admits_midway = True  # whether rows can join others that have begun
    steps_per_sync = 1  # above 1, ended rows are fed until the host hears of it
    runs_ahead = False  # whether steps are launched before the host has read the last ones' tokens
    probe_tokens = 0  # added to the prompts of its check

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        """Paged decoders use `graphs`, and `steps`: the most tokens that a row will sample."""
        self.policy = policy
        self.device = policy.model.device
        self.graphs = graphs
        self.rows: list[Any] = []  # the selected ones

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        """Feed the prompts. Return so many new rows for each, and what follows each."""
        groups = []
        for prompt, count in zip(prompts, copies, strict=True):
            groups.append([list(prompt) for _ in range(count)])
        return groups, whole_pass(self.policy, prompts)

    def extend(self, rows: list[Any], tokens: list[list[int]]) -> NextToken:
        """Feed each row its own tokens, and return what follows them."""
        for row, more in zip(rows, tokens, strict=True):
            row.extend(more)
        return whole_pass(self.policy, rows)

    def select(self, rows: list[Any], steps: int) -> None:
        """Choose the rows that the next `steps` calls of `step` feed."""
        self.rows = rows

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        """Feed one token to each selected row, and return what `draw` makes of the output."""
        return draw(self.extend(self.rows, tokens[:, None].tolist()), uniforms)

    def rewind(self, row: Any, steps: int) -> None:
        """Forget a row's last tokens. That is needed only where `steps_per_sync` is above 1."""

    def release(self, row: Any) -> None:
        """Free a row that will not be fed again."""

    def unshared(self, row: Any) -> Any:
        """Trade a new row for one that costs as much as if it shared no tokens, to measure with."""
        return row

    def close(self) -> None:
        """Free the cache now. After compiling, the decoder is in a cycle that would hold it."""
        vars(self).clear()


@torch.no_grad()
def check_decoder(policy: Policy, kind: type[Decoder], graphs: Graphs | None = None) -> None:
    """Raise unless the decoder gives what whole forward passes do.

    Uneven rows share a prompt, step, leave, come back extended and join the others.
    """
    model = policy.model
    short, long = probe(model).examples
    a, b, c = short.completions[0]
    observation = long.completions[1][:2]
    context = context_length(model.config) or 2**30
    vocab = vocabulary.size(model)
    filler = [(11 + 5 * i) % vocab for i in range(min(kind.probe_tokens, context - 16))]
    shared = filler + long.prompt
    alone = filler[::-1] + short.prompt
    if policy.tower:  # one prompt has an image, and so has what extends it

        def text(ids: list[int]) -> list[int]:
            return [0 if id in policy.tower.placeholders else id for id in ids]

        a, b, c = text([a, b, c])
        shared = text(shared) + policy.tower.probe_ids
        alone = text(alone)
        observation = policy.tower.probe_ids

    with contextlib.closing(kind(policy, graphs=graphs)) as decoder:

        def step(rows: list[Any], tokens: list[int]) -> NextToken:
            decoder.select(rows, 1)
            fed = to_device(tokens, decoder.device)
            return NextToken(*decoder.step(fed, lambda output, _: list(output), fed.float()))

        (first, second), (third,) = decoder.start([shared, alone], [2, 1])[0]
        step([first, second, third], [a, b, c])
        outputs = [step([second, third], [c, a])]
        sequences = [[*shared, b, c], [*alone, c, a]]
        if decoder.admits_midway:
            decoder.release(second)
            decoder.extend([first], [observation])
            outputs.append(step([third, first], [b, c]))
            sequences += [[*alone, c, a, b], [*shared, a, *observation, c]]
    if graphs is not None and graphs.failure is not None:
        raise graphs.failure

    def exact(field: int) -> Tensor:
        with policy.in_float32():
            return whole_pass(policy, sequences)[field]

    found = concatenated(outputs)
    failure = "gives other results from its cache"
    for field, expected in enumerate(whole_pass(policy, sequences)):
        expect_close(found[field], expected, model, failure, exact=partial(exact, field))


@dataclass(eq=False)
class _CachedBatch:
    """The model's own cache for some rows, which are padded on the left."""

    mask: Tensor
    cache: Any = None
    shifts: Tensor | None = None  # [rows, 1]: by how much images have set back the rotary positions


class StockDecoder(Decoder):
    """Uses the model's own cache, whatever its kind.

    Rows start together, and ended ones are still fed. A row is its number in the batch.
    """

    description = "from the model's own cache, a batch at a time"
    admits_midway = False

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        super().__init__(policy, steps)
        model = policy.model
        accepted = inspect.signature(model.forward).parameters
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in accepted]
        if not names:
            raise Unsupported("has no cache")
        config = model.config.get_text_config()
        # No short check would show this: its cache keeps to the window, and a whole pass does not.
        if config.model_type == "moshi" and config.sliding_window < config.max_position_embeddings:
            raise Unsupported("gives other results from its cache past its sliding window")
        self._cache_name = names[0]
        self._takes_positions = "position_ids" in accepted
        self._trims_logits = "logits_to_keep" in accepted
        self._attends = any("Attention" in type(module).__name__ for module in model.modules())

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        groups = []
        repeated: list[list[int]] = []
        for prompt, count in zip(prompts, copies, strict=True):
            groups.append(list(range(len(repeated), len(repeated) + count)))
            repeated += [prompt] * count
        self._batch, output = self._prefill(repeated)
        firsts = to_device([group[0] for group in groups], self.device)
        return groups, rows_of(output, firsts)

    def select(self, rows: list[Any], steps: int) -> None:
        self._live = to_device(rows, self.device)

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        ids = tokens.new_zeros(len(self._batch.mask)).index_copy(0, self._live, tokens)
        return draw(rows_of(self._feed(self._batch, ids[:, None]), self._live), uniforms)

    def _prefill(self, prompts: list[list[int]]) -> tuple[_CachedBatch, NextToken]:
        inputs = pad(prompts, self.device, left=True)
        batch = _CachedBatch(inputs["attention_mask"])
        if self.policy.tower:
            batch.shifts = torch.zeros_like(batch.mask[:, :1])
        return batch, self._feed(batch, inputs["input_ids"], prompts)

    def _feed(self, batch: _CachedBatch, ids: Tensor, rows: list[list[int]] | None = None) -> NextToken:
        """Feed `ids` [rows, tokens] to the batch, and return what follows each row.

        `rows` are the same tokens on the host, where they may have images.
        """
        policy = self.policy
        if batch.cache is not None:
            batch.mask = F.pad(batch.mask, (0, ids.shape[1]), value=1)
        inputs = {"input_ids": ids, "attention_mask": batch.mask, self._cache_name: batch.cache}
        if self._trims_logits:
            inputs["logits_to_keep"] = 1
        if self._takes_positions:
            positions = (batch.mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -ids.shape[1] :]
            if batch.shifts is not None:
                inputs["position_ids"] = inputs["position_ids"] - batch.shifts
        elif batch.cache is not None and not self._attends:
            del inputs["attention_mask"]  # a recurrent model's state has allowed for the padding

        if rows is not None:
            inputs |= images_in(rows, ids.shape[1], left=True)
            if batch.shifts is not None:
                batch.shifts = batch.shifts + to_device([[total_shift(row)] for row in rows], self.device)

        output = policy.call(policy.model, inputs | {"use_cache": True, "output_hidden_states": True})
        batch.cache = output[self._cache_name]
        hidden = output.hidden_states[-1][:, -1]
        if policy.logit_transform is not None and policy.is_half():
            # The model's own head rounds its logits to half precision, and training's does not.
            return NextToken(policy.logits(hidden), hidden)
        return NextToken(output.logits[:, -1].float(), hidden)


@dataclass(eq=False)
class _MovableRow:
    batch: Any  # the `_CachedBatch` that holds it now, until it is released
    index: int
    length: int


# The layers of transformers' `DynamicCache` whose tensors `_regroup` knows.
_PLAIN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class RegroupingDecoder(StockDecoder):
    """Copies the rows of transformers' usual caches into a new batch as others end and start."""

    description = "from the model's own cache"
    admits_midway = True

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        batch, output = self._prefill(prompts)
        layers = {type(layer).__name__ for layer in getattr(batch.cache, "layers", ())}
        if type(batch.cache).__name__ != "DynamicCache" or layers - _PLAIN_LAYERS:
            raise Unsupported("has a cache of its own kind")
        groups = []
        for index, prompt in enumerate(prompts):
            groups.append([_MovableRow(batch, index, len(prompt)) for _ in range(copies[index])])
        return groups, output

    def extend(self, rows: list[Any], tokens: list[list[int]]) -> NextToken:
        outputs = []
        for row, more in zip(rows, tokens, strict=True):
            batch = _regroup([row])
            # Given several tokens, transformers' purely recurrent models start from an empty state.
            at_once = len(more) if self._attends else 1
            for start in range(0, len(more), at_once):
                piece = [more[start : start + at_once]]
                output = self._feed(batch, to_device(piece, self.device), piece)
            outputs.append(output)
            row.length += len(more)
        return concatenated(outputs)

    def select(self, rows: list[Any], steps: int) -> None:
        if rows != self.rows or any(row.batch is not self._batch for row in rows):
            for row in set(self.rows) - set(rows):
                if row.batch is self._batch:  # a kept row, which would hold the whole batch's cache
                    _regroup([row])
            spent = self._batch if self.rows else None
            self._batch = _regroup(rows, spent)
            self.rows = rows
        for row in rows:
            row.length += steps

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        return draw(self._feed(self._batch, tokens[:, None]), uniforms)

    def release(self, row: Any) -> None:
        row.batch = None


def _regroup(rows: list[_MovableRow], spent: _CachedBatch | None = None) -> _CachedBatch:
    """Move the rows into a new batch, and return it.

    `spent` is taken apart a layer at a time meanwhile, so that the cache is not held twice.
    """
    sources = []
    picks = []  # the rows to take from each source
    for source, neighbours in groupby(rows, key=lambda row: row.batch):
        sources.append(source)
        picks.append(to_device([row.index for row in neighbours], source.mask.device))
    width = max(row.length for row in rows)

    mask = _joined([source.mask[..., None] for source in sources], picks, width)[..., 0]
    batch = _CachedBatch(mask, copy.copy(sources[0].cache))
    if sources[0].shifts is not None:
        batch.shifts = _joined([source.shifts for source in sources], picks)
    batch.cache.layers = []
    for number in range(len(sources[0].cache.layers)):
        layers = [source.cache.layers[number] for source in sources]
        batch.cache.layers.append(_joined_layer(layers, picks, width))
        if spent is not None:
            spent.cache.layers[number] = None
    for index, row in enumerate(rows):
        row.batch = batch
        row.index = index
    return batch


def _joined_layer(layers: list[Any], picks: list[Tensor], width: int) -> Any:
    """Return a cache's layer of `width` tokens, with the picked rows of each of `layers`."""
    joined = copy.copy(layers[0])
    for name, value in vars(layers[0]).items():
        values = [vars(layer)[name] for layer in layers]
        if name in ("keys", "values") and value is not None:
            window = getattr(joined, "sliding_window", width + 1)
            value = _joined(values, picks, min(width, window - 1))
        elif name.startswith("cumulative_length"):
            value = torch.full_like(value, width) if torch.is_tensor(value) else width
        elif isinstance(value, dict):
            value = copy.copy(value)
            if name in ("conv_states", "recurrent_states"):
                for key in value:
                    if value[key] is not None:
                        value[key] = _joined([states[key] for states in values], picks)
        setattr(joined, name, value)
    return joined


def _joined(tensors: list[Tensor], picks: list[Tensor], length: int | None = None) -> Tensor:
    """Return the picked rows of each tensor as one.

    With `length`, the last dimension but one is cut or padded to that on the left.
    """
    pieces = [x.index_select(0, pick) for x, pick in zip(tensors, picks, strict=True)]
    if length is not None:
        pieces = [F.pad(x, (0, 0, length - x.shape[-2], 0)) for x in pieces]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
