"""CUDA graphs: a step's kernels, launched again without its Python."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from minirl.core.errors import first_line
from minirl.core.runtime import is_out_of_memory
from minirl.models.attention import Unsupported

T = TypeVar("T")


class CaptureFailed(Unsupported):
    pass


def capture(step: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Something that does what `step` does, into the same tensors each time. Running `step` twice must do no harm."""
    step()  # compiles, tunes and allocates what a capture may not
    graph = torch.cuda.CUDAGraph()
    try:
        _run_without_waiting(step)
        with _capturing(graph, device):
            result = step()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise CaptureFailed(f"has a decode step that cannot be captured ({first_line(error)})") from error

    def replay() -> T:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # collecting an earlier graph in the middle of a capture is a CUDA error
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.cuda.stream(torch.cuda.current_stream()))  # torch does not go back after a failure
        with torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"):
            yield


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own is on whichever card made the first capture."""
    return torch.cuda.Stream(device)


def _run_without_waiting(step: Callable[[], object]) -> None:
    """Waiting for the device is what breaks most captures, and a broken capture can leave CUDA in a bad state."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
