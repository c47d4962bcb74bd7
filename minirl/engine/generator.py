"""The one way to get a sample: the `Generator` interface, and the `Engine` that implements it.

Callers are coroutines under `calls.run`, whose event loop is on another thread. They only leave
requests and wait. All work with torch happens on the main thread, where the scheduler runs.
"""

import asyncio
import contextlib
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from minirl import calls, console
from minirl.allocation import BatchSize
from minirl.engine.decoder import Decoder, RegroupingDecoder, StockDecoder, check_decoder, prefill_tokens
from minirl.engine.graphs import Graphs
from minirl.engine.paged_decoder import PagedDecoder, TritonDecoder, UnfusedPagedDecoder
from minirl.engine.sampling import FusedDraw, SamplingParams
from minirl.engine.scheduler import OnTokens, Scheduler, Sequence
from minirl.engine.weights import Casts, SamplingWeights, find_casts
from minirl.errors import InputError
from minirl.models import selfcheck, vocabulary
from minirl.models.packing import LONG_AND_PADDED
from minirl.models.policy import Policy
from minirl.models.source import quiet_transformers

TIMED_TOKENS = 8  # the decode steps that `Engine.decode_speed` takes the median of


# The columns of a sample's `scores`.
LOGP, VALUE, ENTROPY = range(3)


class Sample(NamedTuple):
    """One turn of the model."""

    tokens: list[int]  # the one that ended the turn included
    # [len(tokens), 3]: the log-prob at the temperature, before top-k and top-p; a shared critic's
    # value, if the policy has one; and the entropy, on request.
    scores: np.ndarray
    stopped: bool  # whether it met a stop, and was not cut off
    cache: Any = None  # with `keep`: the generator's own handle on what it has kept
    logits: Tensor | None = None  # [len(tokens), V], on request


class Generator(Protocol):
    """Token ids in, sampled tokens and their log-probs out."""

    def session(self) -> AbstractContextManager[None]:
        """Return a context, for the main thread, in which samples come from the policy's weights.

        The weights must not change meanwhile. A generator with a copy of its own would refresh it
        here. Afterwards, caches and prepared weights are freed.
        """

    async def generate(
        self,
        tokens: list[int],
        params: SamplingParams,
        draws: np.ndarray,
        cached: Sample | None = None,
        *,
        keep: bool = False,
        on_tokens: OnTokens | None = None,
    ) -> Sample:
        """Return the turn that follows `tokens`, which are the whole context.

        `draws` has a uniform number for each token that may be sampled, so its length is the limit.

        With `keep`, the cache outlives the turn, until the sample is released or passed as
        `cached`. It is reused if `tokens` extends that sample's context and tokens, and is released
        otherwise. Only so many caches are kept at once, so a new request may wait for a release.

        `on_tokens` is called on the main thread with the turn's tokens so far.
        """

    def release(self, sample: Sample) -> None:
        """Free the sample's cache, if it still has one. Any thread may call this, at any time."""


def generate_all(
    generator: Generator, prompts: Iterable[list[int]], params: SamplingParams, draws: Iterable[np.ndarray]
) -> list[Sample]:
    """Return one sample for each prompt, from a session of their own."""
    requests = list(zip(prompts, draws, strict=True))
    with generator.session():
        return calls.run_all(generator.generate(prompt, params, own) for prompt, own in requests)


class Paths(NamedTuple):
    """The fastest way to sample from a model that has passed its checks."""

    decoder: type[Decoder]
    compiled: bool = False
    graphed: bool = False
    casts: Casts | None = None  # None if they have yet to be found

    @property
    def description(self) -> str:
        how = "sampling by CUDA graph" if self.graphed else "sampling"
        return f"{how} {self.decoder.description}"


