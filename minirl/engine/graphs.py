"""CUDA graphs: a decode step's kernels, launched again without its Python.

With the Triton kernels, a graph is captured once in a run and outlasts the rollouts, unless memory
runs short. With torch's attention, as before Ampere, it is captured in each rollout.
"""

import contextlib
import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from minirl.allocation import is_out_of_memory
from minirl.errors import first_line
from minirl.models.attention import Unsupported

FEWEST_ROWS = 16  # below that, a step takes no less time
_ROW_STEP = 64  # from here on, padding costs enough arithmetic to be worth more graphs

# Graphs that were captured on one stream share cuBLAS's workspace, and destroying any of them frees
# it (pytorch issue 193402). Each `Graphs` therefore has a stream to itself, and drops all its
# graphs together.
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def batch_sizes(rows: int) -> list[int]:
    """Return the sizes of batch that have a graph, rising to the first that holds `rows`."""
    sizes = [FEWEST_ROWS]
    while sizes[-1] < rows:
        sizes.append(sizes[-1] + min(sizes[-1], _ROW_STEP))
    return sizes


class _Graph(NamedTuple):
    """A captured step, with the tensors that it reads and writes at each replay."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class Graphs:
    """One policy's decode step, captured once for each size of batch, in shared working memory."""

    def __init__(self, device: torch.device, *, lasting: bool = False) -> None:
        self.device = device
        self.lasting = lasting  # whether they are kept from one rollout to the next
        self.failure: Unsupported | None = None  # why steps are launched from Python after all
        self.layouts: dict[int, Any] = {}  # by size: the tensors from which a graph reads its rows
        self._graphs: dict[int, _Graph] = {}
        self._conditions: dict[str, object] = {}
        spare = _spare_streams[device]
        # torch has a pool of streams for each priority, and uses that of priority 0 itself.
        self._stream = spare.pop() if spare else torch.cuda.Stream(device, priority=-1)
        weakref.finalize(self, spare.append, self._stream)

    def clear(self) -> None:
        self._graphs.clear()
        self.layouts.clear()

    def require(self, name: str, condition: object) -> None:
        """Drop the graphs if something that they hold, such as an address, has changed."""
        if condition != self._conditions.get(name):
            self.clear()
        self._conditions[name] = condition

    def run(self, size: int, step: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """Return `step(layout, *inputs)` for the layout of `size` rows, padding the inputs.

        Layouts that have no graph yet get one now, so `step` must do no harm on any of them.
        """
        rows = len(inputs[0])
        if self.failure is None:
            self._capture_missing(step, inputs)
        if self.failure is not None:
            padded = [F.pad(x, (0, size - rows)) for x in inputs]
            return [x[:rows] for x in step(self.layouts[size], *padded)]
        captured = self._graphs[size]
        for place, x in zip(captured.inputs, inputs, strict=True):
            place[:rows] = x
        captured.graph.replay()
        return [x[:rows].clone() for x in captured.outputs]

    def _capture_missing(self, step: Callable[..., list[Tensor]], like: tuple[Tensor, ...]) -> None:
        missing = self.layouts.keys() - self._graphs.keys()
        try:
            # The largest goes first, so that the others fit in its working memory.
            for size in sorted(missing, reverse=True):
                inputs = [x.new_zeros(size) for x in like]
                graph, outputs = self._capture(partial(step, self.layouts[size], *inputs))
                self._graphs[size] = _Graph(graph, inputs, outputs)
        except Unsupported as reason:
            self._graphs.clear()
            self.failure = Unsupported(str(reason))  # without the traceback, which holds the cache

    def _capture(self, step: Callable[[], list[Tensor]]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        """Return a graph of `step`, and the tensors that its replays write."""
        step()  # compiles, tunes and allocates what a capture may not
        graph = torch.cuda.CUDAGraph()
        try:
            _run_without_waiting(step)
            with self._capturing(graph):
                return graph, step()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = f"has a decode step that cannot be captured ({first_line(error)})"
            raise Unsupported(reason) from error

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # to collect an earlier graph during a capture is a CUDA error
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(torch.cuda.device(self.device))
            # torch does not go back to the current stream after a failure.
            stack.enter_context(torch.cuda.stream(torch.cuda.current_stream()))
            with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
                yield


def _run_without_waiting(step: Callable[[], object]) -> None:
    """Run `step`, and raise if it waits for the device.

    That is what breaks most captures, and a broken capture can leave CUDA in a bad state.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
