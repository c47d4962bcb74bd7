"""Continuous batching: a request takes a slot as soon as another has left it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import to_device
from minirl.core.errors import MinirlError
from minirl.core.sizes import BatchSize
from minirl.models.decoders import Decoder, prefill_tokens
from minirl.models.policy import NextToken
from minirl.sampling.drawing import SamplingParams, close_races, sample_tokens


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
    cached: int = 0  # how many of `tokens` that has seen
    turn: int = 0  # where the latest run of sampled tokens began

    def __post_init__(self) -> None:
        self.sampled = np.zeros(len(self.draws), bool)
        self.scores = np.zeros((len(self.draws), 3), np.float32)
        self.logprobs, self.values, self.entropy = self.scores.T  # the last two with a critic, and on request

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached + (0 if self.row is not None else len(self.prompt))


class Scheduler:
    """Requests are `waiting` for a prefill, then `ready` with one sampled token, and then `running` in a slot."""

    def __init__(self, make_decoder: Callable[[], Decoder], slots: BatchSize, params: SamplingParams) -> None:
        self._make_decoder, self.decoder, self.slots, self.params = make_decoder, make_decoder(), slots, params
        self.waiting: deque[Request] = deque()
        self.ready: deque[Request] = deque()
        self.running: list[Request] = []
        self._kept: set[Request] = set()
        self._ended: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.ready or self.running)

    def add(self, request: Request) -> None:
        """Requests that follow each other and have the same prompt share it."""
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
        self.waiting.appendleft(request)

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
                if self.running:
                    self._decode()
            except Exception:
                self._drop_cache()
                raise

        self.slots.retry_on_oom(work, len(self.waiting) + len(self.ready) + len(self.running) + len(self._kept), 1)
        ended, self._ended = self._ended, []
        return ended

    def _drop_cache(self) -> None:
        """It may be half written. Every sampled token is kept, and a prefill brings the requests back."""
        self.waiting.extendleft(reversed([*self.running, *self.ready]))
        self.running, self.ready = [], deque()
        for request in *self.waiting, *self._kept:
            request.row, request.cached = None, 0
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
        for _, same in groupby(self.waiting, key=lambda each: each.prompt if each.row is None else id(each)):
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
            drawn = self._draw(some, NextToken(*(x[index] for x in output)), self._draws(some, 1)[0])
            self.ready += self._record(some, [drawn])
            for _ in some:
                self.waiting.popleft()

    def _decode(self) -> None:
        decoder, running = self.decoder, self.running
        steps = min(decoder.steps_per_sync, *(len(request.draws) - len(request.tokens) for request in running))
        decoder.select([request.row for request in running], steps)
        tokens, drawn = to_device([request.tokens[-1] for request in running], decoder.device), []
        for draws in self._draws(running, steps):
            drawn.append(self._draw(running, decoder.step(tokens), draws))
            tokens = drawn[-1][0]
        for request in running:
            request.cached += steps
        self.running = self._record(running, drawn)

    def _draws(self, requests: list[Request], steps: int) -> Tensor:
        draws = np.stack([request.draws[len(request.tokens) :][:steps] for request in requests], 1)
        return to_device(draws, self.decoder.device, torch.float32)

    def _draw(self, requests: list[Request], output: NextToken, draws: Tensor) -> list[Tensor]:
        """Tokens, their log-probs, values and entropies, and on request the logits."""
        for row in close_races(output.logits, draws, self.params) if self.params.exact else ():
            # A pass over the row alone rounds the same way whatever else is being decoded.
            alone = Decoder(self.decoder.policy).start([requests[row].prompt + requests[row].tokens], [1])[1]
            output.logits[row] = alone.logits[0]
        tokens, logps, entropy = sample_tokens(output.logits, draws, self.params)
        critic = self.decoder.policy.value_head
        values = None if critic is None else critic(output.hidden)
        drawn = [tokens, *(logps if scores is None else scores for scores in (logps, values, entropy))]
        return [*drawn, output.logits.clone()] if self.params.return_logits else drawn

    def _record(self, requests: list[Request], steps: list[list[Tensor]]) -> list[Request]:
        """Takes the steps' results from the device, in one transfer. Gives the requests that go on."""
        tokens, *scores = (torch.stack(column) for column in islice(zip(*steps, strict=True), 4))
        results, going = torch.stack([tokens.float(), *scores], 2).transpose(0, 1).cpu().numpy(), []
        if np.isnan(results[..., 1]).any():
            name = self.decoder.policy.name
            raise MinirlError(f"{name} gives logits that are not numbers, so there is nothing to sample from")
        for number, (request, own) in enumerate(zip(requests, results, strict=True)):
            for step, result in zip(steps, own, strict=True):
                position = len(request.tokens)
                request.tokens.append(int(result[0]))
                request.sampled[position], request.scores[position] = True, result[1:]
                if self.params.return_logits:
                    request.logits[position] = step[4][number]
                request.stopped = self.params.stops(request.tokens, request.turn)
                if request.stopped or position + 1 == len(request.draws):
                    self._end(request)
                    break
            else:
                going.append(request)
        return going

    def _end(self, request: Request) -> None:
        self._ended.append(request)
        if not request.keep:
            self.release(request)
            return
        self._kept.add(request)
        self.decoder.rewind(request.row, request.cached - len(request.tokens) + 1)
        request.cached = len(request.tokens) - 1
