"""Continuous batching: a request takes a slot as soon as another has left it."""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.data.batch import to_device
from minirl.engine.decoder import Decoder, prefill_tokens
from minirl.engine.sampling import FusedDraw, SamplingParams, close_races, sample_tokens
from minirl.errors import InputError, MinirlError
from minirl.models.packing import LONG_AND_PADDED
from minirl.models.policy import NextToken
from minirl.runtime import BatchSize


@dataclass(eq=False)
class Request:
    """One sequence. Its `draws` are a uniform number for each token that may follow the prompt."""

    prompt: list[int]
    draws: np.ndarray
    keep: bool = False  # its cache outlasts its stop, so that it can be extended, until it is released
    tokens: list[int] = field(default_factory=list)  # after the prompt: those sampled, and those it was extended with
    stopped: bool = False  # it met a stop, and was not cut off
    logits: dict[int, Tensor] = field(default_factory=dict)  # by position, on request
    row: Any = None  # the decoder's
    cached: int = 0  # how many tokens after the prompt that has been fed, some perhaps not yet in `tokens`
    turn: int = 0  # where the latest run of sampled tokens began

    def __post_init__(self) -> None:
        self.sampled = np.zeros(len(self.draws), bool)
        self.scores = np.zeros((len(self.draws), 3), np.float32)
        self.logprobs, self.values, self.entropy = self.scores.T  # the last two with a critic, and on request

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached + (0 if self.row is not None else len(self.prompt))


