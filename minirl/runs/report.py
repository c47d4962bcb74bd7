"""One self-contained HTML page for one run, or for several overlaid."""

import base64
import io
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from minirl import console, files
from minirl.chat.messages import transcript
from minirl.config import schema
from minirl.config.secrets import shareable
from minirl.errors import InputError
from minirl.eval import tables
from minirl.runs.health import Health
from minirl.runs.run_folder import (
    COMPARISON,
    EVALUATION,
    METRICS,
    SAMPLES,
    is_evaluation,
    read_lines,
    read_list,
    read_record,
)

_FIRST = "reward", "loss", "kl", "rewards/accuracies", "rewards/margins", "entropy", "completion_length"
_COLOURS = "#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777"
_POINTS = 500  # longer curves are averaged down to this


class LoggedRun(NamedTuple):
    name: str
    colour: str
    config: dict[str, Any]
    lines: list[dict[str, Any]]
    verdicts: list[list[str]]
    footnotes: list[str]
    groups: dict[int, list[list[dict[str, Any]]]]  # of a few steps
    comparison: list[dict[str, Any]]
    code_changes: list[dict[str, Any]]
    held_out: int | None  # rows

    def points(self, y: str, x: str = "step") -> list[tuple[float, float]]:
        return [(line[x], line[y]) for line in self.lines if line.get(x) is not None and line.get(y) is not None]

    def curve(self, y: str, x: str = "step") -> tuple[list[float], list[float]]:
        points = self.points(y, x)
        size = max(1, math.ceil(len(points) / _POINTS))
        between = points[1:-1]  # the ends stay as they are
        groups = [points[:1], *(between[i : i + size] for i in range(0, len(between), size)), points[1:][-1:]]
        groups = list(filter(None, groups))
        xs, ys = ([sum(point[axis] for point in group) / len(group) for group in groups] for axis in (0, 1))
        return xs, ys

    def total(self, name: str) -> float:
        return sum(line.get(name) or 0 for line in self.lines)

    def warnings(self) -> list[str]:
        health = Health()
        changes = [
            f"step {change['step']}: the code of {change['key']} changed here, at the dotted line in the curves"
            for change in self.code_changes
        ]
        return changes + [warning for line in self.lines for warning in health.observe(line)] + health.conclude()

    def results(self) -> list[tuple[str, float, float]]:
        """Until there is a table: the main metrics at the first and the last step, held out if there are such.

        Accuracy is left to the table, where it has an interval. Against the reference, all pairs start as ties.
        """
        prefix = "eval/" if any(name.startswith("eval/") for line in self.lines for name in line) else ""
        curves = {prefix + name: self.points(prefix + name) for name in _FIRST if name != "rewards/accuracies"}
        return [(name, points[0][1], points[-1][1]) for name, points in curves.items() if points and not self.verdicts]


def _as_text(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {key: transcript(sample[key]) for key in ("prompt", "completion") if key in sample}


def _groups(path: Path, lines: list[dict[str, Any]]) -> dict[int, list[list[dict[str, Any]]]]:
    """The logged groups of the first, the middle and the last step."""
    steps = [line["step"] for line in lines if not is_evaluation(line)]
    chosen = {steps[0], steps[len(steps) // 2], steps[-1]} if steps else set()
    groups: dict[int, dict[int, list]] = defaultdict(lambda: defaultdict(list))
    for number, sample in enumerate(read_lines(path / SAMPLES)):
        if sample["step"] in chosen and not is_evaluation(sample):
            groups[sample["step"]][sample.get("group", number)].append(_as_text(sample))
    return {step: list(each.values()) for step, each in groups.items()}


def _read(path: Path, name: str, colour: str) -> LoggedRun:
    record = read_record(path)
    config = schema.flatten(shareable(record.get("config", {})))
    config.pop("output_dir", None)
    lines, table = list(read_lines(path / METRICS)), tables.shown(read_list(path / EVALUATION))
    comparison = list(map(_as_text, read_list(path / COMPARISON)))
    cells, rows = list(map(tables.cells, table)), (record.get("held_out") or {}).get("rows")
    changes = record.get("code_changes", [])
    return LoggedRun(
        name, colour, config, lines, cells, tables.footnotes(table), _groups(path, lines), comparison, changes, rows
    )


def _axes(title: str, label: str, size: tuple[float, float] = (3.6, 2.3)) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=size).add_subplot()
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
    axes.set_xlabel(label, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.subplots_adjust(left=0.16, bottom=0.19, right=0.97, top=0.87)
    return axes


def _image(axes: Any) -> dict[str, str]:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"title": axes.get_title("left"), "data": base64.b64encode(svg.getvalue()).decode()}


def _plot(runs: list[LoggedRun], y: str, x: str = "step") -> dict[str, str]:
    axes = _axes(
        console.escaped(y) if x == "step" else f"{y} against {x}", "step" if x == "step" else "KL, nats per completion"
    )
    for run in runs:
        xs, ys = run.curve(y, x)
        style = "." if x != "step" or len(xs) == 1 else "-"
        axes.plot(xs, ys, style, color=run.colour, linewidth=1.3, alpha=0.65)
        axes.plot(*run.curve(f"eval/{y}", x if x == "step" else f"eval/{x}"), "o--", color=run.colour, ms=4, lw=1)
        for change in run.code_changes if x == "step" else ():
            axes.axvline(change["step"], color=run.colour, linestyle=":", linewidth=1)
    if x == "step":
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return _image(axes)


def _time(runs: list[LoggedRun]) -> dict[str, str]:
    phases = list(
        dict.fromkeys(name for run in runs for line in run.lines for name in line if name.startswith("time/"))
    )
    axes, height = _axes("where the time went", "seconds, over all steps"), 0.8 / len(runs)
    for i, run in enumerate(runs):
        spent = [run.total(phase) for phase in phases]
        spent.append(max(0, run.total("step_seconds") - sum(spent)))
        places = [place - 0.4 + (i + 0.5) * height for place in range(len(spent))]
        axes.barh(places, spent, height, color=run.colour)
    axes.set_yticks(range(len(phases) + 1), [*(phase.removeprefix("time/") for phase in phases), "other"])
    axes.invert_yaxis()
    return _image(axes)


def write_report(paths: list[Path], out: Path) -> None:
    import jinja2

    short = [path.resolve().name for path in paths]
    names = short if len(set(short)) == len(short) else list(map(str, paths))
    runs = [_read(path, names[i], _COLOURS[i % len(_COLOURS)]) for i, path in enumerate(paths)]
    logged = dict.fromkeys(name.removeprefix("eval/") for run in runs for line in run.lines for name in line)
    each = [name for name in logged if name.startswith("reward/")]
    first = [name for name in (_FIRST[0], *each, *_FIRST[1:]) if name in logged]
    main = [_plot(runs, name) for name in first]
    if "reward" in logged and "kl" in logged:
        main.insert(1 + len(each), _plot(runs, "reward", "kl"))
    rest = [name for name in sorted(logged) if name not in (*first, "step") and not name.startswith("time/")]
    rest = [name for name in rest if name not in ("loss_stderr", "reward_stderr")]
    keys = dict.fromkeys(key for run in runs for key in run.config)
    settings = {
        key: [json.dumps(r.config[key], ensure_ascii=False) if key in r.config else "" for r in runs] for key in keys
    }
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    page = template.render(
        runs=runs,
        headings=tables.HEADINGS,
        main=[*main, _time(runs)],
        rest=[_plot(runs, name) for name in rest],
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(out, page)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
