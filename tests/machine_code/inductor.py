"""python -m tests.machine_code.inductor FILE ARCHITECTURE... prints what Inductor's kernels cost, as JSON lines.

FILE holds the modules that Inductor wrote on the stand-in, in whose own process Triton interprets and cannot compile.
"""

import json
import math
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch._inductor import config
from torch._inductor.runtime import triton_helpers

from tests.machine_code.cubins import MachineCode


def kernels(modules):
    """The source of each distinct kernel, with its name."""
    found = {}
    for name, source in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", modules, re.DOTALL):
        found.setdefault(source.replace(name, ""), (name, source))
    return list(found.values())


def costs(name, source, architecture, folder):
    """Inductor times a few tilings of a kernel on the card. These are the costs of the first, which is its default."""
    path = Path(folder) / f"{name}_{architecture}_{hash(source):x}.py"
    path.write_text(source.replace("cc=89, major=8", f"cc={architecture}, major={architecture // 10}"))
    kernel = runpy.run_path(str(path))[name]
    tiling = kernel.configs[0]
    code = MachineCode.of(kernel._precompile_config(tiling).kernel)
    sides = tiling.kwargs | {side: int(size) for side, size in re.findall(r"(\w+BLOCK): tl.constexpr = (\d+)", source)}
    elements = max(1, math.prod(size for side, size in sides.items() if side.endswith("BLOCK")) / code.threads)
    # A reduction that loops over its tiles runs its loops for each. Any other kernel runs as a whole for each tile.
    loops = bool(code.loops) and "@triton_heuristics.reduction" in source
    instructions = sum(map(len, code.loops)) if loops else len(code.instructions)
    cost = {"spilled": code.spilled, "loops": loops, "instructions": instructions / elements}
    return {"name": name, "architecture": architecture} | cost


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        config.patch(use_static_cuda_launcher=False),
    ):
        for each in kernels(Path(sys.argv[1]).read_text()):
            for number in sys.argv[2:]:
                print(json.dumps(costs(*each, int(number), scratch)), flush=True)
