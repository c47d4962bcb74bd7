"""Time and memory of minirl.ops against the plain way to write each, as Markdown tables.

Time is the median of three calls, backward included. Memory is the peak of a first call beyond the inputs and their
gradients. Each row is measured in a process of its own. On a CPU this needs Linux, and about 12 GB without --quick.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

from minirl import ops


def plain_log_softmax(logits: Tensor, index: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, index[:, None])[:, 0]


def plain_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return plain_log_softmax(hidden @ weight.T, targets)


def plain_shift(tokens: Tensor, pad_id: int) -> Tensor:
    shifted = torch.full_like(tokens, pad_id)
    for source, row in zip(tokens, shifted, strict=True):
        real = source[source != pad_id]
        row[len(row) - len(real) :] = real
    return shifted


def plain_split(labels: Tensor) -> tuple[list[int], list[int]]:
    return [i for i, label in enumerate(labels) if label], [i for i, label in enumerate(labels) if not label]


PLAIN = {
    "selective_log_softmax": plain_log_softmax,
    "linear_logprobs": plain_head,
    "shift_padding_left": plain_shift,
    "split_by_label": plain_split,
}


def make_inputs(op: str, size: list[int]) -> tuple:
    if op == "split_by_label":
        return (torch.rand(size) < 0.5,)
    if op == "shift_padding_left":
        rows, length = size
        return torch.randint(1, 1000, size) * (torch.arange(length) < torch.randint(length + 1, (rows, 1))), 0
    tokens, vocabulary = size[:2]
    targets = torch.randint(vocabulary, (tokens,))
    if op == "selective_log_softmax":
        return torch.randn(size, requires_grad=True), targets
    weight = torch.randn(vocabulary, size[2]).mul_(0.02).requires_grad_()
    return torch.randn(tokens, size[2], requires_grad=True), weight, targets


def peak_bytes(device: torch.device, *, reset: bool = False) -> int:
    """The most memory held since the last reset."""
    if device.type == "cuda":
        if reset:
            torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.max_memory_allocated(device)
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(op: str, form: str, size: list[int], device: torch.device) -> tuple[float, int]:
    """Seconds per call, and extra bytes."""
    function = getattr(ops, op) if form == "minirl" else PLAIN[op]

    def call(inputs: tuple) -> int:
        """Returns the bytes of the gradients."""
        result = function(*inputs)
        leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
        grads = torch.autograd.grad(result.sum(), leaves) if leaves else ()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return sum(grad.nbytes for grad in grads)

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call(inputs)
        return (time.perf_counter() - start) / calls

    torch.manual_seed(0)
    with device:
        small, inputs = make_inputs(op, [min(n, 64) for n in size]), make_inputs(op, size)
    call(small)  # loads the libraries' code and workspaces, which are not the op's memory
    before, start = peak_bytes(device, reset=True), time.perf_counter()
    gradients = call(inputs)
    calls = max(1, int(0.1 / (time.perf_counter() - start)))  # a fast call is timed many times over
    extra = peak_bytes(device) - before - gradients
    return statistics.median(seconds(calls) for _ in range(3)), max(extra, 0)


def table(op: str, axes: str, device: str, size: list[int], *others: list[int]) -> None:
    """Both forms at `size`, then minirl's alone at the `others`."""
    print(f"\n### `{op}`\n\n| Form | {axes} | Time (ms) | Extra memory (MB) |\n|---|---|--:|--:|")
    for form, shape in [("plain", size), ("minirl", size), *(("minirl", other) for other in others)]:
        command = [sys.executable, __file__, "--device", device, "--measure", json.dumps([op, form, shape])]
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if child.returncode:  # usually the plain form running out of memory
            cells = f"failed with status {child.returncode} | "
        else:
            seconds, extra = json.loads(child.stdout.splitlines()[-1])
            cells = f"{1000 * seconds:,.{0 if seconds > 0.1 else 3}f} | {extra / 1e6:,.1f}"
        print(f"| {form} | {' x '.join(f'{n:,}' for n in shape)} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the script works")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", args.device):
        parser.error(f"--device must be cpu, cuda or cuda:N, not {args.device!r}")
    device = torch.device(args.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        parser.error(f"this machine has no {device}")
    if args.measure:
        op, form, size = args.measure
        print(json.dumps(measure(op, form, size, device)))
        return

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, float32, {where}")
    tokens, vocabulary, hidden = (512, 20_000, 64) if args.quick else (4096, 152_000, 896)
    rows, length = (16, 128) if args.quick else (64, 512)
    sizes = [[tokens, vocabulary], [tokens // 10, vocabulary], [tokens, vocabulary // 10]]
    table("selective_log_softmax", "Tokens x vocabulary", args.device, *sizes)
    table("linear_logprobs", "Tokens x vocabulary x hidden", args.device, *([*size, hidden] for size in sizes))
    table("shift_padding_left", "Rows x length", args.device, [rows, length], [10 * rows, length], [rows, 10 * length])
    table("split_by_label", "Labels", args.device, [rows], [10 * rows])


if __name__ == "__main__":
    main()
