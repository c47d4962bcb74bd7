"""The process in which `minirl tune` runs real steps, so that being killed for memory ends only a probe.

It reads a request from the file named on its command line, and adds a line to `results.jsonl` beside it per size.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minirl import config, launch, runtime
from minirl.batch import Batch
from minirl.context import Run
from minirl.errors import MinirlError, OutOfMemory
from minirl.loop import take_step
from minirl.plan import Plan


def _held(run: Run) -> int:
    """The bytes of the weights, their gradients and the optimizer's state, as they are in memory."""
    holders = [*run.parts.values(), *run.frozen, *(reward for s in run.samplers for reward, _ in s.rewards.values())]
    modules = [module for holder in holders for module in vars(holder).values() if isinstance(module, torch.nn.Module)]
    weights = {p.data_ptr(): p.nbytes for module in modules for p in module.parameters()}
    trained = [p.nbytes for p in run.learner.optimizer.parameters.values()]
    states = [x for state in run.learner.optimizer.inner.state.values() for x in state.values() if torch.is_tensor(x)]
    gradients = max(trained) if run.config.optimizer.in_backward else sum(trained)
    return sum(weights.values()) + gradients + sum({x.data_ptr(): x.nbytes for x in states}.values())


def measure(request: dict[str, Any], scratch: Path, stack: contextlib.ExitStack) -> Iterator[dict[str, Any]]:
    job = config.load(request["config"])
    device = runtime.Runtime(job.config.device, job.config.model.precision)
    if device.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, request["limit"] / torch.cuda.mem_get_info()[1]))
    run, recipe = launch.assemble(job, device, stack)
    size = {size.key: size for size in (run.learner.size, run.rollout_size)}[request["key"]]
    usual = Batch(run.data.take(Plan(len(run.data), job.config)[1]), device.device)
    longest = Batch(run.data.take(np.argsort(-run.data.lengths)[: len(usual)].tolist()), device.device)
    size.value, run.step = request["sizes"][0], 1
    for reference in run.references:
        reference.path = scratch / reference.path.name  # scores rounded under these sizes must not reach a real run
        reference.prepare([usual, longest], 2)
    take_step(run, recipe, usual, 0.0)  # makes the optimizer's state. At a rate of 0 every size meets the same model
    for value in request["sizes"]:
        size.value, hows = value, [sampler.how for sampler in run.samplers]
        speed = take_step(run, recipe, usual, 0.0)["tokens_per_second"]
        for sampler in run.samplers:  # the worst case: no completion ends early
            sampler.how = replace(sampler.how, stop=(), stop_token_ids=())
        take_step(run, recipe, longest, 0.0)
        for sampler, how in zip(run.samplers, hows, strict=True):
            sampler.how = how
        if size.value != value:
            raise OutOfMemory(size.key)
        yield {"size": value, "speed": speed, "peak": device.peak_memory(), "held": _held(run)}
        if value >= size.largest:
            yield {"end": "the same: a whole step is one piece already"}
            return
    yield {"end": "not tried"}


def main(path: Path) -> None:
    runtime.keep_freed_memory()
    with (path.parent / "results.jsonl").open("w") as results, contextlib.ExitStack() as stack:
        try:
            for line in measure(json.loads(path.read_bytes()), path.parent, stack):
                print(json.dumps(line), file=results, flush=True)
        except Exception as error:
            if isinstance(error, OutOfMemory) or runtime.is_out_of_memory(error):
                print(json.dumps({"end": "out of memory"}), file=results)
            elif isinstance(error, MinirlError):
                print(json.dumps({"end": "error", "status": error.status, "message": str(error)}), file=results)
            else:
                raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
