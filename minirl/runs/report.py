"""The report: one self-contained HTML page for one run, or for several overlaid.

This file reads the runs and draws the plots, and report.html beside it lays out the page.
matplotlib and Jinja are imported only when a page is made, since they are slow to import.
"""

import base64
import io
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl import console, files
from minirl.chat.messages import transcript
from minirl.config import schema
from minirl.config.secrets import shareable
from minirl.errors import InputError
from minirl.eval import tables
from minirl.runs.health import Health
from minirl.runs.store import COMPARISON, EVALUATION, METRICS, SAMPLES, RunStore, is_evaluation

Line = dict[str, Any]  # of metrics.jsonl
Sample = dict[str, Any]  # of samples.jsonl or comparison.json
Image = dict[str, str]  # a plot's title, and its SVG in base64

# The metrics that lead the page, in this order, for whichever runs log them.
_MAIN_METRICS = (
    "reward",
    "loss",
    "kl",
    "rewards/accuracies",
    "rewards/margins",
    "entropy",
    "completion_length",
)
_NOT_PLOTTED = ("step", "loss_stderr", "reward_stderr")
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
_MAX_POINTS = 500  # longer curves are averaged down to about this many points


@dataclass(frozen=True)
class LoggedRun:
    """What the page shows of one run. The template reads its fields and calls its methods."""

    name: str
    colour: str
    record: dict[str, Any]  # what the run says of itself: its config, its held-out rows and so on
    lines: list[Line]
    table: list[tables.Record]  # empty until the run has ended
    groups: dict[int, list[list[Sample]]]  # the logged groups of a few steps, by step
    comparison: list[Sample]  # replies from before and after training

    @property
    def config(self) -> dict[str, Any]:
        """The settings by their dotted keys, without secrets or the folder that sets runs apart."""
        config = schema.flatten(shareable(self.record.get("config", {})))
        config.pop("output_dir", None)
        return config

    @property
    def code_changes(self) -> list[dict[str, Any]]:
        """The `step` and the config `key` of each change to the user's code between two resumes."""
        return self.record.get("code_changes", [])

    def metric_names(self) -> list[str]:
        """Return the names of all that was logged, in the order of their first appearance."""
        names: dict[str, Any] = {}
        for line in self.lines:
            names.update(line)
        return list(names)

    def points(self, y: str, x: str = "step") -> list[tuple[float, float]]:
        """Return (x, y) for each line that has a value for both metrics."""
        pairs = [(line.get(x), line.get(y)) for line in self.lines]
        return [(left, right) for left, right in pairs if left is not None and right is not None]

    def total(self, name: str) -> float:
        return sum(line.get(name) or 0 for line in self.lines)

    def warnings(self) -> list[str]:
        """Return a note of each change of code, and then the health checks' warnings."""
        warnings = []
        for change in self.code_changes:
            what = f"the code of {change['key']} changed here"
            warnings.append(f"step {change['step']}: {what}, at the dotted line in the curves")
        health = Health()
        for line in self.lines:
            warnings += health.observe(line)
        return warnings + health.conclude()

    def first_and_last(self) -> list[tuple[str, float, float]]:
        """Return a caption, the first value and the last of each main metric.

        These stand in for the table until there is one. They are held-out values if there are any.
        """
        if self.table:
            return []
        prefix = ""
        source = "first and last batch"
        if any(name.startswith("eval/") for name in self.metric_names()):
            held_out = self.record.get("held_out") or {}
            prefix = "eval/"
            source = f"n = {held_out['rows']}" if held_out.get("rows") else "held out"

        results = []
        for name in _MAIN_METRICS:
            values = [value for _, value in self.points(prefix + name)]
            # Against the reference all pairs start as ties, so any rise in accuracy would impress.
            # It is left to the table, where it has an interval.
            if values and name != "rewards/accuracies":
                results.append((f"{prefix}{name}, {source}", values[0], values[-1]))
        return results


