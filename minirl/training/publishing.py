"""The end of a run: its final models with their cards, and its report."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from minirl import config
from minirl.core import console, files
from minirl.core.errors import InputError, MinirlError, first_line
from minirl.core.metrics import Metrics
from minirl.models import build, quantization
from minirl.models.pretrained import ModelSource
from minirl.outputs import final_models, html_report, verdicts
from minirl.outputs.model_card import LICENCE_KEYS, model_card
from minirl.outputs.run_folder import COMPARISON, EVALUATION, RunFolder, read_list
from minirl.sampling import comparison
from minirl.training import resuming
from minirl.training.trainer import Trainer


def finished(trainer: Trainer, folder: RunFolder, state: dict[str, Any], fingerprint: str) -> Metrics | None:
    """The run's last metrics, if it has ended at the checkpoint with this `state` and nothing would come out anew."""
    record, step = folder.record, state["step"]
    if record.get("published") != step or not all((folder.path / name).exists() for name in trainer.models.trained):
        return None
    if record["format"] == 1:  # which did not note it
        same = "config" in record and config.load(record["config"]).config.eval == trainer.config.eval
        same = same and step == trainer.order.steps and not resuming.held_out_changed(trainer, record, state)
        return state["metrics"] if same else None
    ending = record.get("finished") or {}
    whole = ending.get("of") == fingerprint and all((folder.path / name).exists() for name in ending["files"])
    return ending["metrics"] if whole else None


def show_finished(trainer: Trainer, folder: RunFolder) -> None:
    if table := read_list(folder.path / EVALUATION):
        verdicts.show(table)
    console.show(
        f"Already finished, at step {folder.record['published']}. Nothing was changed. To go on, raise train.steps, "
        "and for a new run choose another output_dir"
    )
    _show_places(trainer, folder)


def publish(
    trainer: Trainer, folder: RunFolder, compared: list[dict[str, Any]], table: list[verdicts.Record], fingerprint: str
) -> None:
    step, stopping = trainer.progress.step, trainer.early_stopping
    console.note("writing the final models and the report")
    licence = _licence(ModelSource.start(trainer.config.model, trainer.pins))
    for name in trainer.models.trained:
        # transformers cannot load a classifier's head from beside an adapter, so a reward model is merged.
        merge = name == "reward" and trainer.config.model.lora.rank > 0
        with final_models.replacing(folder, name) as final:
            if merge:
                _merge_reward_model(trainer, folder.checkpoints.path(step) / name, final)
            else:
                for file in (each for each in folder.checkpoints.manifest(step) if each.startswith(f"{name}/")):
                    (copy := final / file.removeprefix(f"{name}/")).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder.checkpoints.path(step) / file, copy)
            results = table if name != "value" else []  # the table is not of the critic
            card = model_card(
                name, trainer.job.tree(), step, len(trainer.data), trainer.progress.metrics, results, licence
            )
            (final / "README.md").write_text(card, "utf-8")
    folder.update_record(published=step)
    files.write_json(folder.path / COMPARISON, compared)
    if table:
        files.write_json(folder.path / EVALUATION, table)
    html_report.write_report([folder.path], folder.path / "report.html")
    written = [COMPARISON, *([EVALUATION] if table else ())]
    folder.update_record(finished={"of": fingerprint, "files": written, "metrics": trainer.progress.metrics})
    if table:
        console.show("")
        verdicts.show(table)
    elif trainer.eval_data is None:
        console.note(
            "nothing was held out, so there is no telling whether the model got better. See data.eval_fraction"
        )
    comparison.show(compared)
    if (best := stopping.best_step) is not None:
        place = folder.checkpoints.path(best) if best else "the model that the run started from"
        console.show(f"best:   {place} ({trainer.config.eval.best} {stopping.record['value']:.4g})")
    _show_places(trainer, folder)


def _show_places(trainer: Trainer, folder: RunFolder) -> None:
    console.show(f"report: {folder.path / 'report.html'}")
    console.show(f"model:  {folder.path / next(iter(trainer.models.trained))}")


def _licence(source: ModelSource) -> dict[str, str]:
    """As the model's card states it, or else that of the base under its adapters."""
    try:
        card = source.companion("README.md")
        stated = (metadata_load(card) if card else None) or {}
        found = {key: stated[key] for key in LICENCE_KEYS if key in stated}
        return found or (_licence(source.base) if source.base else {})
    except (InputError, OSError, ValueError, yaml.YAMLError) as error:
        console.warn(f"the model card has no licence, since that of {source.name} cannot be read: {first_line(error)}")
        return {}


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
