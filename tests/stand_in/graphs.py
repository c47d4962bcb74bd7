"""CUDA graphs. A capture computes nothing, and a replay uses the addresses that the capture saw."""

import contextlib

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.stand_in.card import allocated, card, counters, peak, sync
from tests.stand_in.launching import each, memory_of, on_host, tensors


class CUDAGraph:
    def __init__(self):
        self.nodes, self.failure = [], None
        self.made, self.borrowed = {}, {}  # memory, by whether the capture allocated it
        self.pool = None

    def invalidate(self, what):
        self.failure = what
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def record(self, name, function, arguments, result, inputs, new, cost):
        for x in new:
            self.made[memory_of(x)] = StorageWeakRef(x.untyped_storage())
            if x.is_floating_point() and not card.shapes_only:
                on_host(x).fill_(torch.nan)  # nothing has been computed yet
        for x in inputs:
            if x.is_cuda and memory_of(x) not in self.made:
                self.borrowed[memory_of(x)] = StorageWeakRef(x.untyped_storage()), f"{name} {tuple(x.shape)}"
        scalars = {id(x) for x in inputs if not x.is_cuda and not x.dim()}  # a kernel gets them by value
        arguments = each(lambda x: x.clone() if id(x) in scalars else x, arguments)
        if cost.launches:
            self.nodes.append((function, arguments, tensors(result), cost))

    def replay(self):
        if self.pool is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        for memory, user in self.borrowed.values():
            if memory.expired():
                # No Exception, which a fallback would catch: on a card this is wrong numbers and no error.
                raise FreedMemory(f"a replayed graph uses memory that has been freed: an argument of {user}")
        with torch._C._DisableAutocast(), torch.no_grad():
            for function, (args, kwargs), results, _ in [] if card.shapes_only else self.nodes:
                for place, value in zip(results, tensors(function(*args, **kwargs)), strict=True):
                    # `embedding_bag` has outputs for its backward pass that one kernel gives and another leaves empty.
                    if value.numel() and place.numel() and memory_of(place) != memory_of(value):
                        place.copy_(value)
        for counts in counters:
            counts.launches["replay"] += 1
            counts.replayed += sum(cost.launches for *_, cost in self.nodes)
            counts.traffic["replay"] += sum(cost.traffic for *_, cost in self.nodes)
            counts.flops += sum(cost.flops for *_, cost in self.nodes)


class FreedMemory(BaseException):
    pass


@contextlib.contextmanager
def graph(captured, **_):
    sync("synchronize")
    card.graph, start, highest = captured, allocated.value, peak.value
    peak.value = start
    try:
        yield
    finally:
        card.graph, working, peak.value = None, peak.value - allocated.value, max(highest, peak.value)
    if captured.failure:
        raise RuntimeError(f"CUDA error: operation failed due to a previous error during capture ({captured.failure})")
    captured.pool = torch.empty(working, dtype=torch.uint8, device="cuda")  # a graph keeps its working memory
    for counts in counters:
        counts.captures += 1
