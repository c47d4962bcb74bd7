"""Health checks: the known ways in which runs go bad, read off their metrics.

Each problem is reported once, with what to try. The checks know metrics and not recipes: a check
applies to any run that logs the metrics that it reads, and is silent for the others.
"""

import math
from collections import deque
from statistics import fmean
from typing import Any, NamedTuple

WINDOW = 5  # steps averaged, so that one odd batch raises no alarm
_VARIES = "reward_varies/"  # before a reward's name: the share of groups in which it varies


class _Evaluation(NamedTuple):
    """The loss or the negated reward at one evaluation, so that lower is always better."""

    held_out: float
    standard_error: float
    training: float | None  # the recent mean, or None before the first step

    def is_clearly_worse_than(self, other: "_Evaluation") -> bool:
        """Return whether the held-out value is worse by over 10%, and by more than its noise."""
        noise = 2 * math.hypot(self.standard_error, other.standard_error)
        return self.held_out - other.held_out > max(0.1 * abs(other.held_out), noise)


class Health:
    """Watches the lines of one run's metrics.jsonl, in order."""

    def __init__(self) -> None:
        self._first: dict[str, list[float]] = {}  # each metric's first window
        self._recent: dict[str, deque[float]] = {}  # and its latest
        self._best: _Evaluation | None = None
        self._since_best: deque[_Evaluation] = deque(maxlen=2)
        self._reported: set[str] = set()

    def observe(self, line: dict[str, Any]) -> list[str]:
        """Take in a line of metrics, and return the warnings that have not been given before."""
        for name, value in line.items():
            if isinstance(value, int | float):
                self._remember(name, value)

        warnings = []
        for check, problem in self._run_checks(line).items():
            if problem is not None and check not in self._reported:
                self._reported.add(check)
                warnings.append(f"step {line['step']}: {problem}")
        return warnings

    def conclude(self) -> list[str]:
        """Return a warning for each reward that never varied, in a run shorter than a window."""
        return [
            self._describe_constant_reward(name)
            for name, shares in self._recent.items()
            if name.startswith(_VARIES) and len(shares) < WINDOW and not any(shares)
        ]

    def _remember(self, name: str, value: float) -> None:
        self._recent.setdefault(name, deque(maxlen=WINDOW)).append(value)
        first = self._first.setdefault(name, [])
        if len(first) < WINDOW:
            first.append(value)

    def _recent_mean(self, name: str) -> float:
        """Return a metric's mean over its latest window.

        Until the window is full that is NaN, which fails every comparison and so every check.
        """
        values = self._recent.get(name, ())
        return fmean(values) if len(values) == WINDOW else math.nan

    def _initial_mean(self, name: str) -> float:
        """Return a metric's mean over the first steps, or NaN if it was never logged."""
        return fmean(self._first.get(name, [math.nan]))

    def _run_checks(self, line: dict[str, Any]) -> dict[str, str | None]:
        """Return, by the name of each check, the problem that it finds or None."""
        problems = {
            "kl": self._runaway_kl(),
            "entropy": self._collapsed_entropy(),
            "cut": self._cut_completions(),
            "sampler gap": self._sampler_gap(),
            "equal groups": self._equal_groups(),
        }
        for name in line:
            if name.startswith(_VARIES) and self._recent_mean(name) <= 0.1:
                problems[name] = self._describe_constant_reward(name)
        problems["episodes"] = self._failing_episodes()
        problems["chosen"] = self._falling_chosen(line)
        problems["overfitting"] = self._overfitting(line)
        return problems

    def _runaway_kl(self) -> str | None:
        per_token = self._recent_mean("kl") / max(self._recent_mean("completion_length"), 1)
        if per_token > 1:
            return (
                f"the KL to the reference has run away, to {per_token:.1f} nats per token. "
                "The model may be gaming the reward: read samples.jsonl, "
                "and raise kl_coef or lower optimizer.lr"
            )
        return None

    def _collapsed_entropy(self) -> str | None:
        start = self._initial_mean("entropy")
        now = self._recent_mean("entropy")
        if now < 0.2 * start:
            return (
                f"entropy has collapsed from {start:.2f} to {now:.2f}, so samples hardly vary. "
                "Raise kl_coef or rollout.temperature, or lower optimizer.lr"
            )
        return None

    def _cut_completions(self) -> str | None:
        share = self._recent_mean("cut_fraction")
        if share > 0.5:
            return (
                f"{share:.0%} of completions are cut off before they end. "
                "Raise rollout.max_new_tokens, or set rollout.stop or rollout.missing_end_penalty"
            )
        return None

    def _sampler_gap(self) -> str | None:
        gap = self._recent_mean("sampler_gap")
        if gap > 0.1:
            return (
                f"the sampler's log-probs are {gap:.2f} nats a token from training's, so rounding "
                "changes what this model says. Set model.precision to fp16-mixed or fp32"
            )
        return None

    def _equal_groups(self) -> str | None:
        share = self._recent_mean("equal_group_fraction")
        if share > 0.8:
            return (
                f"in {share:.0%} of groups all rewards are equal, and those teach nothing. "
                "Raise group_size or rollout.temperature, "
                "or use prompts that the model sometimes gets right"
            )
        return None

    def _describe_constant_reward(self, metric: str) -> str:
        name = metric.removeprefix(_VARIES)
        share = fmean(self._recent[metric])
        mean = fmean(self._recent.get(f"reward/{name}", [math.nan]))
        how = f"varies in only {share:.0%} of groups" if share else "does not vary within any group"
        return (
            f"the reward {name} {how}, at a mean of {mean:.3g}, and so teaches almost nothing. "
            "Unless the model has mastered it, read samples.jsonl, and make it easier to earn"
        )

    def _failing_episodes(self) -> str | None:
        failures = self._recent_mean("episodes/errors") + self._recent_mean("episodes/timeouts")
        if failures > 0.5:
            return (
                f"the tools, the environment or the agent fail {failures:.1f} times in an episode. "
                "Read samples.jsonl and the first warnings, "
                "to see whether the model or the code is at fault"
            )
        return None

    def _falling_chosen(self, line: dict[str, Any]) -> str | None:
        if "reference_logps/chosen" not in line:
            return None
        # The fall is a share of the reference's log-probs, so that long and short batches compare.
        reference = min(self._recent_mean("reference_logps/chosen"), -1e-9)
        fall = self._recent_mean("logps/chosen") / reference - 1
        if fall > 0.25 and self._recent_mean("rewards/rejected") < 0:
            return (
                f"the chosen replies' log-probs have fallen by {fall:.0%} along with the rejected, "
                "so the model is moving to text unlike either. "
                "Lower optimizer.lr, raise beta, or add an SFT term to the loss"
            )
        return None

    def _overfitting(self, line: dict[str, Any]) -> str | None:
        """Return a warning if two evaluations in a row are clearly worse than the best.

        Training must have improved since the best, or the run is not overfitting but failing.
        """
        # A model that learns from a teacher has its rewards only logged, so its loss is the test.
        learns_from_reward = "eval/reward" in line and "eval/teacher_kl" not in line
        name = "reward" if learns_from_reward else "loss"
        sign = -1 if learns_from_reward else 1
        held_out = line.get(f"eval/{name}")
        standard_error = line.get(f"eval/{name}_stderr")
        if held_out is None or standard_error is None:
            return None

        training = sign * fmean(self._recent[name]) if name in self._recent else None
        evaluation = _Evaluation(sign * held_out, standard_error, training)
        best = self._best
        if best is None or evaluation.held_out < best.held_out:
            self._best = evaluation
            self._since_best.clear()
            return None

        self._since_best.append(evaluation)
        worse = sum(each.is_clearly_worse_than(best) for each in self._since_best)
        training_at_best = best.training
        if training_at_best is None:  # the best is step 0, for which the first steps stand in
            training_at_best = sign * self._initial_mean(name)
        if worse == 2 and training is not None and training < training_at_best:
            return (
                "evaluation is getting worse while training improves. "
                "Train for fewer steps or on more data, or set eval.best and eval.patience"
            )
        return None
