"""The end of a run: its final models with their cards, and its report."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from minirl import console, files
from minirl.errors import InputError, MinirlError, first_line
from minirl.eval import tables
from minirl.metrics import Metrics
from minirl.models import load, quantization
from minirl.models.source import ModelSource
from minirl.rollout import comparison
from minirl.runs import checkpoints, final_models, report
from minirl.runs.card import LICENCE_KEYS, model_card
from minirl.runs.former_models import source_class
from minirl.runs.run_folder import COMPARISON, EVALUATION, RunFolder, read_list
from minirl.train import resuming
from minirl.train.trainer import Trainer


def finished(trainer: Trainer, folder: RunFolder, state: dict[str, Any], fingerprint: str) -> Metrics | None:
    """The run's last metrics, if it has ended at the checkpoint with this `state` and nothing would come out anew."""
    record, step = folder.record, state["step"]
    if record.get("published") != step or not all((folder.path / name).exists() for name in trainer.models.trained):
        return None
    ending = record.get("finished") or {"metrics": state["metrics"], "files": []}
    if record["format"] == 1 or (record["format"] == 2 and "of" in ending and ending["of"] != fingerprint):
        same = _ends_alike(trainer, record, state)
    else:
        same = ending.get("of") == fingerprint
    return ending["metrics"] if same and all((folder.path / name).exists() for name in ending["files"]) else None


def _ends_alike(trainer: Trainer, record: dict[str, Any], state: dict[str, Any]) -> bool:
    """Format 1 had no fingerprint of a run's ending, and that of format 2 held paths, so the settings are compared."""
    if (
        "config" not in record
        or state["step"] != trainer.order.steps
        or record.get("code", trainer.code) != trainer.code
    ):
        return False
    was, now = resuming.saved_job(record["config"]).tree(), trainer.job.tree()
    sections = ["eval"] if trainer.job.online else ["eval", "rollout", "rewards"]
    same = all(was.get(section) == now.get(section) for section in sections)
    return same and not resuming.held_out_changed(trainer, record, state)


def show_finished(trainer: Trainer, folder: RunFolder) -> None:
    if table := read_list(folder.path / EVALUATION):
        tables.show(table)
    console.show(
        f"Already finished, at step {folder.record['published']}. Nothing was changed. To go on, raise train.steps, "
        "and for a new run choose another output_dir"
    )
    _show_places(trainer, folder)


def take_best(trainer: Trainer, folder: RunFolder) -> int | None:
    """With `eval.best`, give the models the weights of the best step, and return that."""
    best = trainer.early_stopping.best_step
    if best is None or best == trainer.progress.step:
        return best
    trainer.runtime.all_gather([None])  # the first process has finished writing
    try:
        state = checkpoints.read(home := folder.checkpoints.path(best))
    except files.Damaged as error:
        console.warn(f"the checkpoint of step {best}, which was the best, is damaged ({error}). Publishing the last")
        return None
    for name in trainer.models.trained:
        trainer.load_part(name, home, state)
    for sampler in trainer.samplers:
        sampler.evaluated.clear()
    return best


def publish(
    trainer: Trainer,
    folder: RunFolder,
    chosen: int | None,
    compared: list[dict[str, Any]],
    table: list[tables.Record],
    fingerprint: str,
) -> None:
    """The models have the weights of the `chosen` step, or else of the last."""
    step = trainer.progress.step if chosen is None else chosen
    console.note("writing the final models and the report")
    licence = _licence(source_class(trainer.pins).start(trainer.config.model, trainer.pins))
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
            metrics = trainer.progress.metrics if step == trainer.progress.step else {}
            card = model_card(name, trainer.job.tree(), step, len(trainer.data), metrics, results, licence)
            (final / "README.md").write_text(card, "utf-8")
    folder.update_record(published=trainer.progress.step, chosen=chosen)
    files.write_json(folder.path / COMPARISON, compared)
    if table:
        files.write_json(folder.path / EVALUATION, table)
    report.write_report([folder.path], folder.path / "report.html")
    written = [COMPARISON, *([EVALUATION] if table else ())]
    folder.update_record(finished={"of": fingerprint, "files": written, "metrics": trainer.progress.metrics})
    if table:
        console.show("")
        tables.show(table)
    elif trainer.eval_data is None:
        console.note(
            "nothing was held out, so there is no telling whether the model got better. See data.eval_fraction"
        )
    comparison.show(compared)
    if chosen is not None:
        which = f"step {chosen}" if chosen else "step 0, which is the model that the run started from"
        console.show(f"best:   {which} ({trainer.config.eval.best} {trainer.early_stopping.record['value']:.4g})")
    _show_places(trainer, folder)


def _show_places(trainer: Trainer, folder: RunFolder) -> None:
    console.show(f"report: {folder.path / 'report.html'}")
    console.show(f"model:  {folder.path / next(iter(trainer.models.trained))}")


def _licence(source: ModelSource) -> dict[str, str]:
    """As the model's card states it, or else that of the base under its adapters."""
    try:
        card = source.optional_file("README.md")
        stated = (metadata_load(card) if card else None) or {}
        found = {key: stated[key] for key in LICENCE_KEYS if key in stated}
        return found or (_licence(source.base) if source.base else {})
    except (InputError, OSError, ValueError, yaml.YAMLError) as error:
        console.warn(f"the model card has no licence, since that of {source.name} cannot be read: {first_line(error)}")
        return {}


def _merge_reward_model(trainer: Trainer, adapter: Path, final: Path) -> None:
    scorer, settings = trainer.models.trained_networks["reward"], trainer.config.model
    if not settings.shard and not quantization.method(scorer.model.config):
        load.merge_from_memory(scorer, final)
        return
    load.merge(trainer.models.source(str(adapter), "model.name"), final)
    if (
        source_class(trainer.pins).start(settings, trainer.pins).fingerprint()
        != trainer.models.fingerprints["model.name"]
    ):
        raise MinirlError(
            f"{settings.name} changed during the run, so the adapters cannot be merged into it. They are whole in "
            f"{adapter}: put the model back, and run the same command again"
        )
