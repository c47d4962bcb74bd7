"""The end of a run: its final models with their cards, and its report."""

from pathlib import Path
from typing import Any

from minirl.core import console, files
from minirl.core.errors import MinirlError
from minirl.models import build, quantization
from minirl.models.pretrained import ModelSource
from minirl.outputs import html_report
from minirl.outputs.model_card import model_card
from minirl.outputs.run_folder import COMPARISON, RunFolder
from minirl.sampling import comparison
from minirl.training.trainer import Trainer


def publish(trainer: Trainer, folder: RunFolder, compared: list[dict[str, Any]]) -> None:
    step, stopping = trainer.progress.step, trainer.early_stopping
    console.note("writing the final models and the report")
    for name in trainer.models.trained:
        # transformers cannot load a classifier's head from beside an adapter, so a reward model is merged.
        merge = name == "reward" and trainer.config.model.lora.rank > 0
        with folder.publishing(name, step, copy=not merge) as final:
            if merge:
                _merge_reward_model(trainer, folder.checkpoints.path(step) / name, final)
            card = model_card(name, trainer.job.tree(), step, len(trainer.data), trainer.progress.metrics)
            (final / "README.md").write_text(card, "utf-8")
    folder.update_record(published=step)
    files.write_json(folder.path / COMPARISON, compared)
    html_report.write_report([folder.path], folder.path / "report.html")
    comparison.show(compared)
    if (best := stopping.best_step) is not None:
        place = folder.checkpoints.path(best) if best else "the model that the run started from"
        console.show(f"best:   {place} ({trainer.config.eval.best} {stopping.record['value']:.4g})")
    console.show(f"report: {folder.path / 'report.html'}")
    console.show(f"model:  {folder.path / next(iter(trainer.models.trained))}")


def _merge_reward_model(trainer: Trainer, adapter: Path, final: Path) -> None:
    scorer, settings = trainer.models.trained_networks["reward"], trainer.config.model
    if not settings.shard and not quantization.method(scorer.model.config):
        build.merge_from_memory(scorer, final)
        return
    build.merge(trainer.models.source(str(adapter), "model.name"), final)
    if ModelSource.start(settings, trainer.pins).fingerprint() != trainer.models.fingerprints["model.name"]:
        raise MinirlError(
            f"{settings.name} changed during the run, so the adapters cannot be merged into it. They are whole in "
            f"{adapter}: put the model back, and run the same command again"
        )
