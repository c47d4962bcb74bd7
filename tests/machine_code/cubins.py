"""Compiles Triton kernels to a card's machine code, with no card, and reads what that code would cost."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

# By architecture, the most shared memory that a program can have: A100, RTX 4090 and L4, H100.
CARDS = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class MachineCode(NamedTuple):
    name: str
    threads: int
    registers: int  # of each thread
    spilled: int  # bytes of each thread that did not fit in its registers
    shared: int  # bytes of shared memory
    instructions: list[str]
    loops: list[list[str]]  # the instructions of each innermost loop

    @classmethod
    def of(cls, kernel):
        tools = triton.knobs.nvidia
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
            listing = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.PIPE)
        registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
        threads, shared = 32 * kernel.metadata.num_warps, kernel.metadata.shared
        return cls(kernel.name, threads, registers, stack + local, shared, *_instructions_and_loops(listing))


def _instructions_and_loops(listing):
    """A loop runs from a label to a later branch back to it."""
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.+?)\s*;", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
        elif instruction != "NOP":
            instructions.append(instruction)
            target = re.search(r"\bBRA\b.*\((\.L\w+)\)", instruction)
            if target and labels.get(target[1], len(instructions)) < len(instructions) - 1:
                loops.append((labels[target[1]], len(instructions)))
    loops = [(a, b) for a, b in loops if "EXIT" not in instructions[a:b]]  # rare cases lie after the end, and jump back
    inner = [(a, b) for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]
    return instructions, [instructions[a:b] for a, b in inner]


@contextlib.contextmanager
def compiling_for(architecture):
    """Launches of kernels are compiled as they would be on such a card, and not run. Gives a list of their code."""
    found, run = [], jit.JITFunction.run
    card = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(kernel, *args, warmup, **kwargs):
        found.append(MachineCode.of(run(kernel, *args, warmup=True, **kwargs)))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=card)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield found
