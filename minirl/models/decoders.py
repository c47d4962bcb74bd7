"""Ways to get the next token's logits. The engine takes the fastest that passes its check."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import Batch, to_device
from minirl.core.example import Example
from minirl.models.attention import AttentionOptions, Unsupported, attend
from minirl.models.graphs import capture
from minirl.models.packing import Packed, pad
from minirl.models.policy import NextToken, Policy
from minirl.models.selfcheck import expect_close, probe

PREFILL_TOKENS = 1024  # per forward pass on a CPU, and eight times as many elsewhere
# A capture takes three uncaptured steps and empties torch's memory cache, so shapes change seldom.
GRAPH_COLUMNS, GRAPH_ROWS = 512, 16


def prefill_tokens(device: torch.device) -> int:
    return PREFILL_TOKENS * (1 if device.type == "cpu" else 8)


class Decoder:
    """Feeds the whole sequence again for each token. It is slow, and right for any causal model."""

    description = "sampling without a cache"

    def __init__(self, policy: Policy, prompts: list[list[int]], new_tokens: int) -> None:
        self.policy, self.prompts, self.new_tokens = policy, prompts, new_tokens
        self.device = policy.model.device

    def start(self) -> NextToken:
        # The layout reads the place that predicts a completion's first token, and does not feed that token.
        layout = self.policy.layout(Batch([Example(prompt, [[0]]) for prompt in self.prompts], self.device))
        return self.policy.next_token(layout.inputs, layout.gather)

    def step(self, tokens: Tensor) -> NextToken:
        self.prompts = [[*prompt, token] for prompt, token in zip(self.prompts, tokens.tolist(), strict=True)]
        return self.start()

    def keep(self, slots: list[int]) -> None:
        """Go on with only these rows, in this order."""
        self.prompts = [self.prompts[slot] for slot in slots]

    def close(self) -> None:
        """Free the cache and the graph now. After compiling, the decoder is in a cycle that would hold them."""
        vars(self).clear()


class StockDecoder(Decoder):
    """The model's own cache, whatever its kind, under left padding. Ended rows are still fed."""

    description = "sampling from the model's own cache"

    def start(self) -> NextToken:
        accepted = inspect.signature(self.policy.model.forward).parameters
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in accepted]
        if not names:
            raise Unsupported("has no cache")
        self.cache_name, self.takes_positions, self.cache = names[0], "position_ids" in accepted, None
        self.trims = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.attends = any("Attention" in type(module).__name__ for module in self.policy.model.modules())
        inputs = pad(self.prompts, self.device, left=True)
        self.mask, self.live = inputs["attention_mask"], torch.arange(len(self.prompts), device=self.device)
        return self._feed(inputs["input_ids"])

    def step(self, tokens: Tensor) -> NextToken:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._feed(tokens.new_zeros(len(self.mask)).index_copy(0, self.live, tokens)[:, None])

    def keep(self, slots: list[int]) -> None:
        self.live = self.live[slots]

    def _feed(self, ids: Tensor) -> NextToken:
        inputs = {"input_ids": ids, "attention_mask": self.mask, self.cache_name: self.cache, **self.trims}
        if self.takes_positions:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        elif self.cache is not None and not self.attends:
            del inputs["attention_mask"]  # a recurrent model's state has taken the padding into account
        output = self.policy.model(**inputs, use_cache=True, output_hidden_states=True)
        self.cache = output[self.cache_name]
        logits, hidden = output.logits[self.live, -1], output.hidden_states[-1][self.live, -1]
        rounded = self.policy.logit_transform is not None and self.policy.is_half()
        return NextToken(self.policy.logits(hidden) if rounded else logits.float(), hidden)