def write_report(paths: list[Path], out: Path) -> None:
    """Write the page for the runs in the folders `paths` to the file `out`."""
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    runs = []
    for index, path in enumerate(paths):
        runs.append(_read_run(path, names[index], _COLOURS[index % len(_COLOURS)]))

    page = _render(runs)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(out, page)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error


# Reading a run


def _read_run(path: Path, name: str, colour: str) -> LoggedRun:
    """Return what the page shows of the run in `path`. Nothing else here reads a run's files."""
    store = RunStore.open(path)
    lines = list(store.lines(METRICS))
    table = store.results(EVALUATION)
    comparison = store.results(COMPARISON)
    samples = store.lines(SAMPLES)  # streamed, since it can be large
    training_steps = [line["step"] for line in lines if not is_evaluation(line)]
    training_samples = (sample for sample in samples if not is_evaluation(sample))

    groups = _example_groups(training_samples, training_steps)
    comparison = [_as_text(sample) for sample in comparison]
    return LoggedRun(name, colour, store.record, lines, tables.shown(table), groups, comparison)


def _example_groups(samples: Iterable[Sample], steps: list[int]) -> dict[int, list[list[Sample]]]:
    """Return the groups of the first, the middle and the last of `steps`, by step."""
    chosen = {steps[0], steps[len(steps) // 2], steps[-1]} if steps else set()
    by_step: dict[int, dict[int, list[Sample]]] = {}
    for index, sample in enumerate(samples):
        if sample["step"] in chosen:
            groups = by_step.setdefault(sample["step"], {})
            group = sample.get("group", index)  # a sample that was logged without one stands alone
            groups.setdefault(group, []).append(_as_text(sample))
    return {step: list(groups.values()) for step, groups in by_step.items()}


def _as_text(sample: Sample) -> Sample:
    """Return `sample` with its prompt and its completion as text, where they are conversations."""
    keys = [key for key in ("prompt", "completion") if key in sample]
    texts = {key: transcript(sample[key]) for key in keys}
    return sample | texts | {"thumbnails": {key: _thumbnails(sample[key]) for key in keys}}


def _thumbnails(content: Any) -> list[str]:
    """Return the `data:` URLs of a logged conversation's images, and nothing that only claims to be one."""
    found = []
    for message in content if isinstance(content, list) else ():
        shown = message.get("images")
        if isinstance(shown, list):
            found += [each.get("thumbnail") for each in shown if isinstance(each, dict)]
    return [str(url) for url in found if re.fullmatch(r"data:image/jpeg;base64,[\w+/=]+", str(url))]


# The page


def _render(runs: list[LoggedRun]) -> str:
    """Return the page's HTML."""
    import jinja2

    main_plots, other_plots = _plots(runs)
    settings = _settings(runs)
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True).render(
        runs=runs,
        tables=tables,
        main_plots=main_plots,
        other_plots=other_plots,
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )


def _settings(runs: list[LoggedRun]) -> dict[str, list[str]]:
    """Return each setting's value in each run as text, which is empty if the run lacks the key."""
    settings: dict[str, list[str]] = {}
    for index, run in enumerate(runs):
        for key, value in run.config.items():
            values = settings.setdefault(key, [""] * len(runs))
            values[index] = json.dumps(value, ensure_ascii=False)
    return settings


# The plots


def _plots(runs: list[LoggedRun]) -> tuple[list[Image], list[Image]]:
    """Return the plots that lead the page, and those of every other metric."""
    names = _metric_names(runs)
    # A metric and its held-out twin share a plot.
    logged = list(dict.fromkeys(name.removeprefix("eval/") for name in names))
    main = [name for name in _MAIN_METRICS if name in logged]
    rewards = [name for name in main if name == "reward"]
    rewards += [name for name in logged if name.startswith("reward/")]

    main_plots = [_plot_by_step(runs, name) for name in rewards]
    if "reward" in logged and "kl" in logged:
        main_plots.append(_plot_reward_against_kl(runs))
    main_plots += [_plot_by_step(runs, name) for name in main if name != "reward"]
    main_plots.append(_plot_time(runs, [name for name in names if name.startswith("time/")]))

    others = sorted(set(logged) - {*rewards, *main, *_NOT_PLOTTED})
    other_plots = [_plot_by_step(runs, name) for name in others if not name.startswith("time/")]
    return main_plots, other_plots


def _metric_names(runs: list[LoggedRun]) -> list[str]:
    names = []
    for run in runs:
        names += run.metric_names()
    return list(dict.fromkeys(names))


def _plot_by_step(runs: list[LoggedRun], metric: str) -> Image:
    axes = _new_axes(console.escaped(metric), "step")
    for run in runs:
        training = run.points(metric)
        style = "." if len(training) == 1 else "-"  # a line of one point would not show
        _draw(axes, training, run.points(f"eval/{metric}"), style, run.colour)
        for change in run.code_changes:
            axes.axvline(change["step"], color=run.colour, linestyle=":", linewidth=1)
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return _to_image(axes)


def _plot_reward_against_kl(runs: list[LoggedRun]) -> Image:
    """Return the plot of the reward that each run gains for its distance from the reference."""
    axes = _new_axes("reward against kl", "KL, nats per completion")
    for run in runs:
        training = run.points("reward", x="kl")
        held_out = run.points("eval/reward", x="eval/kl")
        _draw(axes, training, held_out, ".", run.colour)
    return _to_image(axes)


def _plot_time(runs: list[LoggedRun], phases: list[str]) -> Image:
    """Return a bar chart of each run's seconds in each of `phases`, and outside all of them."""
    axes = _new_axes("where the time went", "seconds, over all steps")
    height = 0.8 / len(runs)  # the runs' bars share 0.8 of each phase's row
    for index, run in enumerate(runs):
        seconds = [run.total(phase) for phase in phases]
        seconds.append(max(0, run.total("step_seconds") - sum(seconds)))
        centres = [row - 0.4 + (index + 0.5) * height for row in range(len(seconds))]
        axes.barh(centres, seconds, height, color=run.colour)
    labels = [phase.removeprefix("time/") for phase in phases]
    axes.set_yticks(range(len(phases) + 1), [*labels, "other"])
    axes.invert_yaxis()
    return _to_image(axes)


def _draw(
    axes: Any,
    training: list[tuple[float, float]],
    held_out: list[tuple[float, float]],
    style: str,
    colour: str,
) -> None:
    """Draw one run's training points lightly in `style`, and its held-out ones dashed."""
    axes.plot(*downsample(training), style, color=colour, linewidth=1.3, alpha=0.65)
    axes.plot(*downsample(held_out), "o--", color=colour, markersize=4, linewidth=1)


def downsample(points: list[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """Return the xs and the ys of `points`, with neighbours averaged if there are many.

    The first and the last point stay as they are, so that a curve shows where it began and ended.
    """
    if len(points) <= _MAX_POINTS:
        bins = [[point] for point in points]
    else:
        size = math.ceil(len(points) / _MAX_POINTS)
        inner = points[1:-1]
        bins = [inner[start : start + size] for start in range(0, len(inner), size)]
        bins = [points[:1], *bins, points[-1:]]

    xs = []
    ys = []
    for neighbours in bins:
        xs.append(sum(x for x, _ in neighbours) / len(neighbours))
        ys.append(sum(y for _, y in neighbours) / len(neighbours))
    return xs, ys


def _new_axes(title: str, x_label: str) -> Any:
    """Return the axes of a new figure, made without pyplot, whose state is the caller's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6, 2.3))
    figure.subplots_adjust(left=0.16, bottom=0.19, right=0.97, top=0.87)
    axes = figure.add_subplot()
    # A user's metric may have dollar signs in its name, which are no formula.
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
    axes.set_xlabel(x_label, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _to_image(axes: Any) -> Image:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"title": axes.get_title("left"), "data": base64.b64encode(svg.getvalue()).decode()}
