"""The process in which `minirl tune` measures, so that being killed for memory ends only this one.

Whole steps at every size would take most of an hour on a GPU. So the recipe takes one small update, and each size is
measured on two micro-batches of that update's loss, or on a few tokens at the end of the longest rollout.

It reads a request from the file named on its command line, and adds a line to `results.jsonl` beside it per size.
"""

import gc
import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from minirl import config, console
from minirl.api import run
from minirl.data.batch import Batch, Example
from minirl.errors import MinirlError, OutOfMemory
from minirl.rollout.outcomes import Outcome, OutcomeMaker
from minirl.runtime import is_out_of_memory, tune_allocators
from minirl.train.learner import LossFunction, Per
from minirl.train.memory import HEADROOM
from minirl.train.trainer import Trainer, runtime_for

SECONDS = 45  # for the sizes of one key
LONGEST_ROWS, USUAL_ROWS = 2, 4


def held_bytes(trainer: Trainer) -> int:
    """The weights, their gradients and the optimizer's state, as they are in memory."""
    models, optimizer = trainer.models, trainer.optimizer
    holders: list[Any] = [*models.trained_networks.values(), *models.frozen.values(), *models.rewards.values()]
    trained = list(optimizer.parameters.values())
    states = [x for state in optimizer.inner.state.values() for x in state.values() if torch.is_tensor(x)]
    states = [x for x in states if not getattr(x, "is_paged", False)]  # that is paged out to the host's memory
    weights = [p for holder in holders for p in holder.model.parameters()]
    scales = [p.quant_state.absmax for p in weights if getattr(p, "quant_state", None)]  # those of 4-bit weights
    tensors = [*weights, *scales, *trained, *states]
    gradients = (max if trainer.config.optimizer.in_backward else sum)(p.nbytes for p in trained)
    return gradients + sum({x.data_ptr(): x.nbytes for x in tensors}.values())


@dataclass
class _Update(Exception):
    """What a recipe gives the learner. Raising it ends the step there."""

    batch: Batch
    loss: LossFunction
    per: Per
    early_loss: LossFunction | None


class Trial:
    """A run that has taken one update on its longest rows, at a rate of 0, and so holds the optimizer's state."""

    def __init__(self, trainer: Trainer, scratch: Path) -> None:
        self.trainer, self.clock = trainer, trainer.runtime.clock
        step, data = trainer.order[1], trainer.data
        self.rows, self.completions = len(step), 0
        # `in_backward` cannot split an update, so the whole step decides its memory.
        longest = np.argsort(-data.lengths)[: self.rows if trainer.config.optimizer.in_backward else LONGEST_ROWS]
        batches = [Batch(data.take(rows), trainer.runtime.device) for rows in (longest.tolist(), step[:USUAL_ROWS])]
        for reference in trainer.references:
            reference.prepare(batches, 2, scratch)  # scores rounded under these sizes must not reach a real run
        with mock.patch.object(OutcomeMaker, "__call__", self._made_up_outcomes):
            self.longest, self.usual = map(self._first_update, batches)
        self.group = self.completions // sum(map(len, batches))
        start = self.clock()
        self._again(self.longest, trainer.learner.step, self.longest.batch)
        self.update_speed = self.longest.batch.tokens() / (self.clock() - start)

    def _made_up_outcomes(self, examples: list[Example], draws: Tensor, seed: int, entropy: bool) -> list[Outcome]:
        """The worst case, without the wait and without the user's code: none ends early, and no rewards are equal."""
        self.completions += len(examples)
        tokens, count = (draws.double() * (len(self.trainer.tokenizer) - 1)).long().tolist(), draws.shape[1]
        rewards = len(self.trainer.samplers[0].maker.rewards)
        return [
            Outcome(e.prompt, ids, np.ones(count, bool), np.zeros((count, 3)), False, (n,) * rewards, Counter(), {})
            for n, (e, ids) in enumerate(zip(examples, tokens, strict=True))
        ]

    def _again(self, update: _Update, action: Callable[..., Any], batch: Batch) -> None:
        self.trainer.learner.early_loss = update.early_loss
        action(batch, update.loss, per=update.per)
        self.trainer.learner.take_early_loss()

    def _first_update(self, batch: Batch) -> _Update:
        def stop(batch: Batch, loss: LossFunction, *, per: Per, skip: object = ()) -> None:
            raise _Update(batch, loss, per, self.trainer.learner.take_early_loss())

        self.trainer.progress.step = self.trainer.order.steps - 1  # a recipe may train less in its first steps
        try:
            with mock.patch.object(self.trainer.learner, "step", stop):
                self.trainer.step(batch, lr_scale=0.0)
        except _Update as update:
            return update.with_traceback(None)
        raise MinirlError("the recipe took a step without calling the learner, so there is no size to tune")

    def micro_batches(self, tokens: int | str) -> tuple[float, bool]:
        """Tokens per second, and whether a whole step was one piece."""
        learner = self.trainer.learner
        if isinstance(tokens, str):  # one pass, which was measured at the start
            return self.update_speed, True
        learner.size.value = tokens
        for update in self.longest, self.usual:  # the first for memory, the second for speed
            rows = [row % len(update.batch) for row in range(self.rows)]
            sizes = itertools.accumulate(
                update.batch.rows([row]).tokens(padded=self.trainer.models.padded) for row in rows
            )
            batch = update.batch.rows(rows[: max(2, sum(size <= 2 * tokens for size in sizes))])
            start = self.clock()
            self._again(update, learner.accumulate, batch)
            speed = batch.tokens() / (self.clock() - start)
            learner.optimizer.zero_grad()
            if learner.size.value != tokens:
                raise OutOfMemory(learner.size.key)
            if update is self.longest:
                whole = len(batch) >= self.rows and batch.tokens(padded=self.trainer.models.padded) <= tokens
        return speed, whole

    def sequences(self, rows: int) -> tuple[float, bool]:
        """Tokens per second, and whether a whole step was one piece."""
        completer = self.trainer.samplers[0].maker.completer
        engine, params = completer.engine, replace(completer.params, stop=(), stop_token_ids=())
        prompt = self.trainer.data.take([int(self.trainer.data.lengths.argmax())])[0].prompt
        return engine.decode_speed(prompt, rows, params, self.clock), rows >= self.rows * self.group