def choose_paths(policy: Policy, *, compiled: bool) -> Paths:
    """Return the fastest paths that pass their checks, and say why for each that does not."""
    device = policy.model.device
    weights = SamplingWeights(policy, find_casts(policy))

    def passes(paths: Paths, fallback: str) -> bool:
        def check() -> None:
            check_decoder(policy, paths.decoder, Graphs(device) if paths.graphed else None)
            # Once is enough for the draw, which neither compiling nor a graph changes.
            if paths.decoder is TritonDecoder and not (paths.compiled or paths.graphed):
                FusedDraw(policy.model).check()

        with weights.prepared(compiled=paths.compiled), quiet_transformers():
            reason = selfcheck.failure_of(check)
        selfcheck.report_fallback(policy.name, reason, fallback)
        return reason is None

    paths = Paths(Decoder, casts=weights.casts)
    for decoder, fallback in _decoders_to_try(policy).items():
        if passes(Paths(decoder), fallback):
            paths = paths._replace(decoder=decoder)
            break
    if paths.decoder in (Decoder, StockDecoder):
        return paths
    if compiled and policy.compiled:
        faster = paths._replace(compiled=True)
        paths = faster if passes(faster, "uncompiled layers to sample") else paths
    if device.type == "cuda" and not policy.layout.padded:
        faster = paths._replace(graphed=True)
        paths = faster if passes(faster, "no CUDA graph") else paths
    return paths


def _decoders_to_try(policy: Policy) -> dict[type[Decoder], str]:
    """Return the decoders that may suit the policy, fastest first, each with its fallback."""
    if policy.layout.padded:
        return {RegroupingDecoder: "whole batches to sample", StockDecoder: "no cache to sample"}
    decoders: dict[type[Decoder], str] = {}
    if policy.model.device.type == "cuda":
        decoders[TritonDecoder] = "torch's attention to sample"
    decoders[PagedDecoder] = "no fused attention to sample"
    decoders[UnfusedPagedDecoder] = "no cache to sample"
    return decoders


