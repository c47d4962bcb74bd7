"""The process in which `minirl tune` measures, so that being killed for memory ends only this one.

Whole steps at every size would take most of an hour on a GPU. So the recipe takes one small update,
and each size is measured on two micro-batches of that update's loss, or on a few tokens at the end
of the longest rollout.

It reads a request from the file on its command line, and writes a line for each size to
`results.jsonl` beside that.
"""

import contextlib
import gc
import json
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minirl import config, console
from minirl.allocation import is_out_of_memory, tune_allocators
from minirl.data.batch import Batch
from minirl.engine.generator import Sample
from minirl.engine.sampling import SamplingParams
from minirl.errors import MinirlError, OutOfMemory
from minirl.metrics import Metrics
from minirl.rollout.rewards import Reward
from minirl.rollout.trajectory import Trajectory
from minirl.train.learner import Learner, LossFunction, Per
from minirl.train.memory import HEADROOM
from minirl.train.setup import AGENT_PROMPT, Setup, runtime_for
from minirl.train.trainer import Trainer

SECONDS = 45  # for the sizes of one key
LONGEST_ROWS = 2
USUAL_ROWS = 4


@dataclass
class _Update(Exception):
    """What a recipe gives the learner. Raising it ends the step there."""

    batch: Batch
    loss: LossFunction
    per: Per
    early_loss: LossFunction | None


class _TrialLearner(Learner):
    """Hands a recipe's update back, so that it can be repeated at other sizes."""

    def step(self, batch: Batch, loss: LossFunction, *, per: Per, skip: Collection[int] = ()) -> Metrics:
        raise _Update(batch, loss, per, self.take_early_loss())

    def make_room_for(self, tokens: int) -> bool:
        """Take smaller tiles as a run would. What has a setting is left to `tune`, which then names it."""
        return self.activations.checkpointed and self._use_tiles_for(tokens)

    def repeat(self, update: _Update, batch: Batch, *, steps: bool) -> None:
        """Compute the update's gradient on `batch`, and if it `steps`, apply that."""
        self.early_loss = update.early_loss
        action = super().step if steps else self.accumulate
        action(batch, update.loss, per=update.per)
        self.take_early_loss()


class _LongestReplies:
    """A generator of the worst case, without the wait: no reply ends early."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = np.array(ids)
        self.replies = 0

    def session(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    async def generate(
        self, tokens: list[int], params: SamplingParams, draws: np.ndarray, cached: Sample | None = None, **options: Any
    ) -> Sample:
        self.replies += 1
        reply = self._ids[(draws.astype(float) * (len(self._ids) - 1)).astype(int)].tolist()
        return Sample(reply, np.zeros((len(reply), 3), np.float32), stopped=True)

    def release(self, sample: Sample) -> None:
        pass


def _unequal_scores(trajectories: list[Trajectory]) -> list[float]:
    """Stands in for the user's rewards. No group is skipped for having equal ones."""
    return [float(number) for number in range(len(trajectories))]


class Trial:
    """A run that has taken one update on its longest rows, and so holds the optimizer's state."""

    def __init__(self, setup: Setup, first_micro_batch: int, scratch: Path) -> None:
        self.learner = setup.learner = _TrialLearner(setup.runtime, setup.config)
        self.trainer = trainer = Trainer(setup)
        self.clock = setup.runtime.clock
        trainer.show_paths()
        self.learner.size.value = first_micro_batch
        self.learner.size.group_limit = 0
        console.note("taking one update on the longest rows")

        data = setup.data.train
        first_step = trainer.order[1]
        self.step_rows = len(first_step)
        # `in_backward` cannot split an update, so the whole step decides its memory.
        count = self.step_rows if setup.config.optimizer.in_backward else LONGEST_ROWS
        longest_rows = np.argsort(-data.lengths)[:count].tolist()
        batches = [Batch(data.take(rows), setup.runtime.device) for rows in (longest_rows, first_step[:USUAL_ROWS])]
        if setup.config.rollout.agent:  # its rows have no tokens
            rollout = setup.config.rollout
            length = min(AGENT_PROMPT + rollout.max_turns * rollout.max_new_tokens, setup.max_length)
            prompt = setup.chat.prompt("a")[-1:] * max(length - rollout.max_new_tokens, 1)
            console.note(f"the agent is not run. Its episodes are taken to have {length:,} tokens")
            batches = [Batch([replace(row, prompt=prompt) for row in each.examples], each.device) for each in batches]
        for reference in trainer.run.references:
            # Scores that are rounded under these sizes must not reach a real run's cache.
            reference.prepare(batches, len(batches), scratch)

        generator = _LongestReplies([id for id in range(len(setup.chat.tokenizer)) if id not in setup.chat.added])
        for sampler in trainer.run.samplers:
            rewards = dict.fromkeys(sampler.collector.rewards, Reward(_unequal_scores))
            sampler.collector = replace(
                sampler.collector, generator=generator, environments=None, agent=None, rewards=rewards
            )
        self.longest, self.usual = map(self._first_update, batches)
        self.group_size = generator.replies // sum(map(len, batches))

        start = self.clock()
        self.learner.repeat(self.longest, self.longest.batch, steps=True)
        self.update_speed = self.longest.batch.tokens() / (self.clock() - start)

    def _first_update(self, batch: Batch) -> _Update:
        self.trainer.run.step = self.trainer.order.steps - 1  # a recipe may train less at first
        try:
            self.trainer.step(batch, lr_scale=0.0)
        except _Update as update:
            return update.with_traceback(None)
        raise MinirlError("the recipe took a step without calling the learner, so there is no size to tune")

    def micro_batches(self, tokens: int | str) -> tuple[float, bool]:
        """Return the tokens per second at this size, and whether a whole step is then one piece."""
        if isinstance(tokens, str):  # one pass, which was measured at the start
            return self.update_speed, True
        self.learner.size.value = tokens
        longest, _ = self._two_micro_batches(self.longest, tokens)  # for the peak of memory
        usual, seconds = self._two_micro_batches(self.usual, tokens)
        is_whole = len(longest) >= self.step_rows and longest.tokens(padded=self.learner.padded) <= tokens
        return usual.tokens() / seconds, is_whole

    def _two_micro_batches(self, update: _Update, tokens: int) -> tuple[Batch, float]:
        """Repeat the update's rows until they fill two micro-batches. Return them, and their seconds."""
        learner = self.learner
        rows = [row % len(update.batch) for row in range(self.step_rows)]
        totals = accumulate(update.batch.rows([row]).tokens(padded=learner.padded) for row in rows)
        fitting = sum(total <= 2 * tokens for total in totals)
        batch = update.batch.rows(rows[: max(2, fitting)])
        start = self.clock()
        learner.repeat(update, batch, steps=False)
        seconds = self.clock() - start
        learner.optimizer.zero_grad()
        if learner.size.value != tokens:  # it has been halved
            raise OutOfMemory(learner.size.key)
        return batch, seconds

    def sequences(self, rows: int) -> tuple[float, bool]:
        """Return the tokens per second at this size, and whether a whole step is then one piece."""
        setup = self.trainer.setup
        (longest,) = setup.data.train.take([int(setup.data.train.lengths.argmax())])
        params = replace(self.trainer.run.samplers[0].collector.params(), stop=(), stop_token_ids=())
        engine = next(iter(setup.engines.values()))
        speed = engine.decode_speed(longest.prompt, rows, params, self.clock)
        return speed, rows >= self.step_rows * self.group_size


