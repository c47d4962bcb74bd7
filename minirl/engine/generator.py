"""Token ids in, sampled tokens and their log-probs out. The logits are thrown away."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minirl import console
from minirl.data.batch import to_device
from minirl.engine.decoder import Decoder, check_decoder
from minirl.engine.graphs import Graphs
from minirl.engine.paged_decoder import PagedDecoder, TritonDecoder, UnfusedPagedDecoder
from minirl.engine.sampling import FusedDraw, SamplingParams
from minirl.engine.scheduler import Request, Scheduler
from minirl.engine.stock_decoder import RegroupingDecoder, StockDecoder
from minirl.engine.weights import Casts, SamplingWeights, find_casts
from minirl.models import selfcheck
from minirl.models.policy import Policy
from minirl.models.source import quiet_transformers
from minirl.runtime import BatchSize


@dataclass(frozen=True)
class Generation:
    """Generated positions only. Outside `mask` everything is 0."""

    tokens: Tensor  # [B, new], the token that ended a row included
    logprobs: Tensor  # [B, new], at the temperature, before top-k and top-p
    mask: Tensor  # [B, new]
    finished: Tensor  # [B]: whether the row met a stop, and was not cut off
    logits: Tensor | None = None  # [B, new, V], the model's own, on request
    values: Tensor | None = None  # always None, since `generate` has no critic

    def completions(self) -> list[list[int]]:
        return [row[:length] for row, length in zip(self.tokens.tolist(), self.mask.sum(1).tolist(), strict=True)]

    @classmethod
    def of(cls, requests: list[Request], device: torch.device) -> "Generation":
        mask, logits = np.stack([request.sampled for request in requests]), None
        tokens = np.zeros(mask.shape, int)
        for number, request in enumerate(requests):
            tokens[number, : len(request.tokens)] = request.tokens
            if request.logits:
                own = torch.stack(list(request.logits.values()))
                logits = own.new_zeros(*mask.shape, own.shape[1]) if logits is None else logits
                logits[number, : len(own)], request.logits = own, {}
        logprobs = to_device(np.stack([request.logprobs for request in requests]), device, torch.float32)
        finished = to_device([request.stopped for request in requests], device, torch.bool)
        return cls(to_device(tokens, device), logprobs, to_device(mask, device, torch.bool), finished, logits)


class Paths(NamedTuple):
    """The fastest way to sample from a model that has passed its checks."""

    decoder: type[Decoder]
    compiled: bool = False
    graphed: bool = False
    casts: Casts | None = None

    @property
    def description(self) -> str:
        how = "sampling by CUDA graph" if self.graphed else "sampling"
        return f"{how} {self.decoder.description}"


def choose_paths(policy: Policy, *, compiled: bool) -> Paths:
    """Return the fastest paths that pass, and say why for each that does not."""
    device = policy.model.device
    weights = SamplingWeights(policy, find_casts(policy))

    def passes(paths: Paths, fallback: str) -> bool:
        def check() -> None:
            check_decoder(policy, paths.decoder, Graphs(device) if paths.graphed else None)
            if paths.decoder is TritonDecoder and not (paths.compiled or paths.graphed):  # neither changes the draw
                _fused_draw(policy).check()

        with weights.prepared(compiled=paths.compiled), quiet_transformers():
            reason = selfcheck.failure_of(check)
        selfcheck.report_fallback(policy.name, reason, fallback)
        return reason is None

    fallbacks: dict[type[Decoder], str] = {}  # each decoder, fastest first, with what is used if it fails
    if policy.layout.padded:
        fallbacks |= {RegroupingDecoder: "whole batches to sample", StockDecoder: "no cache to sample"}
    else:
        if device.type == "cuda":
            fallbacks[TritonDecoder] = "torch's attention to sample"
        fallbacks |= {PagedDecoder: "no fused attention to sample", UnfusedPagedDecoder: "no cache to sample"}
    paths = Paths(next((kind for kind, fallback in fallbacks.items() if passes(Paths(kind), fallback)), Decoder))
    paths = paths._replace(casts=weights.casts)
    if paths.decoder in (Decoder, StockDecoder):
        return paths
    if compiled and policy.compiled and passes(paths._replace(compiled=True), "uncompiled layers to sample"):
        paths = paths._replace(compiled=True)
    if device.type == "cuda" and not policy.layout.padded and passes(paths._replace(graphed=True), "no CUDA graph"):
        paths = paths._replace(graphed=True)
    return paths


def _fused_draw(policy: Policy) -> FusedDraw:
    return FusedDraw(len(policy.model.get_input_embeddings().weight), policy.model.device)


class Engine:
    """Samples from a policy, by the fastest decoder that passes its check."""

    def __init__(
        self, policy: Policy, batch_size: BatchSize, *, online: bool = False, paths: Paths | None = None
    ) -> None:
        """An `online` engine samples again and again, so it pays to use compiled layers and to keep CUDA graphs.

        `paths` are ones that were proved before.
        """
        self.policy, self.batch_size = policy, batch_size
        self.paths = paths or choose_paths(policy, compiled=online)
        self.weights = SamplingWeights(policy, find_casts(policy) if self.paths.casts is None else self.paths.casts)
        triton = self.paths.decoder is TritonDecoder
        self._fused_draw = _fused_draw(policy) if triton else None
        self._graphs = Graphs(policy.model.device, lasting=online and triton) if self.paths.graphed else None

    def give_up_graphs(self) -> bool:
        """Free what is kept between rollouts, for when memory is short. Return whether there was anything."""
        if self._graphs is None or not self._graphs.lasting:
            return False
        console.warn("out of memory: CUDA graphs are no longer kept between rollouts, which is slower")
        self._graphs.lasting = False
        self._graphs.clear()
        self.weights.kept_head = None
        return True

    def _prepare_weights(self, stack: contextlib.ExitStack, steps: int) -> None:
        sampling = partial(self.weights.prepared, compiled=self.paths.compiled, steps=steps)
        if self._graphs is not None and self._graphs.lasting:
            with contextlib.suppress(torch.OutOfMemoryError):
                return stack.enter_context(sampling(in_place=True))
            self.give_up_graphs()
        return stack.enter_context(sampling())

    @contextlib.contextmanager
    def session(self, params: SamplingParams) -> Iterator[Scheduler]:
        """A scheduler to give requests to. The weights must not change meanwhile, and its cache is freed afterwards."""
        graphs = self._graphs
        steps = params.max_new_tokens
        with contextlib.ExitStack() as stack:
            self._prepare_weights(stack, steps)
            if graphs is not None:
                graphs.require((self.weights.addresses(), params.return_logits))
            if self._fused_draw is not None:
                self._fused_draw.configure(params)
            make_decoder = partial(self.paths.decoder, self.policy, steps, graphs)
            scheduler = Scheduler(make_decoder, self.batch_size, params, self._fused_draw)
            try:
                yield scheduler
            finally:
                scheduler.decoder.close()
                if graphs is not None and not graphs.lasting:
                    graphs.clear()
                if graphs is not None and graphs.failure is not None:
                    selfcheck.report_fallback(self.policy.name, str(graphs.failure), "no CUDA graph")
                    self._graphs = self.weights.kept_head = None
                    self.paths = self.paths._replace(graphed=False)

    def complete(self, prompts: list[list[int]], draws: Tensor, params: SamplingParams) -> list[Request]:
        """One ended request for each prompt. `draws` are the rows' `uniforms`."""
        requests = [Request(prompt, own) for prompt, own in zip(prompts, draws.numpy(), strict=True)]
        with self.session(params) as scheduler:
            for request in sorted(requests, key=lambda request: (-len(request.prompt), request.prompt)):
                scheduler.add(request)
            while scheduler.busy:
                scheduler.step()
        return requests

    def generate(self, prompts: list[list[int]], draws: Tensor, params: SamplingParams) -> Generation:
        return Generation.of(self.complete(prompts, draws, params), self.policy.model.device)
