"""CUDA graphs. A capture computes nothing, and a replay uses the addresses that the capture saw."""

import contextlib
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.stand_in.card import allocated, card, count, counters, peak, queue, sync
from tests.stand_in.launching import each, memory_of, on_host, tensors


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda:0")
        self.workspace = object()  # cuBLAS's, which all the graphs that are captured on this stream use

    def record_event(self):
        work = queue.work
        return SimpleNamespace(synchronize=lambda: sync("an event", work))


class CUDAGraph:
    def __init__(self):
        self.nodes, self.failure = [], None
        self.made, self.borrowed = {}, {}  # memory, by whether the capture allocated it
        self.memory = self.stream = self.workspace = None

    def __del__(self):
        if self.stream is not None:
            self.stream.workspace = object()  # pytorch issue 193402

    def pool(self):
        return self.memory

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
            self.nodes.append((name, function, arguments, tensors(result), cost))

    def replay(self):
        if self.memory is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        if self.workspace is not self.stream.workspace:
            raise FreedMemory("a replayed graph uses a cuBLAS workspace that went with another graph of its stream")
        for memory, user in self.borrowed.values():
            if memory.expired():
                # No Exception, which a fallback would catch: on a card this is wrong numbers and no error.
                raise FreedMemory(f"a replayed graph uses memory that has been freed: an argument of {user}")
        with torch._C._DisableAutocast(), torch.no_grad():
            for _, function, (args, kwargs), results, _ in [] if card.shapes_only else self.nodes:
                for place, value in zip(results, tensors(function(*args, **kwargs)), strict=True):
                    # `embedding_bag` has outputs for its backward pass that one kernel gives and another leaves empty.
                    if value.numel() and place.numel() and memory_of(place) != memory_of(value):
                        place.copy_(value)
        for counts in counters:
            counts.launches["replay"] += 1
            counts.replayed += sum(cost.launches for *_, cost in self.nodes)
        for name, *_, cost in self.nodes:
            count(name, cost, 0)


class FreedMemory(BaseException):
    pass


@contextlib.contextmanager
def graph(captured, pool=None, stream=None, **_):
    sync("synchronize")
    captured.stream = stream or Stream()
    captured.workspace = captured.stream.workspace
    card.graph, start, highest = captured, allocated.value, peak.value
    peak.value = start
    try:
        yield
    finally:
        card.graph, working, peak.value = None, peak.value - allocated.value, max(highest, peak.value)
    if captured.failure:
        raise RuntimeError(f"CUDA error: operation failed due to a previous error during capture ({captured.failure})")
    # A graph keeps its working memory, and shares it with the others of its pool.
    captured.memory = pool or []
    captured.memory.append(
        torch.empty(max(0, working - sum(map(len, captured.memory))), dtype=torch.uint8, device="cuda")
    )
    for counts in counters:
        counts.captures += 1