def _search(
    trainer: Trainer, work: Callable[[Any], tuple[float, bool]], sizes: list[Any], most: float
) -> Iterator[dict[str, Any]]:
    deadline = trainer.runtime.clock() + SECONDS
    for size in sizes:
        start = trainer.runtime.clock()
        try:
            speed, whole = work(size)
        except Exception as error:
            if not isinstance(error, OutOfMemory) and not is_out_of_memory(error):
                raise
            yield {"end": "out of memory"}
            return
        peak = trainer.runtime.peak_memory()
        yield {"size": size, "speed": speed, "peak": peak, "held": held_bytes(trainer)}
        if peak > most:
            break
        if whole:
            yield {"end": "the same: a whole step is one piece already"}
            return
        if (now := trainer.runtime.clock()) + 2 * (now - start) > deadline:
            yield {"end": "not tried: it would take too long"}
            return
    yield {"end": "not tried"}


def measure(request: dict[str, Any], scratch: Path) -> Iterator[dict[str, Any]]:
    """For each key of the request's `series`: a result per size, and then why there are no more."""
    job = config.load(request["config"])
    runtime = runtime_for(job.config)
    if runtime.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, request["limit"] / torch.cuda.mem_get_info()[1]))
    console.note(f"loading {job.config.model.name}")
    trainer = run.assemble(job, runtime)
    run.log_paths(trainer)
    trainer.learner.size.value, trainer.learner.size.group_limit = request["first_micro_batch"], 0
    console.note("taking one update on the longest rows")
    trial = Trial(trainer, scratch)
    if trial.group > 1 and trial.longest.per != "row":
        longest = trial.longest.batch.rows([0]).tokens()
        console.note(f"a size below {longest:,} cuts the longest group. `auto` keeps it whole where memory allows")
    works: dict[str, Callable] = {
        trainer.learner.size.key: trial.micro_batches,
        trainer.rollout_size.key: trial.sequences,
    }
    for key, sizes in request["series"].items():
        yield from _search(trainer, works[key], sizes, HEADROOM * request["limit"])
        if runtime.device.type == "cuda":
            trainer.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def main(path: Path) -> None:
    tune_allocators()
    with (path.parent / "results.jsonl").open("w") as results:
        try:
            for line in measure(json.loads(path.read_bytes()), path.parent):
                print(json.dumps(line), file=results, flush=True)
        except Exception as error:
            if isinstance(error, OutOfMemory) or is_out_of_memory(error):
                print(json.dumps({"end": "out of memory"}), file=results)
            elif isinstance(error, MinirlError):
                print(json.dumps({"end": "error", "status": error.status, "message": str(error)}), file=results)
            else:
                raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
