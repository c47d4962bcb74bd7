"""Token ids in, sampled tokens and their log-probs out. The logits are thrown away."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import to_device
from minirl.core.sizes import BatchSize
from minirl.models import selfcheck
from minirl.models.decoders import Decoder, check_decoder
from minirl.models.paged_decoder import GraphDecoder, PagedDecoder, UnfusedPagedDecoder
from minirl.models.policy import Policy
from minirl.models.pretrained import quiet_transformers
from minirl.models.stock_decoder import RegroupingDecoder, StockDecoder
from minirl.sampling.drawing import SamplingParams
from minirl.sampling.scheduler import Request, Scheduler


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


class Engine:
    """Samples from a policy, by the fastest decoder that passes its check."""

    def __init__(
        self, policy: Policy, batch_size: BatchSize, *, compiled: bool = False, decoder: type[Decoder] | None = None
    ) -> None:
        """With `compiled`, compiled layers serve the decode step too. `decoder` is one that was proved before."""
        self.policy, self.batch_size, self.compiled = policy, batch_size, compiled and policy.compiled is not None
        self.decoder = decoder or self._choose_decoder()

    def _choose_decoder(self) -> type[Decoder]:
        def passes(kind: type[Decoder], fallback: str) -> bool:
            with self.policy.sampling(compiled=self.compiled), quiet_transformers():
                reason = selfcheck.failure_of(partial(check_decoder, self.policy, kind))
            selfcheck.report_fallback(self.policy.name, reason, fallback)
            return reason is None

        best, second, loss = PagedDecoder, UnfusedPagedDecoder, "no fused attention to sample"
        if self.policy.layout.padded:
            best, second, loss = RegroupingDecoder, StockDecoder, "whole batches to sample"  # type: ignore[assignment]
        self.compiled = self.compiled and passes(best, "uncompiled layers to sample")
        if not self.compiled and not passes(best, loss):
            return second if passes(second, "no cache to sample") else Decoder
        on_cuda = self.policy.model.device.type == "cuda"
        return GraphDecoder if best is PagedDecoder and on_cuda and passes(GraphDecoder, "no CUDA graph") else best

    @contextlib.contextmanager
    def session(self, params: SamplingParams) -> Iterator[Scheduler]:
        """A scheduler to give requests to. The weights must not change meanwhile, and its cache is freed afterwards."""
        with self.policy.sampling(compiled=self.compiled, steps=params.max_new_tokens):
            scheduler = Scheduler(partial(self.decoder, self.policy, params.max_new_tokens), self.batch_size, params)
            try:
                yield scheduler
            finally:
                if (reason := scheduler.decoder.capture_failure) is not None:
                    selfcheck.report_fallback(self.policy.name, str(reason), "no CUDA graph")
                    self.decoder = PagedDecoder
                scheduler.decoder.close()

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
