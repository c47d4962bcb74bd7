"""Continuous batching: a sequence takes a slot in the batch as soon as another has left it."""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirl import ops
from minirl.allocation import BatchSize
from minirl.data.batch import to_device
from minirl.engine.decoder import Decoder, concatenated, prefill_tokens, rows_of, whole_pass
from minirl.engine.sampling import FusedDraw, SamplingParams, close_races, gumbel_noise, sample_tokens
from minirl.errors import MinirlError
from minirl.models.policy import NextToken

OnTokens = Callable[[list[int]], None]


class Sequence:
    """A prompt and all that has followed it, over one or more turns."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []  # after the prompt: those sampled, and those between the turns
        self.row: Any = None  # the decoder's, once the prompt has been fed
        # How many tokens after the prompt have been fed. The host may not have read the last yet.
        self.cached = 0

    def begin_turn(
        self, params: SamplingParams, draws: np.ndarray, *, keep: bool = False, on_tokens: OnTokens | None = None
    ) -> None:
        """Ask for a token for each of the uniform `draws`, or for as many as come before a stop."""
        self.params = params
        self.draws = draws
        self.keep = keep  # whether its cache outlasts the turn
        self.on_tokens = on_tokens
        self.turn_start = len(self.tokens)
        self.limit = len(self.tokens) + len(draws)
        self.stopped = False  # whether it met a stop, and was not cut off
        self.scores = np.zeros((len(draws), 3), np.float32)  # log-prob, value and entropy
        self.logits: list[Tensor] = []  # on request

    @property
    def turn_tokens(self) -> list[int]:
        return self.tokens[self.turn_start :]

    @property
    def uncached(self) -> int:
        """The number of tokens that a prefill would have to feed."""
        prompt = len(self.prompt) if self.row is None else 0
        return prompt + len(self.tokens) - self.cached

    def draws_from(self, position: int) -> np.ndarray:
        """Return the uniform numbers for `tokens[position:]`."""
        return self.draws[position - self.turn_start :]

    def append(self, tokens: list[int], scores: np.ndarray) -> int:
        """Take sampled tokens with their scores, up to the first stop. Return how many it took."""
        before = len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            self.stopped = self.params.stops(self.tokens, self.turn_start)
            if self.stopped:
                break
        count = len(self.tokens) - before
        start = before - self.turn_start
        self.scores[start : start + count] = scores[:count]
        return count


class _Steps:
    """Decode steps that have been launched, and whose results are on their way to the host."""

    def __init__(self, sequences: list[Sequence], drawn: list[list[Tensor]]) -> None:
        """`drawn` has what `Scheduler.draw` returned in each step."""
        # Each sequence's place in the batch. One that leaves is deleted.
        self.places = {sequence: place for place, sequence in enumerate(sequences)}
        self.logits = [step[1] for step in drawn if len(step) > 1]
        self.last_tokens = drawn[-1][0][:, 0]
        results = torch.stack([step[0] for step in drawn], 1)
        self._copied = None
        if results.is_cuda:
            # The host waits for this copy alone, and not for the steps that are launched after it.
            pinned = torch.empty_like(results, device="cpu").pin_memory()
            self._results = pinned.copy_(results, non_blocking=True)
            self._copied = torch.cuda.current_stream(results.device).record_event()
        else:
            self._results = results.cpu()

    def without(self, gone: set[Sequence]) -> "_Steps | None":
        """Forget sequences that have left. Return None if no other remains to wait for."""
        for sequence in gone:
            self.places.pop(sequence, None)
        return self if self.places else None

    def results(self) -> np.ndarray:
        """Return [sequences, steps, 4]: each token with its log-prob, value and entropy."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._results.numpy()


