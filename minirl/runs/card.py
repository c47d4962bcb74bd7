"""A short model card for a final model."""

from pathlib import PurePath
from typing import Any

import yaml

from minirl import __version__, console, plugins
from minirl.config import schema
from minirl.config.overrides import literal
from minirl.config.secrets import HIDDEN, shareable
from minirl.eval import tables
from minirl.eval.tables import code, escaped

# They say where and how fast the run went, and not what it did.
_LEFT_OUT = "output_dir", "resume", "device", "checkpoint", "wandb", "trackers", "profile"
LICENCE_KEYS = "license", "license_name", "license_link"


def _public(value: Any, key: str = "") -> Any:
    """A card gets published, so it names a file and not where it was, and has no value of a reward's `args`."""
    if isinstance(value, dict):
        hidden = key.startswith("rewards.") and key.endswith(".args.")
        return {name: HIDDEN if hidden else _public(item, f"{key}{name}.") for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item, key) for item in value]
    if isinstance(value, str) and value.startswith(plugins.PREFIX):
        return value.rpartition(":")[2]
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _results(table: list[tables.Record], metrics: dict[str, float]) -> list[str]:
    if table:
        method = (
            "The starting model against this one, on held-out rows. The interval is that of the change, paired by row."
        )
        return ["## Results\n", f"{method}\n", tables.markdown(table), ""]
    held_out = {name: value for name, value in metrics.items() if name.startswith("eval/")}
    shown = held_out or {name: metrics[name] for name in ("loss", "reward", "kl") if name in metrics}
    return [
        f"## Results on {'held-out data' if held_out else 'the last training batch'}\n\n| Metric | Value |\n|---|---|",
        *(f"| {escaped(name)} | {value:.4g} |" for name, value in shown.items()),
        "",
    ]


def model_card(
    part: str,
    config: dict[str, Any],
    step: int,
    rows: int,
    metrics: dict[str, float],
    table: list[tables.Record],
    licence: dict[str, str],
) -> str:
    """`licence` has the `LICENCE_KEYS` that the base's own card has."""
    public = _public({key: value for key, value in shareable(config).items() if key not in _LEFT_OUT})
    base, recipe, given = public["model"]["name"], PurePath(config["recipe"]).stem, public["data"]["path"]
    sources = [
        each if isinstance(each, str) else each["path"] for each in (given if isinstance(given, list) else [given])
    ]
    data = ", ".join(code(literal(source)) for source in sources)
    header = {"tags": ["minirl", recipe]} | ({"base_model": base} if base == config["model"]["name"] else {}) | licence
    terms = licence.get("license_name") or licence.get("license")
    settings = {key: value for key, value in schema.flatten(public).items() if value not in (None, [], {})}
    batch_size = config["train"]["batch_size"]
    listed = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=1000)
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {escaped(literal(base))}: {part} model trained with {escaped(recipe)}\n",
            *_results(table, metrics),
            "## Training\n",
            f"- Base: {code(literal(base))}",
            f"- Licence of the base: {code(terms) if terms else 'its card states none'}",
            f"- Recipe: {code(recipe)}, {step} steps of {batch_size} rows, with minirl {__version__}",
            f"- Data: {data}, {rows:,} rows\n",
            "## Settings\n",
            # Indented, since no text can close such a block.
            *(f"    {line}" for line in console.escaped(listed).splitlines()),
            "",
        ]
    )