class _Steps:
    """Decode steps that have been launched, and whose results are on their way to the host."""

    def __init__(self, requests: list[Request], drawn: list[list[Tensor]]) -> None:
        self.columns = {request: column for column, request in enumerate(requests)}  # of those that have not ended
        self.logits = [step[1] for step in drawn if len(step) > 1]
        self.last_tokens = drawn[-1][0][:, 0]
        results = torch.stack([step[0] for step in drawn], 1)
        # The host waits for this copy alone, and not for the steps that are launched after it.
        self._arrival = None
        if results.is_cuda:
            self._results = torch.empty_like(results, device="cpu").pin_memory().copy_(results, non_blocking=True)
            self._arrival = torch.cuda.current_stream(results.device).record_event()
        else:
            self._results = results.cpu()

    def without(self, ended: set[Request]) -> "_Steps | None":
        """Forget requests that had ended before these steps. Return None if no other is left to wait for."""
        self.columns = {request: column for request, column in self.columns.items() if request not in ended}
        return self if self.columns else None

    def results(self) -> np.ndarray:
        """Return [requests, steps, 4]: each token with its log-prob, value and entropy."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._results.numpy()


class Scheduler:
    """Requests are `waiting` for a prefill, then `ready` with one sampled token, and then `running` in a slot."""

    def __init__(
        self, make_decoder: Callable[[], Decoder], slots: BatchSize, params: SamplingParams, fused: FusedDraw | None
    ) -> None:
        self._make_decoder, self.decoder, self.slots, self.params = make_decoder, make_decoder(), slots, params
        self.waiting: deque[Request] = deque()
        self.ready: deque[Request] = deque()
        self.running: list[Request] = []
        self._kept: set[Request] = set()
        self._ended: list[Request] = []
        self._fused = fused
        self._short = self.decoder.policy.short or sys.maxsize  # a sequence that outgrows this needs another cache
        self._unread: _Steps | None = None  # launched last, by a decoder that runs ahead

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.ready or self.running or self._unread)

    def add(self, request: Request) -> None:
        """Requests that follow each other and have the same prompt share it."""
        if self.decoder.policy.layout.padded and len(request.prompt) + len(request.draws) > self._short:
            raise InputError(LONG_AND_PADDED)
        self.waiting.append(request)

    def extend(self, request: Request, tokens: list[int]) -> None:
        """A kept request goes on after these tokens. It goes before new ones, since it holds memory already."""
        if len(request.tokens) + len(tokens) >= len(request.draws):
            raise ValueError(f"{len(tokens)} more tokens leave no room to sample within {len(request.draws)}")
        if request not in self._kept:
            raise ValueError("only a request that is marked `keep`, has ended and is not released can be extended")
        self._kept.remove(request)
        request.tokens += tokens
        request.turn, request.stopped = len(request.tokens), False
        if self._has_outgrown(request):
            self.release(request)
        self.waiting.appendleft(request)

    def _has_outgrown(self, request: Request) -> bool:
        """Whether, under LongRoPE, its cache or its prompt is a short sequence's and its tokens make a long one."""
        return len(request.prompt) + request.cached <= self._short < len(request.prompt) + len(request.tokens)

    def _room(self, request: Request) -> int:
        """Return how many more tokens can be fed to its cache."""
        left, fed = len(request.draws) - request.cached - 1, len(request.prompt) + request.cached
        return min(left, self._short - fed) if fed <= self._short else left

    def release(self, request: Request) -> None:
        self._kept.discard(request)
        if request.row is not None:
            self.decoder.release(request.row)
        request.row, request.cached = None, 0

    def step(self) -> list[Request]:
        """Fills the free slots and decodes a few tokens. Gives the requests that ended."""

        def work() -> None:
            try:
                self._admit()
                self._decode()
            except Exception:
                self._drop_cache()
                raise

        self.slots.retry_on_oom(work, len(self.waiting) + len(self._in_slots()) + len(self.ready) + len(self._kept), 1)
        ended, self._ended = self._ended, []
        return ended

    def _in_slots(self) -> list[Request]:
        """Return the running requests, and those that only wait for the host to read their last tokens."""
        return list(dict.fromkeys([*(self._unread.columns if self._unread else ()), *self.running]))

    def _drop_cache(self) -> None:
        """It may be half written. Every token that the host has read is kept, and a prefill brings requests back."""
        self.waiting.extendleft(reversed([*self._in_slots(), *self.ready]))
        self.running = []
        self.ready.clear()
        self._unread = None
        for request in *self.waiting, *self._kept:
            request.row, request.cached = None, 0
        if self.decoder.graphs is not None:  # the larger ones would hold memory for batches that no longer come
            self.decoder.graphs.clear()
        self.decoder.close()
        self.decoder = self._make_decoder()

    def _admit(self) -> None:
        if self.running and not self.decoder.admits_midway:
            return
        while len(self.running) < self.slots.value and (self.ready or self.waiting):
            if not self.ready:
                self._prefill()
            while self.ready and len(self.running) < self.slots.value:
                self.running.append(self.ready.popleft())
            if self.running and not self.decoder.admits_midway:
                break

    def _next_prefill(self) -> list[list[Request]]:
        """Groups that share a prompt. They may be more than the free slots, since a pass for each would cost more."""
        slots, groups, tokens = self.slots.value, list[list[Request]](), list[int]()
        if not self.decoder.admits_midway:
            return [[request] for request in islice(self.waiting, slots)]
        wanted = slots - len(self.running) + slots // 4

        def sharing(request: Request) -> object:
            return request.prompt if request.row is None and not self._has_outgrown(request) else id(request)

        for _, same in groupby(self.waiting, key=sharing):
            group = list(same)
            if any(request.tokens for request in group):  # they are back after running out of memory
                group = group[: max(wanted, 1)]
            tokens.append(group[0].uncached + sum(len(request.tokens) for request in group[1:]))
            size = len(tokens) * max(tokens) if self.decoder.policy.layout.padded else sum(tokens)
            if groups and (wanted <= 0 or size > prefill_tokens(self.decoder.device)):
                break
            groups.append(group)
            wanted -= len(group)
        return groups

    def _prefill(self) -> None:
        decoder, groups = self.decoder, self._next_prefill()
        requests = [request for group in groups for request in group]
        outputs, places = [], {}
        if new := [group for group in groups if group[0].row is None or not decoder.admits_midway]:
            # Only a prompt can be shared. A request that is alone is fed all that it has.
            fed = [group[0].tokens if len(group) == 1 else [] for group in new]
            prompts = [group[0].prompt + more for group, more in zip(new, fed, strict=True)]
            rows, output = decoder.start(prompts, list(map(len, new)))
            outputs.append(output)
            for place, (group, own, more) in enumerate(zip(new, rows, fed, strict=True)):
                for request, row in zip(group, own, strict=True):
                    request.row, request.cached, places[request] = row, len(more), place
        if longer := [request for request in requests if request.uncached]:
            outputs.append(
                decoder.extend([each.row for each in longer], [each.tokens[each.cached :] for each in longer])
            )
            for place, request in enumerate(longer, len(new)):
                request.cached, places[request] = len(request.tokens), place
        output = NextToken(*map(torch.cat, zip(*outputs, strict=True)))
        for start in range(0, len(requests), self.slots.value):
            some = requests[start : start + self.slots.value]
            index = to_device([places[request] for request in some], decoder.device)
            uniforms = to_device([request.draws[len(request.tokens)] for request in some], index.device, torch.float32)
            first = _Steps(some, [self.draw(some, NextToken(*(x[index] for x in output)), uniforms)])
            self._record(first)
            self.ready += first.columns
            for _ in some:
                self.waiting.popleft()

    def _decode(self) -> None:
        """Launch the next steps, and record their tokens.

        A decoder that runs ahead records the steps before them instead, so the device works while the host does.
        """
        launched = self._launch() if self.running else None
        if self.decoder.runs_ahead:
            ended = self._record(self._unread) if self._unread else set()
            self._unread = launched.without(ended) if launched else None
        else:
            ended = self._record(launched) if launched else set()
        # A request that has been launched up to its limit frees its slot at once.
        self.running = [each for each in self.running if each not in ended and self._room(each)]

    def _launch(self) -> _Steps:
        decoder, running = self.decoder, self.running
        steps = min(decoder.steps_per_sync, *map(self._room, running))
        decoder.select([request.row for request in running], steps)
        tokens = to_device([request.tokens[-1] for request in running], decoder.device)
        if self._unread is not None:  # the last tokens of its requests are only on the device
            columns = to_device([self._unread.columns.get(request, -1) for request in running], decoder.device)
            tokens = torch.where(columns < 0, tokens, self._unread.last_tokens[columns].long())
        uniforms = np.stack([request.draws[request.cached + 1 :][:steps] for request in running], 1)
        drawn = []
        for own in to_device(uniforms, decoder.device, torch.float32):
            drawn.append(decoder.step(tokens, partial(self.draw, running), own))
            tokens = drawn[-1][0][:, 0].long()
        for request in running:
            request.cached += steps
        return _Steps(running, drawn)

    def draw(self, requests: list[Request], output: NextToken, uniforms: Tensor) -> list[Tensor]:
        """Return [rows, 4] with each token, its log-prob, its value and the entropy, and on request the logits."""
        for row in close_races(output.logits, uniforms, self.params) if self.params.exact else ():
            # A pass over the row alone rounds the same way whatever else is being decoded.
            alone = Decoder(self.decoder.policy).start([requests[row].prompt + requests[row].tokens], [1])[1]
            output.logits[row] = alone.logits[0]
        sample = self._fused or partial(sample_tokens, params=self.params)
        tokens, logps, entropy = sample(output.logits, uniforms)
        critic = self.decoder.policy.value_head
        values = logps if critic is None else critic(output.hidden)
        results = torch.stack([tokens.float(), logps, values, logps if entropy is None else entropy], 1)
        return [results, output.logits] if self.params.return_logits else [results]

    def _record(self, steps: _Steps) -> set[Request]:
        """Give the steps' tokens to their requests. Those that end or need a new prefill leave, and are returned."""
        results = steps.results()
        if np.isnan(results[list(steps.columns.values()), :, 1]).any():
            name = self.decoder.policy.name
            raise MinirlError(f"{name} gives logits that are not numbers, so there is nothing to sample from")
        tokens = results[..., 0].astype(int).tolist()
        ended = set()
        for request, column in list(steps.columns.items()):
            start = len(request.tokens)
            for token in tokens[column]:
                request.tokens.append(token)
                request.stopped = self.params.stops(request.tokens, request.turn)
                if request.stopped:
                    break
            stop = len(request.tokens)
            request.sampled[start:stop] = True
            request.scores[start:stop] = results[column, : stop - start, 1:]
            for position, logits in zip(range(start, stop), steps.logits, strict=False):
                request.logits[position] = logits[column]
            if request.stopped or stop == len(request.draws):
                del steps.columns[request]
                ended.add(request)
                self._end(request)
            elif self._has_outgrown(request):
                del steps.columns[request]
                ended.add(request)
                self.release(request)
                self.waiting.append(request)
        return ended

    def _end(self, request: Request) -> None:
        self._ended.append(request)
        if not request.keep:
            self.release(request)
            return
        self._kept.add(request)
        self.decoder.rewind(request.row, request.cached - len(request.tokens) + 1)
        request.cached = len(request.tokens) - 1
