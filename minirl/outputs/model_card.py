"""A short model card for a final model."""

from pathlib import Path
from typing import Any

import yaml

from minirl import __version__


def _public(name: str) -> str:
    """A card gets published, so it names a file and not where it was."""
    return Path(name).name if Path(name).is_absolute() else name


def model_card(part: str, config: dict[str, Any], step: int, rows: int, metrics: dict[str, float]) -> str:
    base, recipe, given = _public(config["model"]["name"]), Path(config["recipe"]).stem, config["data"]["path"]
    sources = given if isinstance(given, list) else [given]
    data = "`, `".join(_public(each if isinstance(each, str) else each["path"]) for each in sources)
    header = {"tags": ["minirl", recipe]} | ({"base_model": base} if base == config["model"]["name"] else {})
    shown = {name: value for name, value in metrics.items() if name.startswith("eval/")} or {
        name: metrics[name] for name in ("loss", "reward", "kl", "rewards/accuracies") if name in metrics
    }
    where = "held-out data" if any(name.startswith("eval/") for name in shown) else "the last training batch"
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {base}: {part} model trained with {recipe}\n",
            f"- Base: `{base}`",
            f"- Recipe: `{recipe}`, {step} steps of {config['train']['batch_size']} rows, with minirl {__version__}",
            f"- Data: `{data}`, {rows:,} rows\n",
            f"## Results on {where}\n\n| Metric | Value |\n|---|---|",
            *(f"| {name} | {value:.4g} |" for name, value in shown.items()),
            "",
        ]
    )