def held_bytes(trainer: Trainer) -> int:
    """Return the bytes of the weights, their gradients and the optimizer's state, as they are held."""
    learner = trainer.learner
    models: list[Any] = [*learner.networks.values(), *learner.frozen.values(), *trainer.setup.classifiers]
    tensors = []
    for each in models:
        for weight in each.model.parameters():
            tensors.append(weight)
            if getattr(weight, "quant_state", None):  # the scales of 4-bit weights
                tensors.append(weight.quant_state.absmax)
    trained = list(trainer.optimizer.parameters.values())
    tensors += trained
    for state in trainer.optimizer.inner.state.values():
        # A paged tensor is in the host's memory.
        tensors += [x for x in state.values() if torch.is_tensor(x) and not getattr(x, "is_paged", False)]

    gradient_sizes = [weight.nbytes for weight in trained]
    gradients = max(gradient_sizes) if trainer.config.optimizer.in_backward else sum(gradient_sizes)
    by_address = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
    return gradients + sum(by_address.values())


def _search(
    trainer: Trainer, measure_size: Callable[[Any], tuple[float, bool]], sizes: list[Any], most_bytes: float
) -> Iterator[dict[str, Any]]:
    """Yield a result for each size from the smallest up, and then why there are no more."""
    clock = trainer.runtime.clock
    deadline = clock() + SECONDS
    for size in sizes:
        start = clock()
        try:
            speed, is_whole = measure_size(size)
        except Exception as error:
            if not _ran_out(error):
                raise
            yield {"end": "out of memory"}
            return
        peak = trainer.runtime.peak_memory()
        yield {"size": size, "speed": speed, "peak": peak, "held": held_bytes(trainer)}
        if peak > most_bytes:
            break
        if is_whole:
            yield {"end": "the same: a whole step is one piece already"}
            return
        now = clock()
        if now + 2 * (now - start) > deadline:
            yield {"end": "not tried: it would take too long"}
            return
    yield {"end": "not tried"}


def _ran_out(error: Exception) -> bool:
    return isinstance(error, OutOfMemory) or is_out_of_memory(error)


def measure(request: dict[str, Any], scratch: Path) -> Iterator[dict[str, Any]]:
    """Yield the results for each key of the request's `series` in turn."""
    job = config.load(request["config"])
    runtime = runtime_for(job.config)
    on_cuda = runtime.device.type == "cuda"
    if on_cuda:
        _, capacity = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, request["limit"] / capacity))
    console.note(f"loading {job.config.model.name}")
    trial = Trial(Setup(job, runtime=runtime), request["first_micro_batch"], scratch)
    if trial.group_size > 1 and trial.longest.per != "row":
        longest = trial.longest.batch.rows([0]).tokens()
        console.note(f"a size below {longest:,} cuts the longest group. `auto` keeps it whole where memory allows")

    for key, sizes in request["series"].items():
        measure_size = trial.micro_batches if key == trial.learner.size.key else trial.sequences
        yield from _search(trial.trainer, measure_size, sizes, HEADROOM * request["limit"])
        if on_cuda:
            trial.learner.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def main(request_file: Path) -> None:
    tune_allocators()
    folder = request_file.parent
    with (folder / "results.jsonl").open("w") as results:
        try:
            for result in measure(json.loads(request_file.read_bytes()), folder):
                print(json.dumps(result), file=results, flush=True)
        except Exception as error:
            if _ran_out(error):
                print(json.dumps({"end": "out of memory"}), file=results)
            elif isinstance(error, MinirlError):
                print(json.dumps({"end": "error", "status": error.status, "message": str(error)}), file=results)
            else:
                raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