class Engine:
    """A `Generator` that shares the policy's weights, and uses the fastest sound decoder."""

    def __init__(
        self, policy: Policy, batch_size: BatchSize, *, online: bool = False, paths: Paths | None = None
    ) -> None:
        """An `online` engine samples many times, so it pays to compile and to keep CUDA graphs.

        `paths` are ones that were proved before.
        """
        self.policy = policy
        self.batch_size = batch_size
        self.paths = paths or choose_paths(policy, compiled=online)
        casts = find_casts(policy) if self.paths.casts is None else self.paths.casts
        self.weights = SamplingWeights(policy, casts)

        triton = self.paths.decoder is TritonDecoder
        self._fused_draw = FusedDraw(policy.model) if triton else None
        self._graphs: Graphs | None = None
        if self.paths.graphed:
            self._graphs = Graphs(policy.model.device, lasting=online and triton)
        self._session: _Session | None = None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """See `Generator`. From the first request on, the main thread is in autocast and no_grad.

        A context that sets those modes must therefore enclose the session, and not lie inside it.
        """
        if self._session is not None:
            raise RuntimeError("the engine is in a session already")
        with ExitStack() as stack:
            stack.callback(setattr, self, "_session", None)
            self._session = _Session(lambda params: stack.enter_context(self.scheduler(params)))
            yield

    async def generate(
        self,
        tokens: list[int],
        params: SamplingParams,
        draws: np.ndarray,
        cached: Sample | None = None,
        *,
        keep: bool = False,
        on_tokens: OnTokens | None = None,
    ) -> Sample:
        """See `Generator`. Requests whose `params.batch_key` agree are batched, and others wait."""
        session = self._session
        if session is None:
            raise RuntimeError("the engine generates only inside its session()")
        if not tokens or not len(draws):
            raise ValueError("a request needs at least one token, and room to sample one")
        short = self.policy.original_context
        if short and self.policy.layout.padded and len(tokens) + len(draws) > short:
            raise InputError(LONG_AND_PADDED)
        sequence = session.sequence_for(list(tokens), cached)
        sequence.begin_turn(params, draws, keep=keep, on_tokens=on_tokens)
        return await session.sample(sequence)

    def release(self, sample: Sample) -> None:
        session = self._session
        if session is not None:
            session.release(sample)

    def give_up_graphs(self) -> bool:
        """Free the memory that is kept between rollouts, and return whether there was any."""
        if self._graphs is None or not self._graphs.lasting:
            return False
        console.warn("out of memory: CUDA graphs are no longer kept between rollouts, which is slower")
        self._graphs.lasting = False
        self._graphs.clear()
        self.weights.kept_head = None
        return True

    def decode_speed(self, prompt: list[int], rows: int, params: SamplingParams, clock: Callable[[], float]) -> float:
        """Return the tokens per second of `rows` rows that are near `params.max_new_tokens`.

        No row shares its cache, so this runs out of memory if a rollout could.
        """
        model = self.policy.model
        steps = min(TIMED_TOKENS, params.max_new_tokens)
        prompt = prompt + prompt[-1:] * (params.max_new_tokens - steps)
        # Only a few prompts are prefilled, which is quicker. Each row then takes a copy of one.
        distinct = min(rows, max(1, prefill_tokens(model.device) // len(prompt)))
        vocab = vocabulary.size(model)
        prompts = [[number % vocab, *prompt[1:]] for number in range(distinct)]
        copies = [len(range(first, rows, distinct)) for first in range(distinct)]

        times = []
        with self.scheduler(replace(params, noise_seed=None)) as scheduler:
            decoder = scheduler.decoder
            groups = decoder.start(prompts, copies)[0]
            started = [decoder.unshared(row) for group in groups for row in group]
            tokens = torch.full((rows,), 0, device=model.device)
            uniforms = torch.full((rows,), 0.5, device=model.device)
            for _ in range(steps):
                times.append(clock())
                decoder.select(started, 1)
                results = decoder.step(tokens, partial(scheduler.draw, []), uniforms)[0]
                tokens = results[:, 0].long()
        times.append(clock())
        return rows / statistics.median(np.diff(times))

    @contextlib.contextmanager
    def scheduler(self, params: SamplingParams) -> Iterator[Scheduler]:
        """Prepare the weights and give a scheduler on them. Its cache is freed afterwards."""
        graphs = self._graphs
        with ExitStack() as stack:
            self._prepare_weights(stack, params.max_new_tokens)
            if graphs is not None:
                graphs.require("weights", self.weights.addresses())
                stack.callback(self._put_away, graphs)
            make_decoder = partial(self.paths.decoder, self.policy, params.max_new_tokens, graphs)
            scheduler = Scheduler(make_decoder, self.batch_size, params, self._fused_draw)
            try:
                yield scheduler
            finally:
                scheduler.decoder.close()

    def _prepare_weights(self, stack: ExitStack, steps: int) -> None:
        prepared = partial(self.weights.prepared, compiled=self.paths.compiled, steps=steps)
        if self._graphs is not None and self._graphs.lasting:
            with contextlib.suppress(torch.OutOfMemoryError):
                stack.enter_context(prepared(in_place=True))
                return
            self.give_up_graphs()
        stack.enter_context(prepared())

    def _put_away(self, graphs: Graphs) -> None:
        """Drop the graphs that do not outlast a rollout, and use none again if a capture failed."""
        if not graphs.lasting:
            graphs.clear()
        if graphs.failure is not None:
            selfcheck.report_fallback(self.policy.name, str(graphs.failure), "no CUDA graph")
            self._graphs = None
            self.weights.kept_head = None
            self.paths = self.paths._replace(graphed=False)


class _Session:
    """Carries requests from the event loop to the scheduler on the main thread, and samples back.

    The two threads share only `_arrivals` and `_releases`. A sequence belongs to the main thread
    from its arrival to the end of its turn.
    """

    def __init__(self, open_scheduler: Callable[[SamplingParams], Scheduler]) -> None:
        self._open_scheduler = open_scheduler
        self._scheduler: Scheduler | None = None  # from the first request on
        self._arrivals: deque[Sequence] = deque()
        self._releases: deque[Sequence] = deque()
        self._callers: dict[Sequence, asyncio.Future[Sample]] = {}
        # By a sample's `cache`, which is only a key. It thus works once, and holds no memory.
        self._kept: dict[object, Sequence] = {}
        self._driver: asyncio.Task[None] | None = None
        self._wakeup = asyncio.Event()

    def sequence_for(self, tokens: list[int], cached: Sample | None) -> Sequence:
        """Return the cached sample's sequence extended to `tokens`, or else a new one."""
        kept = None if cached is None else self._kept.pop(cached.cache, None)
        if kept is None:
            return Sequence(tokens)
        known = kept.prompt + kept.tokens
        if tokens[: len(known)] != known:
            self._drop(kept)
            return Sequence(tokens)
        kept.tokens += tokens[len(known) :]
        return kept

    async def sample(self, sequence: Sequence) -> Sample:
        """Wait for the end of the sequence's turn, and return that turn."""
        self._callers[sequence] = asyncio.get_running_loop().create_future()
        self._arrivals.append(sequence)
        if self._driver is None or self._driver.done():
            self._wakeup = asyncio.Event()  # a session can outlast an event loop, and an event cannot
            self._driver = asyncio.create_task(self._drive())
        self._wakeup.set()
        try:
            sample = await self._callers[sequence]
        except BaseException:  # the caller was cancelled, or the scheduler failed
            self._drop(sequence)
            raise
        finally:
            del self._callers[sequence]
        if not sequence.keep:
            return sample
        key = object()
        self._kept[key] = sequence
        return sample._replace(cache=key)

    def release(self, sample: Sample) -> None:
        sequence = self._kept.pop(sample.cache, None)
        if sequence is not None:
            self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        """Ask for the sequence to be freed, and wake the driver, since others may wait for that."""
        self._releases.append(sequence)
        if self._driver is not None:
            with contextlib.suppress(RuntimeError):  # its loop has closed, so nobody waits
                self._driver.get_loop().call_soon_threadsafe(self._wakeup.set)

    async def _drive(self) -> None:
        """Keep the main thread at work for as long as any caller waits."""
        while self._callers:
            self._wakeup.clear()
            samples: dict[Sequence, Sample] = {}
            try:
                samples = await calls.on_main_thread(self._decode_until_a_turn_ends)
            except Exception as error:
                for future in self._callers.values():
                    if not future.done():
                        future.set_exception(error)
                self._wakeup.set()
            for sequence, sample in samples.items():
                caller = self._callers.get(sequence)
                if caller is not None and not caller.done():
                    caller.set_result(sample)
            # The callers go first, so that the next job finds all that they ask for at once, and
            # the batches do not depend on which thread is quicker.
            await asyncio.sleep(0)
            if not samples:
                await self._wakeup.wait()

    def _decode_until_a_turn_ends(self) -> dict[Sequence, Sample]:
        """Return the turns that ended in one step, or none if there is nothing to decode.

        This is the main thread's part. It takes many steps, to spare a change of thread for each.
        """
        while True:
            scheduler = self._update_scheduler()
            if scheduler is None or not scheduler.busy:
                return {}
            ended = scheduler.step()
            if ended:
                return {sequence: _last_turn(sequence) for sequence in ended}

    def _update_scheduler(self) -> Scheduler | None:
        """Hand the arrivals and the releases to the scheduler, and return it if there is one."""
        # Releases are read first, so that none is seen before its sequence's arrival.
        releases = set(_drained(self._releases))
        arrivals = [each for each in _drained(self._arrivals) if each not in releases]
        if self._scheduler is None:
            if not arrivals:
                return None
            self._scheduler = self._open_scheduler(arrivals[0].params)
        if releases:
            self._scheduler.release(releases)
        if arrivals:
            self._scheduler.add(arrivals)
        return self._scheduler


def _drained(queue: deque[Sequence]) -> list[Sequence]:
    """Take and return what is in a queue to which another thread may be appending."""
    return [queue.popleft() for _ in range(len(queue))]


def _last_turn(sequence: Sequence) -> Sample:
    tokens = sequence.turn_tokens
    logits = torch.stack(sequence.logits) if sequence.logits else None
    sequence.logits = []  # each is a view, which holds a whole batch's
    return Sample(tokens, sequence.scores[: len(tokens)], sequence.stopped, logits=logits)
