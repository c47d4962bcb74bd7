"""CUDA graphs: a step's kernels, launched again without its Python."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from minirl.errors import first_line
from minirl.models.attention import Unsupported
from minirl.runtime import is_out_of_memory

T = TypeVar("T")


class CaptureFailed(Unsupported):
    pass


def capture(step: Callable[[], T]) -> Callable[[], T]:
    """Something that does what `step` does, into the same tensors each time. Running `step` twice must do no harm."""
    step()  # compiles, tunes and allocates what a capture may not
    graph = torch.cuda.CUDAGraph()
    try:
        _run_without_waiting(step)
        # If a capture fails, torch does not go back to the stream that it came from.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = step()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise CaptureFailed(f"has a decode step that cannot be captured ({first_line(error)})") from error

    def replay() -> T:
        graph.replay()
        return result

    return replay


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
