"""The model card: a short README.md for a final model, which is safe to publish.

Names in it come from the config and the data, so all of them are escaped for Markdown.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import yaml

from minirl import __version__, console, plugins
from minirl.config import schema
from minirl.config.overrides import literal
from minirl.config.secrets import HIDDEN, shareable
from minirl.eval import tables

LICENCE_KEYS = ("license", "license_name", "license_link")

# These settings say where and how fast the run went, and not what it did.
_LEFT_OUT = ("output_dir", "resume", "device", "checkpoint", "wandb", "trackers", "profile")
_TRAINING_METRICS = ("loss", "reward", "kl")  # shown if nothing was held out

_MARKUP = re.compile(
    r"""
      [\\|*<>\[\]`&~$\#]
    | @(?!\d+\b)                    # a mention or an email address, but not pass@4
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore inside a word starts no emphasis
    | :(?=//) | (?<=www)\.          # an address would become a link
    """,
    re.VERBOSE,
)


def model_card(
    part: str,
    config: dict[str, Any],
    step: int,
    rows: int,
    metrics: dict[str, float],
    table: list[tables.Record],
    licence: dict[str, str],
    earlier: Sequence[dict[str, Any]] = (),
) -> str:
    """Return the card of a run's model `part`, such as "policy", trained on `rows` rows to `step`.

    The results are those of `table`, or without one the last `metrics`. `licence` has those of the
    `LICENCE_KEYS` that the base model's own card has. `earlier` has the configs of the runs that
    made the starting model, in order.
    """
    kept = {key: value for key, value in shareable(config).items() if key not in _LEFT_OUT}
    public = _public(kept)
    first_name = (earlier[0] if earlier else config)["model"]["name"]
    base = _public(first_name)
    recipe = PurePath(config["recipe"]).stem

    header: dict[str, Any] = {"tags": ["minirl", recipe]}
    if base == first_name:  # a path that `_public` shortened is no model on the hub
        header["base_model"] = base
    header |= licence

    terms = licence.get("license_name") or licence.get("license")
    batch_size = config["train"]["batch_size"]
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_escaped(literal(base))}: {part} model trained with {_escaped(recipe)}\n",
        *_results(table, metrics),
        "",
        "## Training\n",
        f"- Base: {_code(literal(base))}",
        f"- Licence of the base: {_code(terms) if terms else 'its card states none'}",
        *(f"- Earlier run: {_code(PurePath(each['recipe']).stem)} on {_sources(each)}" for each in earlier),
        f"- Recipe: {_code(recipe)}, {step} steps of {batch_size} rows, with minirl {__version__}",
        f"- Data: {_sources(config)}, {rows:,} rows\n",
        "## Settings\n",
        *_settings(public),
        "",
    ]
    return "\n".join(lines)


def _public(value: Any, key: str = "") -> Any:
    """Return the part of a config at `key` as it may be published.

    It names a file and not where the file was, and has no value of a reward's `args`.
    """
    if isinstance(value, dict):
        if key.startswith("rewards.") and key.endswith(".args."):
            return dict.fromkeys(value, HIDDEN)
        return {name: _public(item, f"{key}{name}.") for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(plugins.OBJECT_PREFIX):  # a Python object, of which only the name means anything
        return value.rpartition(":")[2]
    path = PurePath(value)
    return path.name if path.is_absolute() else value


def _sources(config: dict[str, Any]) -> str:
    """Return the names in `data.path`, which is one source or a list, each a path or a mapping."""
    setting = _public(config["data"]["path"])
    sources = setting if isinstance(setting, list) else [setting]
    return ", ".join(_code(literal(each if isinstance(each, str) else each["path"])) for each in sources)


def _results(table: list[tables.Record], metrics: dict[str, float]) -> list[str]:
    """Return the lines of the section on results, from the best evidence that the run has."""
    if table:
        return [
            "## Results\n",
            "The starting model against this one, on held-out rows. "
            "The interval is that of the change, paired by row.\n",
            markdown(table),
        ]

    names = [name for name in metrics if name.startswith("eval/")]
    source = "held-out data"
    if not names:
        names = [name for name in _TRAINING_METRICS if name in metrics]
        source = "the last training batch"
    lines = [f"## Results on {source}\n", "| Metric | Value |", "|---|---|"]
    lines += [f"| {_escaped(name)} | {metrics[name]:.4g} |" for name in names]
    return lines


def _settings(config: dict[str, Any]) -> list[str]:
    """Return the settings that have a value, as the lines of a block of code."""
    flat = schema.flatten(config)
    settings = {key: value for key, value in flat.items() if value not in (None, [], {})}
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=1000)
    # The block is indented and not fenced, since no text can close an indented block.
    return [f"    {line}" for line in console.escaped(text).splitlines()]


def markdown(records: Sequence[tables.Record]) -> str:
    """Return an evaluation's table and its footnotes in Markdown."""
    lines = [_table_row(tables.HEADINGS), "|---" * len(tables.HEADINGS) + "|"]
    lines += [_table_row(tables.cells(record)) for record in tables.shown(records)]
    lines += [f"\n- {_escaped(note)}" for note in tables.footnotes(records)]
    return "\n".join(lines)


def _table_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_escaped, cells)) + " |"


def _escaped(text: object) -> str:
    """Return `text` on one line, with a backslash before all that Markdown would act on."""
    return _MARKUP.sub(r"\\\g<0>", _one_line(text))


def _code(text: object) -> str:
    """Return `text` as a code span, whose fence is longer than any run of backticks in it."""
    line = _one_line(text)
    if "`" not in line:
        return f"`{line}`"
    longest = max(map(len, re.findall("`+", line)))
    fence = "`" * (longest + 1)
    return f"{fence} {line} {fence}"


def _one_line(text: object) -> str:
    """Return `text` with its control characters and its line breaks spelled out."""
    line = console.escaped(str(text))
    return re.sub(r"[\n\u2028\u2029]", lambda match: ascii(match[0])[1:-1], line)
