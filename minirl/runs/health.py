"""The known ways in which runs go bad, read off their metrics. Each is reported once, with what to try."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

WINDOW = 5  # steps averaged, so that one odd batch raises no alarm
_VARIES = "reward_varies/"


class _Point(NamedTuple):
    """At an evaluation. Lower is better."""

    held_out: float
    error: float
    training: float | None


class Health:
    def __init__(self) -> None:
        self._first: dict[str, list[float]] = defaultdict(list)
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._evaluations: list[_Point] = []  # the best, and the last two since
        self._said: set[str] = set()

    def observe(self, line: dict[str, Any]) -> list[str]:
        """The warnings that this line of metrics.jsonl brings on."""
        for name, value in line.items():
            if isinstance(value, int | float):
                self._recent[name].append(value)
                if len(self._first[name]) < WINDOW:
                    self._first[name].append(value)
        new = {kind: text for kind, text in self._findings(line) if kind not in self._said}
        self._said.update(new)
        return [f"step {line['step']}: {text}" for text in new.values()]

    def conclude(self) -> list[str]:
        """At the end of a run too short to fill a window, the rewards that never varied."""
        short = [name for name, values in self._recent.items() if len(values) < WINDOW and not any(values)]
        return [self._constant(name) for name in short if name.startswith(_VARIES)]

    def _constant(self, metric: str) -> str:
        name, share = metric.removeprefix(_VARIES), fmean(self._recent[metric])
        how = f"varies in only {share:.0%} of groups" if share else "does not vary within any group"
        mean = fmean(self._recent[f"reward/{name}"] or [math.nan])
        return (
            f"the reward {name} {how}, at a mean of {mean:.3g}, and so teaches almost "
            "nothing. Unless the model has mastered it, read samples.jsonl, and make it easier to earn"
        )

    def _now(self, name: str) -> float:
        """NaN, which fails every comparison, until there is a full window."""
        return fmean(self._recent[name]) if len(self._recent[name]) == WINDOW else float("nan")

    def _start(self, name: str) -> float:
        return fmean(self._first[name]) if self._first[name] else float("nan")

    def _findings(self, line: dict[str, Any]) -> Iterator[tuple[str, str]]:
        now = self._now
        if (drift := now("kl") / max(now("completion_length"), 1)) > 1:
            yield "kl", (
                f"the KL to the reference has run away, to {drift:.1f} nats per token. The model may be gaming the "
                "reward: read samples.jsonl, and raise kl_coef or lower optimizer.lr"
            )  # fmt: skip
        if now("entropy") < 0.2 * self._start("entropy"):
            yield "entropy", (
                f"entropy has collapsed from {self._start('entropy'):.2f} to {now('entropy'):.2f}, so samples hardly "
                "vary. Raise kl_coef or rollout.temperature, or lower optimizer.lr"
            )  # fmt: skip
        if now("cut_fraction") > 0.5:
            yield "cut", (
                f"{now('cut_fraction'):.0%} of completions are cut off before they end. Raise rollout.max_new_tokens, "
                "or set rollout.stop or rollout.missing_end_penalty"
            )  # fmt: skip
        if now("sampler_gap") > 0.1:
            yield "gap", (
                f"the sampler's log-probs are {now('sampler_gap'):.2f} nats a token from training's, so rounding "
                "changes what this model says. Set model.precision to fp16-mixed or fp32"
            )  # fmt: skip
        if now("equal_group_fraction") > 0.8:
            yield "groups", (
                f"in {now('equal_group_fraction'):.0%} of groups all rewards are equal, and those teach nothing. "
                "Raise group_size or rollout.temperature, or use prompts that the model sometimes gets right"
            )  # fmt: skip
        for name in line:
            if name.startswith(_VARIES) and now(name) <= 0.1:
                yield name, self._constant(name)
        if (faults := now("episodes/errors") + now("episodes/timeouts")) > 0.5:
            yield "faults", (
                f"the tools or the environment fail {faults:.1f} times in an episode. Read samples.jsonl and the "
                "first warnings, to see whether the model or the code is at fault"
            )  # fmt: skip
        # rewards/chosen is the change in the chosen log-probs, so long and short batches can be compared.
        if "reference_logps/chosen" in line:
            fall = now("logps/chosen") / min(now("reference_logps/chosen"), -1e-9) - 1
            if fall > 0.25 and now("rewards/rejected") < 0:
                yield "chosen", (
                    f"the chosen replies' log-probs have fallen by {fall:.0%} along with the rejected, so the model is "
                    "moving to text unlike either. Lower optimizer.lr, raise beta, or add an SFT term to the loss"
                )  # fmt: skip
        if self._overfits(line):
            yield "overfit", (
                "evaluation is getting worse while training improves. Train for fewer steps or on more data, "
                "or set eval.best and eval.patience"
            )  # fmt: skip

    def _overfits(self, line: dict[str, Any]) -> bool:
        """Two evaluations in a row are worse than the best beyond their noise, and training is better than then."""
        rewarded = "eval/reward" in line and "eval/teacher_kl" not in line  # a student's rewards are only logged
        name, sign = ("reward", -1) if rewarded else ("loss", 1)
        if line.get(f"eval/{name}") is None or line.get(f"eval/{name}_stderr") is None:
            return False
        training = sign * fmean(self._recent[name]) if self._recent[name] else None
        point = _Point(sign * line[f"eval/{name}"], line[f"eval/{name}_stderr"], training)
        if not self._evaluations or point.held_out < self._evaluations[0].held_out:
            self._evaluations = [point]
        else:
            self._evaluations = [self._evaluations[0], *self._evaluations[1:][-1:], point]
        best, *since = self._evaluations
        then = sign * self._start(name) if best.training is None else best.training
        worse = [
            each.held_out - best.held_out > max(0.1 * abs(best.held_out), 2 * math.hypot(each.error, best.error))
            for each in since
        ]
        return worse == [True, True] and training is not None and training < then
