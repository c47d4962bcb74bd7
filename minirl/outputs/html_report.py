"""One self-contained HTML page for one run, or for several overlaid."""

import base64
import io
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from minirl.config import schema
from minirl.core import files
from minirl.core.errors import InputError
from minirl.core.example import transcript
from minirl.outputs.health import Health
from minirl.outputs.run_folder import COMPARISON, METRICS, read_lines, read_record

_FIRST = "reward", "loss", "kl", "rewards/accuracies", "rewards/margins", "entropy", "completion_length"
_COLOURS = "#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777"
_POINTS = 500  # longer curves are averaged down to this


class LoggedRun(NamedTuple):
    name: str
    colour: str
    config: dict[str, Any]
    lines: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    def curve(self, y: str, x: str = "step") -> tuple[list[float], list[float]]:
        points = [(line[x], line[y]) for line in self.lines if line.get(x) is not None and line.get(y) is not None]
        size = max(1, math.ceil(len(points) / _POINTS))
        groups = [points[start : start + size] for start in range(0, len(points), size)]
        xs, ys = ([sum(point[axis] for point in group) / len(group) for group in groups] for axis in (0, 1))
        return xs, ys

    def total(self, name: str) -> float:
        return sum(line.get(name) or 0 for line in self.lines)

    def warnings(self) -> list[str]:
        health = Health()
        return [warning for line in self.lines for warning in health.observe(line)]

    def results(self) -> list[tuple[str, float, float]]:
        """The main metrics at the start and the end: held out, if there are such."""
        prefix = "eval/" if any(name.startswith("eval/") for line in self.lines for name in line) else ""
        curves = {prefix + name: self.curve(prefix + name)[1] for name in _FIRST}
        return [(name, values[0], values[-1]) for name, values in curves.items() if values]


def _read(path: Path, name: str, colour: str) -> LoggedRun:
    config = schema.flatten(read_record(path).get("config", {}))
    config.pop("output_dir", None)
    try:
        samples = json.loads((path / COMPARISON).read_bytes()) if (path / COMPARISON).exists() else []
    except ValueError as error:
        raise InputError(f"{path / COMPARISON} is damaged. Delete it, or run the config again") from error
    samples = [sample | {"prompt": transcript(sample["prompt"])} for sample in samples]
    return LoggedRun(name, colour, config, read_lines(path / METRICS), samples)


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
    axes = _axes(y if x == "step" else f"{y} against {x}", "step" if x == "step" else "KL, nats per completion")
    for run in runs:
        xs, ys = run.curve(y, x)
        style = "." if x != "step" or len(xs) == 1 else "-"
        axes.plot(xs, ys, style, color=run.colour, linewidth=1.3, alpha=0.65)
        axes.plot(*run.curve(f"eval/{y}", x if x == "step" else f"eval/{x}"), "o--", color=run.colour, ms=4, lw=1)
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
    main = [_plot(runs, name) for name in _FIRST if name in logged]
    if "reward" in logged and "kl" in logged:
        main.insert(1, _plot(runs, "reward", "kl"))
    rest = [name for name in sorted(logged) if name not in (*_FIRST, "step") and not name.startswith("time/")]
    keys = dict.fromkeys(key for run in runs for key in run.config)
    settings = {
        key: [json.dumps(r.config[key], ensure_ascii=False) if key in r.config else "" for r in runs] for key in keys
    }
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    page = template.render(
        runs=runs,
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
