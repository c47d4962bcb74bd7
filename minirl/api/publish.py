"""The end of a run: its final models with their cards, its report, and what the terminal shows."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from minirl import console, files, plugins
from minirl.chat.messages import transcript
from minirl.config import Job, schema
from minirl.errors import InputError, MinirlError, first_line
from minirl.eval import tables
from minirl.eval.evaluator import Evaluator
from minirl.metrics import Metrics
from minirl.models import quantization
from minirl.models.load import is_large, merge, merge_from_memory
from minirl.models.source import ModelSource
from minirl.runs import report
from minirl.runs.card import LICENCE_KEYS, model_card
from minirl.runs.checkpoints import read_checkpoint
from minirl.runs.store import CARD, COMPARISON, EVALUATION, REPORT, RunStore
from minirl.runs.trained_model import earlier_runs
from minirl.train import resume
from minirl.train.trainer import Trainer

_SHOWN_PROMPT = 300  # characters in the terminal. The report has all
_SHOWN_COMPLETION = 600


def take_best(trainer: Trainer, store: RunStore) -> int | None:
    """With `eval.best`, give the models the weights of the best step, and return that step."""
    best = trainer.early_stopping.best_step
    if best is None or best == trainer.run.step:
        return best
    trainer.runtime.all_gather([None])  # the first process has now finished writing
    checkpoint = store.checkpoints.path(best)
    try:
        state = read_checkpoint(checkpoint)
    except files.Damaged as error:
        console.warn(f"the checkpoint of step {best}, which was the best, is damaged ({error}). Publishing the last")
        return None
    for name in trainer.learner.trained:
        trainer.load_part(name, checkpoint, state)
    return best


def publish(
    trainer: Trainer,
    evaluator: Evaluator,
    store: RunStore,
    chosen: int | None,
    verdicts: list[dict[str, Any]],
    comparison: list[dict[str, Any]],
) -> None:
    """Write and show the results. The models have the weights of the `chosen` step, or the last."""
    console.note("writing the final models and the report")
    step = trainer.run.step if chosen is None else chosen
    _write_models(trainer, store, step, verdicts)
    store.update_record(published=trainer.run.step, chosen=chosen)
    results = {COMPARISON: comparison}
    if verdicts:
        results[EVALUATION] = verdicts
    for name, records in results.items():
        files.write_json(store.path / name, records)
    report.write_report([store.path], store.path / REPORT)
    finished = {
        "steps": trainer.order.steps,
        "files": list(results),
        "metrics": trainer.metrics,
        "fingerprints": evaluator.fingerprints(),
    }
    store.update_record(finished=finished)

    if verdicts:
        console.show("")
        tables.show(verdicts)
    elif trainer.setup.held_out is None:
        console.note(
            "nothing was held out, so there is no telling whether the model got better. See data.eval_fraction"
        )
    _show_comparison(comparison)
    if chosen is not None:
        which = f"step {chosen}" if chosen else "step 0, which is the model that the run started from"
        value = trainer.early_stopping.best["value"]
        console.show(f"best:   {which} ({trainer.config.eval.best} {value:.4g})")
    _show_places(trainer, store)


def _write_models(trainer: Trainer, store: RunStore, step: int, verdicts: list[dict[str, Any]]) -> None:
    checkpoint = store.checkpoints.path(step)
    licence = _licence(trainer.setup.origin.start(trainer.config.model))
    metrics = trainer.metrics if step == trainer.run.step else {}
    rows = len(trainer.run.data)
    earlier = [record["config"] for record in earlier_runs(trainer.config.model.name)]
    for name in trainer.learner.trained:
        with store.publishing(name) as folder:
            # transformers cannot load a classifier's head from beside an adapter.
            if name == "reward" and trainer.config.model.lora.rank:
                _merge_reward_model(trainer, checkpoint / name, folder)
            else:
                _copy_model(checkpoint, store.checkpoints.manifest(step), name, folder)
            own_verdicts = [] if name == "value" else verdicts  # they are not of the critic
            card = model_card(name, trainer.job.tree(), step, rows, metrics, own_verdicts, licence, earlier)
            (folder / CARD).write_text(card, "utf-8")


def _copy_model(checkpoint: Path, manifest: Iterable[str], name: str, folder: Path) -> None:
    """Copy the files that the checkpoint was saved with, and none that the user has added."""
    for file in manifest:
        if file.startswith(f"{name}/"):
            destination = folder / file.removeprefix(f"{name}/")
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint / file, destination)


def _merge_reward_model(trainer: Trainer, adapter: Path, folder: Path) -> None:
    scorer = trainer.learner.networks["reward"]
    settings = trainer.config.model
    setup = trainer.setup
    if not (settings.shard or quantization.method(scorer.model.config) or is_large(scorer.model)):
        merge_from_memory(scorer, folder)
        return
    merge(setup.start.other(str(adapter), "model.name"), folder)
    if setup.origin.start(settings).fingerprint() != setup.fingerprints["model.name"]:
        raise MinirlError(
            f"{settings.name} changed during the run, so the adapters cannot be merged into it. They are whole in "
            f"{adapter}: put the model back, and run the same command again"
        )


def _licence(source: ModelSource) -> dict[str, str]:
    """Return the licence that the model's card states, or else that of its adapters' base."""
    try:
        card = source.optional_file(CARD)
        stated = metadata_load(card) if card else None
        licence = {key: stated[key] for key in LICENCE_KEYS if stated and key in stated}
        if not licence and source.base:
            return _licence(source.base)
        return licence
    except (InputError, OSError, ValueError, yaml.YAMLError) as error:
        console.warn(f"the model card has no licence, since that of {source.name} cannot be read: {first_line(error)}")
        return {}


def _show_comparison(records: list[dict[str, Any]]) -> None:
    for record in records:
        prompt = transcript(record["prompt"]).strip()
        if len(prompt) >= _SHOWN_PROMPT:
            prompt = "..." + prompt[3 - _SHOWN_PROMPT :]
        console.show(f"\n{prompt}", "bold")
        for when, style in ("before", "dim"), ("after", ""):
            text = record[when].strip()
            if len(text) > _SHOWN_COMPLETION:
                text = f"{text[:_SHOWN_COMPLETION]}... [the report has the rest]"
            if when in record["cut"]:
                text += " [cut off]"
            indented = text.replace("\n", "\n" + " " * 10)
            console.show(f"  {when + ':':7} {indented}", style)
    if records:
        console.show("")


def _show_places(trainer: Trainer, store: RunStore) -> None:
    main_model = next(iter(trainer.learner.trained))
    console.show(f"report: {store.path / REPORT}")
    console.show(f"model:  {store.path / main_model}")


# Running a finished run again.


def show_if_finished(trainer: Trainer, evaluator: Evaluator, store: RunStore, state: dict[str, Any]) -> Metrics | None:
    """If the run has ended at the checkpoint with this `state`, say so and return its last metrics."""
    if not _is_finished(trainer, evaluator, store, state):
        return None
    verdicts = store.results(EVALUATION)
    if verdicts:
        tables.show(verdicts)
    console.show(
        f"Already finished, at step {state['step']}. Nothing was changed. To go on, raise train.steps, "
        "and for a new run choose another output_dir"
    )
    _show_places(trainer, store)
    return store.record["finished"].get("metrics", state["metrics"])


def _is_finished(trainer: Trainer, evaluator: Evaluator, store: RunStore, state: dict[str, Any]) -> bool:
    """Return whether all that the end of the run writes is there, and would come out the same."""
    record = store.record
    finished = record.get("finished")
    if not finished or "config" not in record or record.get("published") != state["step"]:
        return False
    written = [*trainer.learner.trained, *finished["files"]]
    if not all((store.path / name).exists() for name in written):
        return False

    fingerprints = evaluator.fingerprints()
    same_code = all(trainer.code.get(key) == digests for key, digests in record["code"].items())
    earlier = resume.saved_job(record["config"] | {"recipe": trainer.config.recipe})
    # A run that ran out of patience has ended before the last step that was planned.
    planned_steps = finished.get("steps", state["steps"])
    # A set is known by its rows, wherever they lie. An earlier format has only its settings.
    with_sets = "fingerprints" not in finished
    return (
        planned_steps == trainer.order.steps
        and same_code
        and finished.get("fingerprints", fingerprints) == fingerprints
        and not resume.held_out_changed(trainer, record.get("held_out", state["held_out"]))
        and _reporting_settings(earlier, with_sets) == _reporting_settings(trainer.job, with_sets)
    )


def _reporting_settings(job: Job, with_sets: bool) -> dict[str, Any]:
    """Return the settings that may change on a resume, and that the final results depend on."""
    tree = job.tree()
    sections = ["eval"]
    if not job.online:  # these then only evaluate, and so may change
        sections += ["rollout", "rewards"]
    settings: dict[str, Any] = {section: tree.get(section) for section in sections}
    del settings["eval"]["every"]
    if not with_sets:
        del settings["eval"]["sets"]
    # Files and objects are known by their contents, so they may have moved.
    paths = job.paths()

    def without_place(_: tuple[str, ...], value: Any) -> Any:
        is_object = isinstance(value, str) and value.startswith(plugins.OBJECT_PREFIX)
        if is_object:
            return value.rpartition(":")[2]
        return Path(value).name if value in paths else value

    return schema.map_leaves(settings, without_place)