class Scheduler:
    """Decides which sequences are fed in each pass, and gives them their tokens.

    A sequence is `queued` until it may begin, `waiting` for a prefill, `ready` with one sampled
    token, and then `running` in a slot. One that is to be kept holds its cache, but no slot, until
    it is added again for another turn or is released.
    """

    def __init__(
        self,
        make_decoder: Callable[[], Decoder],
        slots: BatchSize,
        params: SamplingParams,
        fused_draw: FusedDraw | None,
    ) -> None:
        self._make_decoder = make_decoder
        self.decoder = make_decoder()
        self.policy = self.decoder.policy
        self.slots = slots
        self._fused_draw = fused_draw
        self._exact = self.policy.is_exact()
        # Under LongRoPE, a sequence that grows beyond this length needs other keys in its cache.
        self._short = self.policy.original_context or sys.maxsize

        self.queued: list[list[Sequence]] = []  # in groups that begin together
        self.waiting: deque[Sequence] = deque()
        self.ready: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._begun: set[Sequence] = set()  # and not yet released
        self._unread: _Steps | None = None  # the last steps of a decoder that runs ahead
        # What the present step has to tell.
        self._ended: list[Sequence] = []
        self._streaming: dict[Sequence, OnTokens] = {}
        self._configure(params)

    def _configure(self, params: SamplingParams) -> None:
        """Draw tokens by these settings from now on."""
        seed = params.noise_seed
        self._noise = None if seed is None else gumbel_noise(seed, self.policy.model)
        self.params = params
        if self._fused_draw is not None:
            self._fused_draw.configure(params, self._noise)
        if self.decoder.graphs is not None:
            # A graph holds the settings as constants, unless the kernel reads them from tensors.
            held = params.batch_key if self._fused_draw is None or self.policy.tower else params.return_logits
            self.decoder.graphs.require("draw", held)

    @property
    def busy(self) -> bool:
        """Whether `step` has work. If not, what is still queued waits for a release."""
        return bool(self.waiting or self.ready or self.running or self._unread)

    def add(self, sequences: list[Sequence]) -> None:
        """Take sequences that have been given a turn: new ones, and kept ones that go on."""
        new = [sequence for sequence in sequences if sequence not in self._begun]
        # Equal prompts become neighbours and are shared, and like lengths need little padding.
        new.sort(key=lambda sequence: (-len(sequence.prompt), sequence.prompt))
        self.queued += [[sequence] for sequence in sequences if sequence in self._begun]
        groups = groupby(new, key=lambda each: (each.prompt, each.keep, each.params.batch_key))
        self.queued += [list(group) for _, group in groups]
        self._begin_queued()

    def release(self, sequences: set[Sequence]) -> None:
        """Forget these sequences and free their slots and caches, even if they have not ended."""

        def others(among: Iterable[Sequence]) -> list[Sequence]:
            return [sequence for sequence in among if sequence not in sequences]

        self.queued = [group for group in map(others, self.queued) if group]
        self.waiting = deque(others(self.waiting))
        self.ready = deque(others(self.ready))
        self.running = others(self.running)
        self._ended = others(self._ended)
        if self._unread is not None:
            self._unread = self._unread.without(sequences)
        for sequence in sequences:
            self._streaming.pop(sequence, None)
            self._begun.discard(sequence)
            self._free_row(sequence)
        self._begin_queued()

    def step(self) -> list[Sequence]:
        """Fill the free slots and decode a few tokens. Return the sequences whose turn ended."""

        def work() -> None:
            try:
                self._fill_slots()
                self._decode()
            except Exception:
                self._drop_cache()
                raise

        self.slots.retry_on_oom(work, len(self._begun), 1)
        while self._streaming:
            sequence, on_tokens = self._streaming.popitem()
            on_tokens(sequence.turn_tokens)
        ended = self._ended
        self._ended = []
        if ended:
            self._begin_queued()
        return ended

    def _begin_queued(self) -> None:
        """Begin the queued sequences that may. The settings change only when the batch is empty."""
        left = []
        was_busy = self.busy
        is_draining = False  # for an earlier sequence with other settings, which would else starve
        for group in self.queued:
            first = group[0]
            goes_on = first in self._begun
            other_settings = first.params.batch_key != self.params.batch_key
            # A sequence holds its cache while it waits for a tool, so their number needs a limit.
            no_room = first.keep and not goes_on and len(self._begun) >= 2 * self.slots.value
            if was_busy and other_settings and not no_room:
                is_draining = True
            if no_room or is_draining or (other_settings and self.busy):
                left.append(group)
                continue
            if other_settings:
                self._configure(first.params)
            if goes_on:
                if self._has_outgrown(first):
                    self._free_row(first)
                self.waiting.appendleft(first)  # before new ones, since it holds memory already
            else:
                self._begun.update(group)
                self.waiting += group
        self.queued = left

    def _has_outgrown(self, sequence: Sequence) -> bool:
        """Return whether the sequence has become long under LongRoPE, and its cache is short."""
        prompt = len(sequence.prompt)
        return prompt + sequence.cached <= self._short < prompt + len(sequence.tokens)

    def _room(self, sequence: Sequence) -> int:
        """Return how many more tokens can be fed to the sequence's cache."""
        left = sequence.limit - sequence.cached - 1  # the last token is never fed
        fed = len(sequence.prompt) + sequence.cached
        return min(left, self._short - fed) if fed <= self._short else left

    def _free_row(self, sequence: Sequence) -> None:
        if sequence.row is not None:
            self.decoder.release(sequence.row)
        sequence.row = None
        sequence.cached = 0

    def _drop_cache(self) -> None:
        """Start with a new cache, since an error may have left this one half written.

        Every token that the host has read is kept, and a prefill brings each sequence back.
        """
        unread = self._unread.places if self._unread else {}
        interrupted = dict.fromkeys([*unread, *self.running, *self.ready])
        self.waiting.extendleft(reversed(interrupted))
        self.running = []
        self.ready.clear()
        self._unread = None
        for sequence in self._begun:
            sequence.row = None
            sequence.cached = 0
        if self.decoder.graphs is not None:
            # The larger graphs would hold memory for batches that no longer come.
            self.decoder.graphs.clear()
        self.decoder.close()
        self.decoder = self._make_decoder()

    def _fill_slots(self) -> None:
        while len(self.running) < self.slots.value and (self.ready or self.waiting):
            if self.running and not self.decoder.admits_midway:
                return
            if not self.ready:
                self._prefill()
            while self.ready and len(self.running) < self.slots.value:
                self.running.append(self.ready.popleft())

    def _prefill(self) -> None:
        """Feed the first waiting sequences all that they have, and draw a token for each."""
        groups = self._next_groups()
        output, places = self._feed(groups)
        sequences = [sequence for group in groups for sequence in group]
        device = self.decoder.device
        for start in range(0, len(sequences), self.slots.value):
            batch = sequences[start : start + self.slots.value]
            index = to_device([places[sequence] for sequence in batch], device)
            draws = [sequence.draws_from(len(sequence.tokens))[0] for sequence in batch]
            uniforms = to_device(draws, device, torch.float32)
            first = _Steps(batch, [self.draw(batch, rows_of(output, index), uniforms)])
            self._record(first)
            self.ready += first.places
            for _ in batch:
                self.waiting.popleft()

    def _next_groups(self) -> list[list[Sequence]]:
        """Return the sequences for the next prefill, in groups that share a prompt.

        They may be more than the free slots, since a pass for each slot would cost more.
        """
        slots = self.slots.value
        if not self.decoder.admits_midway:
            return [[sequence] for sequence in islice(self.waiting, slots)]

        def shared_prompt(sequence: Sequence) -> object:
            can_share = sequence.row is None and not self._has_outgrown(sequence)
            return sequence.prompt if can_share else id(sequence)

        wanted = slots - len(self.running) + slots // 4
        groups: list[list[Sequence]] = []
        sizes: list[int] = []  # in tokens
        for _, same in groupby(self.waiting, key=shared_prompt):
            group = list(same)
            if any(sequence.tokens for sequence in group):  # back after running out of memory
                group = group[: max(wanted, 1)]
            sizes.append(group[0].uncached + sum(len(sequence.tokens) for sequence in group[1:]))
            total = len(sizes) * max(sizes) if self.policy.layout.padded else sum(sizes)
            if groups and (wanted <= 0 or total > prefill_tokens(self.decoder.device)):
                break
            groups.append(group)
            wanted -= len(group)
        return groups

    def _feed(self, groups: list[list[Sequence]]) -> tuple[NextToken, dict[Sequence, int]]:
        """Feed what is not cached. Return the model's output, and each sequence's row in it."""
        decoder = self.decoder
        outputs = []
        places = {}

        new = [group for group in groups if group[0].row is None or not decoder.admits_midway]
        if new:
            # Only a prompt can be shared. A sequence that is alone is fed all that it has.
            tails = [group[0].tokens if len(group) == 1 else [] for group in new]
            prompts = [group[0].prompt + tail for group, tail in zip(new, tails, strict=True)]
            rows, output = decoder.start(prompts, [len(group) for group in new])
            outputs.append(output)
            for place, group in enumerate(new):
                for sequence, row in zip(group, rows[place], strict=True):
                    sequence.row = row
                    sequence.cached = len(tails[place])
                    places[sequence] = place

        longer = [sequence for group in groups for sequence in group if sequence.uncached]
        if longer:
            tails = [sequence.tokens[sequence.cached :] for sequence in longer]
            outputs.append(decoder.extend([sequence.row for sequence in longer], tails))
            for place, sequence in enumerate(longer, len(new)):
                sequence.cached = len(sequence.tokens)
                places[sequence] = place
        return concatenated(outputs), places

    def _decode(self) -> None:
        """Launch the next steps, and record their tokens.

        A decoder that runs ahead records the steps before them instead, so that the device works
        while the host does.
        """
        launched = self._launch() if self.running else None
        if self.decoder.runs_ahead:
            gone = self._record(self._unread) if self._unread else set()
            self._unread = launched.without(gone) if launched else None
        else:
            gone = self._record(launched) if launched else set()
        # A sequence that has been launched up to its limit frees its slot at once.
        self.running = [each for each in self.running if each not in gone and self._room(each)]

    def _launch(self) -> _Steps:
        decoder = self.decoder
        running = self.running
        steps = min(decoder.steps_per_sync, *map(self._room, running))
        decoder.select([sequence.row for sequence in running], steps)

        tokens = to_device([sequence.tokens[-1] for sequence in running], decoder.device)
        if self._unread is not None:  # the last tokens of its sequences are only on the device
            places = [self._unread.places.get(sequence, -1) for sequence in running]
            index = to_device(places, decoder.device)
            tokens = torch.where(index < 0, tokens, self._unread.last_tokens[index].long())

        draws = [sequence.draws_from(sequence.cached + 1)[:steps] for sequence in running]
        drawn = []
        for uniforms in to_device(np.stack(draws, 1), decoder.device, torch.float32):
            drawn.append(decoder.step(tokens, partial(self.draw, running), uniforms))
            tokens = drawn[-1][0][:, 0].long()
        for sequence in running:
            sequence.cached += steps
        return _Steps(running, drawn)

    def draw(self, sequences: list[Sequence], output: NextToken, uniforms: Tensor) -> list[Tensor]:
        """Return [rows, 4] with each token, log-prob, value and entropy, and on request the logits.

        Where there is no critic, or no entropy was asked for, the log-prob fills that column.
        """
        tower = self.policy.tower
        allowed = tower.without_placeholders if tower else lambda logits: logits
        if self._exact and self._noise is not None:
            for row in close_races(allowed(output.logits), uniforms, self.params, self._noise):
                # A pass over the row alone rounds the same way whatever else is being decoded.
                context = sequences[row].prompt + sequences[row].tokens
                output.logits[row] = whole_pass(self.policy, [context]).logits[0]
        sample = self._fused_draw or partial(sample_tokens, params=self.params, noise=self._noise)
        tokens, logps, entropy = sample(allowed(output.logits), uniforms)
        if tower:  # the log-probs are the policy's own, as they are under top-k
            scaled = output.logits / self.params.temperature
            logps = ops.selective_log_softmax(scaled, tokens.long())
        critic = self.policy.value_head
        values = logps if critic is None else critic(output.hidden)
        entropy = logps if entropy is None else entropy
        results = torch.stack([tokens.float(), logps, values, entropy], 1)
        return [results, output.logits] if self.params.return_logits else [results]

    def _record(self, steps: _Steps) -> set[Sequence]:
        """Give the steps' tokens to their sequences. Return those that end or need a prefill."""
        results = steps.results()
        logps = results[list(steps.places.values()), :, 1]
        if np.isnan(logps).any():
            raise MinirlError(
                f"{self.policy.name} gives logits that are not numbers, so there is nothing to sample from"
            )
        tokens = results[..., 0].astype(int).tolist()
        gone = set()
        for sequence, place in steps.places.items():
            count = sequence.append(tokens[place], results[place, :, 1:])
            sequence.logits += [logits[place] for logits in steps.logits[:count]]
            if sequence.on_tokens is not None:
                self._streaming[sequence] = sequence.on_tokens
            if sequence.stopped or len(sequence.tokens) == sequence.limit:
                gone.add(sequence)
                self._end_turn(sequence)
            elif self._has_outgrown(sequence):
                gone.add(sequence)
                self._free_row(sequence)
                self.waiting.append(sequence)
        steps.without(gone)
        return gone

    def _end_turn(self, sequence: Sequence) -> None:
        self._ended.append(sequence)
        if sequence.keep:
            # The cache is to hold all but the last token, and may have been fed beyond the stop.
            self.decoder.rewind(sequence.row, sequence.cached - len(sequence.tokens) + 1)
            sequence.cached = len(sequence.tokens) - 1
        else:
            self._begun.remove(sequence)
            self._free_row(sequence)
