"""Decoding from a model's own cache, for models whose rows cannot be packed, such as those with recurrent layers."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minirl.data.batch import to_device
from minirl.engine.decoder import Decoder, Draw
from minirl.engine.graphs import Graphs
from minirl.models.attention import Unsupported
from minirl.models.packing import pad
from minirl.models.policy import NextToken, Policy

_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"} | {
    f"LinearAttentionAnd{kind}AttentionLayer" for kind in ("Full", "SlidingWindow")
}


@dataclass(eq=False)
class _CachedBatch:
    """Rows that are padded on the left."""

    mask: Tensor
    cache: Any = None


@dataclass(eq=False)
class _StockRow:
    batch: _CachedBatch | None
    index: int
    length: int


class StockDecoder(Decoder):
    """The model's own cache, whatever its kind. Rows start together, and ended ones are still fed."""

    description = "from the model's own cache, a batch at a time"
    admits_midway = False

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        super().__init__(policy, steps)
        accepted = inspect.signature(policy.model.forward).parameters
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in accepted]
        if not names:
            raise Unsupported("has no cache")
        config = policy.model.config.get_text_config()
        # No short check would show it: the cache keeps to the window, and a whole pass, as in training, does not.
        if config.model_type == "moshi" and config.sliding_window < config.max_position_embeddings:
            raise Unsupported("gives other results from its cache past its sliding window")
        self._cache_name, self._takes_positions = names[0], "position_ids" in accepted
        self._trims = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._attends = any("Attention" in type(module).__name__ for module in policy.model.modules())

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        each = [prompt for prompt, count in zip(prompts, copies, strict=True) for _ in range(count)]
        self._batch, output = self._prefill(each)
        numbers = iter(range(len(each)))
        rows = [[next(numbers) for _ in range(count)] for count in copies]
        firsts = to_device([same[0] for same in rows], self.device)
        return rows, NextToken(*(x[firsts] for x in output))

    def select(self, rows: list[Any], steps: int) -> None:
        self._live = to_device(rows, self.device)

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        ids = tokens.new_zeros(len(self._batch.mask)).index_copy(0, self._live, tokens)
        return draw(NextToken(*(x[self._live] for x in self._feed(self._batch, ids[:, None]))), uniforms)

    def _prefill(self, prompts: list[list[int]]) -> tuple[_CachedBatch, NextToken]:
        inputs = pad(prompts, self.device, left=True)
        batch = _CachedBatch(inputs["attention_mask"])
        return batch, self._feed(batch, inputs["input_ids"])

    def _feed(self, batch: _CachedBatch, ids: Tensor) -> NextToken:
        if batch.cache is not None:
            batch.mask = torch.nn.functional.pad(batch.mask, (0, ids.shape[1]), value=1)
        inputs = {"input_ids": ids, "attention_mask": batch.mask, self._cache_name: batch.cache, **self._trims}
        if self._takes_positions:
            inputs["position_ids"] = (batch.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        elif batch.cache is not None and not self._attends:
            del inputs["attention_mask"]  # a recurrent model's state has taken the padding into account
        output = self.policy.model(**inputs, use_cache=True, output_hidden_states=True)
        batch.cache = output[self._cache_name]
        logits, hidden = output.logits[:, -1], output.hidden_states[-1][:, -1]
        rounded = self.policy.logit_transform is not None and self.policy.is_half()
        return NextToken(self.policy.logits(hidden) if rounded else logits.float(), hidden)


class RegroupingDecoder(StockDecoder):
    """For transformers' usual kinds of cache, whose rows can be copied into a new batch as others end and start."""

    description = "from the model's own cache"
    admits_midway = True

    def __init__(self, policy: Policy, steps: int | None = None, graphs: Graphs | None = None) -> None:
        super().__init__(policy, steps)
        self.rows: list[Any] = []

    def start(self, prompts: list[list[int]], copies: list[int]) -> tuple[list[list[Any]], NextToken]:
        batch, output = self._prefill(prompts)
        layers = {type(layer).__name__ for layer in getattr(batch.cache, "layers", ())}
        if type(batch.cache).__name__ != "DynamicCache" or layers - _PLAIN_LAYERS:
            raise Unsupported("has a cache of its own kind")
        sizes = enumerate(zip(map(len, prompts), copies, strict=True))
        return [[_StockRow(batch, index, length) for _ in range(count)] for index, (length, count) in sizes], output

    def extend(self, rows: list[Any], tokens: list[list[int]]) -> NextToken:
        outputs = []
        for row, more in zip(rows, tokens, strict=True):
            # Given several tokens, transformers' purely recurrent models start again from an empty state.
            batch, pieces = (
                _regrouped([row]),
                to_device([more], self.device).split(len(more) if self._attends else 1, 1),
            )
            for ids in pieces:
                output = self._feed(batch, ids)
            outputs.append(output)
            row.length += len(more)
        return NextToken(*map(torch.cat, zip(*outputs, strict=True)))

    def select(self, rows: list[Any], steps: int) -> None:
        if rows != self.rows or any(row.batch is not self._batch for row in rows):
            for row in set(self.rows) - set(rows):
                if row.batch is self._batch:  # or it would keep the whole batch's cache alive
                    _regrouped([row])
            spent = self._batch if self.rows else None
            self.rows, self._batch = rows, _regrouped(rows, spent)
        for row in rows:
            row.length += steps

    def step(self, tokens: Tensor, draw: Draw, uniforms: Tensor) -> list[Tensor]:
        return draw(self._feed(self._batch, tokens[:, None]), uniforms)

    def release(self, row: Any) -> None:
        row.batch = None


def _regrouped(rows: list[Any], spent: _CachedBatch | None = None) -> _CachedBatch:
    """Moves the rows into a new batch. `spent` is taken apart meanwhile, so that the cache is not held twice."""
    runs: list[tuple[_CachedBatch, list[int]]] = []
    for row in rows:
        if not runs or runs[-1][0] is not row.batch:
            runs.append((row.batch, []))
        runs[-1][1].append(row.index)
    sources, width = [batch for batch, _ in runs], max(row.length for row in rows)
    picks = [to_device(indices, batch.mask.device) for batch, indices in runs]

    def joined(tensors: list[Tensor], length: int | None = None) -> Tensor:
        """With `length`, the last dimension but one is cut or padded to that on the left."""
        pieces = [x.index_select(0, pick) for x, pick in zip(tensors, picks, strict=True)]
        if length is not None:
            pieces = [torch.nn.functional.pad(x, (0, 0, length - x.shape[-2], 0)) for x in pieces]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    batch = _CachedBatch(joined([each.mask[..., None] for each in sources], width)[..., 0], copy.copy(sources[0].cache))
    batch.cache.layers = []
    for number in range(len(sources[0].cache.layers)):
        layers = [each.cache.layers[number] for each in sources]
        batch.cache.layers.append(layer := copy.copy(layers[0]))
        for name, value in vars(layers[0]).items():
            every = [vars(each)[name] for each in layers]
            if name in ("keys", "values") and value is not None:
                value = joined(every, min(width, getattr(layer, "sliding_window", width + 1) - 1))
            elif name in ("conv_states", "recurrent_states") and isinstance(value, dict):
                value = {i: x if x is None else joined([each[i] for each in every]) for i, x in value.items()}
            elif name.startswith("cumulative_length"):
                value = torch.full_like(value, width) if torch.is_tensor(value) else width
            setattr(layer, name, copy.copy(value) if isinstance(value, dict) else value)
        if spent is not None:
            spent.cache.layers[number] = None
    for index, row in enumerate(rows):
        row.batch, row.index = batch, index
    return batch
