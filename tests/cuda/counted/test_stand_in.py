"""The stand-in refuses what a card refuses, and counts what it says it counts."""

import sys

import pytest
import torch

from tests.stand_in.card import allocated, configured, counting
from tests.stand_in.graphs import FreedMemory
from tests.stand_in.install import NetworkUse


@pytest.fixture
def x():
    return torch.arange(4.0).cuda()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([torch.ones(4), x]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.gather(0, torch.tensor([0])),
        lambda x: torch.rand(2, device="cuda", generator=torch.Generator()),
    ],
)
def test_devices_do_not_mix(x, mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(x)


@pytest.mark.parametrize(
    "event", [("socket.getaddrinfo", "hub.invalid", 443, 0, 0, 0), ("socket.connect", None, ("192.0.2.1", 443))]
)
def test_the_network_is_refused(event):
    with pytest.raises(NetworkUse):
        sys.audit(*event)  # what a socket announces before it acts, with no socket behind it


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "if": lambda x: bool(x.any()),
    "mask": lambda x: x[x > 1],
    "nonzero": lambda x: x.nonzero(),
    "from the host": lambda x: torch.ones(4).to("cuda", non_blocking=True),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_counted_and_breaks_a_capture(x, wait):
    with counting() as counts:
        WAITS[wait](x)
    assert counts.syncs.total() == 1
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        WAITS[wait](x)


def test_a_replay_keeps_addresses_and_python_values_and_needs_its_memory(x):
    graph, factor, other = torch.cuda.CUDAGraph(), 2, x + 1
    with torch.cuda.graph(graph):
        result = x * factor + other
    assert result.isnan().all()
    factor = 100
    x += 10
    with counting() as counts:
        graph.replay()
    assert (result.tolist(), counts.launches.total(), counts.replayed) == ([21, 24, 27, 30], 1, 2)
    other = other + 1
    with pytest.raises(FreedMemory):
        graph.replay()


def test_launches_bytes_and_products_eager_and_fused():
    x, weight = torch.ones(64, 32, device="cuda"), torch.ones(32, 16, device="cuda")

    def work(x):
        return ((x @ weight) * 2).exp().T

    fused, product, out = torch.compile(work, dynamic=True), x.nbytes + weight.nbytes, 64 * 16 * 4
    fused(x)
    for function, launches, passes in (work, 3, 5), (fused, 2, 3):
        with counting() as counts:
            function(x)
        assert (counts.launches.total(), counts.traffic.total()) == (launches, product + passes * out)
        assert (counts.flops, counts.syncs.total()) == (2 * 64 * 32 * 16, 0)


def test_shapes_alone_fill_the_card_and_not_the_host():
    with configured(shapes_only=True, memory=79e9):
        start = allocated.value
        weights = torch.ones(100_000, 100_000, device="cuda")
        assert allocated.value - start == 40e9
        assert (weights @ weights[0]).shape == (100_000,)
        with pytest.raises(torch.OutOfMemoryError):
            weights * 2
        del weights
        assert allocated.value == start