class PackedDecoder(Decoder):
    """A preallocated cache inside our attention. Each distinct prompt is prefilled once, packed, with no padding.

    In the cache all prompts end at the same column, so that a step writes one column.
    """

    description = "sampling from a packed cache"
    alignment = 1  # of the cache's columns

    def start(self) -> NextToken:
        self.column = max(map(len, self.prompts))
        self.shape = len(self.prompts), _round_up(self.column + self.new_tokens - 1, self.alignment)
        self.positions = to_device([[len(prompt)] for prompt in self.prompts], self.device)
        self.caches: list[tuple[Tensor, Tensor]] = []  # per layer, [B, heads, columns, D]
        owners: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(self.prompts):
            owners.setdefault(tuple(prompt), []).append(row)
        distinct = Batch([Example(list(prompt), [[0]]) for prompt in owners], self.device)
        pieces, source = [], [0] * len(self.prompts)
        done = 0
        for part in distinct.split(prefill_tokens(self.device), whole_rows=True, padded=False):
            rows = [owners[tuple(example.prompt)] for example in part.examples]
            pieces.append(self._prefill(part, rows))
            for i, same in enumerate(rows):
                for row in same:
                    source[row] = done + i
            done += len(rows)
        return NextToken(*(torch.cat(kind)[to_device(source, self.device)] for kind in zip(*pieces, strict=True)))

    def _prefill(self, part: Batch, owners: list[list[int]]) -> NextToken:
        layout = self.policy.layout(part)
        assert isinstance(layout, Packed)
        places, offset = [], 0  # for each token of each row: the row, its column, and its place in the pass
        for size, rows in zip(layout.sizes, owners, strict=True):
            t = np.arange(size)
            places += [np.stack([np.full(size, row), self.column - size + t, offset + t]) for row in rows]
            offset += size
        self.layer = 0
        self.prefill: tuple[Packed, Tensor] | None = layout, to_device(np.concatenate(places, 1), self.device)
        return self.policy.next_token(layout.inputs | {"minirl_layout": self}, layout.gather)

    def step(self, tokens: Tensor) -> NextToken:
        output = self._feed(tokens)
        self.positions, self.column = self.positions + 1, self.column + 1
        return output

    def _feed(self, tokens: Tensor) -> NextToken:
        self.layer, self.prefill = 0, None
        self.biases: dict[int | None, Tensor] = {}
        # To the model a step is one packed row, a token from each sequence, so it runs what was compiled for prefill.
        inputs = {"input_ids": tokens[None], "position_ids": self.positions.view(1, -1), "minirl_layout": self}
        return self.policy.next_token(inputs, lambda output: output[0])

    def _now(self) -> Tensor | int:
        return self.column

    def _append(self, cache: Tensor, new: Tensor) -> Tensor:
        """Writes a step's column, and gives what the step attends over."""
        filled = cache[: len(new), :, : self.column + 1]
        filled[:, :, -1:] = new
        return filled

    def keep(self, slots: list[int]) -> None:
        moves = [(new, old) for new, old in enumerate(slots) if new != old]
        if moves:
            new, old = to_device(moves, self.device).unbind(1)
            for cache in (cache for pair in self.caches for cache in pair):
                cache[new, :, : self.column] = cache[old, :, : self.column]
        self.positions = self.positions[to_device(slots, self.device)]

    @torch.compiler.disable  # which cache it writes to depends on the layer
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if self.layer == len(self.caches):
            keys, values = (x.new_zeros(self.shape[0], x.shape[1], self.shape[1], x.shape[3]) for x in (k, v))
            self.caches.append((keys, values))
        keys, values = self.caches[self.layer]
        self.layer += 1
        if self.prefill is not None:
            layout, (rows, columns, places) = self.prefill
            keys[rows, :, columns], values[rows, :, columns] = (x[0].transpose(0, 1)[places] for x in (k, v))
            return layout.attend(q, k, v, options)
        q, k, v = (x.transpose(0, 2) for x in (q, k, v))
        keys, values = self._append(keys, k), self._append(values, v)
        if options.window not in self.biases:
            age = self._now() - torch.arange(keys.shape[2], device=self.device)
            reach = self.positions if options.window is None else self.positions.clamp(max=options.window - 1)
            self.biases[options.window] = torch.where((age >= 0) & (age <= reach), 0.0, -torch.inf).to(q.dtype)[
                :, None, None
            ]
        return attend(q, keys, values, self.biases[options.window], options).reshape(1, *q.shape[:2], -1)


class GraphDecoder(PackedDecoder):
    """A step has the same shapes and reads the same memory as the one before, so it is replayed as one CUDA graph.

    It feeds ended rows until half have ended, and attends over a whole block of columns under a mask. When either
    changes, the step is captured again.
    """

    description = "sampling by CUDA graph"
    alignment = 16  # or torch pads the mask in every layer

    def start(self) -> NextToken:
        output = super().start()
        self.now, self.reach = to_device([self.column], self.device), 0
        self._resize(len(self.prompts))
        return output

    def _resize(self, live: int) -> None:
        self.slots = list(range(live))  # the cache's rows that have not ended
        self.live, self.tokens = to_device(self.slots, self.device), torch.zeros_like(self.positions[:, 0])
        self.replay: Callable[[], NextToken] | None = None

    def step(self, tokens: Tensor) -> NextToken:
        self.tokens.index_copy_(0, self.live, tokens)
        if self.column == self.reach or self.replay is None:
            self.reach, self.replay = min(_round_up(self.column + 1, GRAPH_COLUMNS), self.shape[1]), None
            self.replay = capture(lambda: self._feed(self.tokens), self.device)
        output = self.replay()
        self.positions += 1
        self.now += 1
        self.column += 1
        return NextToken(output.logits[self.live], output.hidden[self.live])

    def keep(self, slots: list[int]) -> None:
        self.slots = [self.slots[slot] for slot in slots]
        if len(self.tokens) > GRAPH_ROWS and 2 * len(slots) <= len(self.tokens):
            super().keep(self.slots if len(slots) > 1 else self.slots * 2)  # a single row would compile again
            self._resize(len(slots))
        else:
            self.live = to_device(self.slots, self.device)

    def _now(self) -> Tensor | int:
        return self.now

    def _append(self, cache: Tensor, new: Tensor) -> Tensor:
        return cache[: len(new), :, : self.reach].index_copy_(2, self.now, new)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@torch.no_grad()
def check_decoder(policy: Policy, kind: type[Decoder]) -> None:
    """Two cached steps on uneven prompts must give what a whole forward pass gives."""
    examples: Any = probe(policy.model).examples
    prompts, fed = [e.prompt for e in examples], [e.completions[0][:2] for e in examples]
    with contextlib.closing(kind(policy, prompts, 3)) as decoder:
        decoder.start()
        for tokens in to_device(fed, decoder.device).T:
            ours = decoder.step(tokens)
    own = Decoder(policy, [prompt + more for prompt, more in zip(prompts, fed, strict=True)], 1).start()
    for a, b in zip(ours, own, strict=True):
        expect_close(a, b, policy.model, "gives other results from its cache")
