"""Logging to wandb, and to others through accelerate. Whatever goes wrong there, training goes on."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from minirl import console
from minirl.config import schema
from minirl.config.secrets import shareable
from minirl.config.settings import Config, WandbSettings
from minirl.errors import InputError, first_line


def check_names(config: Config) -> None:
    """Before anything is loaded."""
    if not config.trackers:
        return
    from accelerate import tracking

    for name in config.trackers:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise InputError(f"trackers: {name} is none of {', '.join(sorted(tracking.LOGGER_TYPE_TO_CLASS))}")
        if name not in map(str, tracking.get_available_trackers()):
            raise InputError(f"trackers: {name} is not installed. Run: pip install {name}")


class _Wandb:
    """Directly, since a run keeps one id through its resumes, and logs its samples."""

    def __init__(self, settings: WandbSettings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            mode=settings.mode,
            project=settings.project,
            entity=settings.entity,
            name=settings.name or folder.resolve().name,
            id=run_id,
            resume="allow" if settings.mode == "online" else None,
            dir=folder,
            config=config,
            reinit="create_new",
            # Its metadata would have the command line, where a key may be among the overrides.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )
        # wandb drops what is logged below its own step, as the steps after a resume can be.
        self._run.define_metric("*", step_metric="step")

    def log(self, line: dict[str, Any]) -> None:
        self._run.log(line)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        import wandb

        rows = [[json.dumps(v) if isinstance(v, list) else v for v in sample.values()] for sample in samples]
        self._run.log({"step": step, "samples": wandb.Table(columns=list(samples[0]), data=rows)})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


@contextlib.contextmanager
def _accelerate_state() -> Iterator[None]:
    """accelerate's trackers need its global state. One that outlived the call would bind the caller's Accelerator."""
    from accelerate import PartialState
    from accelerate.utils import patch_environment

    if PartialState._shared_state:
        yield
        return
    with patch_environment(LOCAL_RANK=-1, WORLD_SIZE=1):
        PartialState(cpu=True)
    try:
        yield
    finally:
        PartialState._reset_state()


class _Accelerated:
    def __init__(self, name: str, folder: Path, config: dict[str, Any], first_step: int) -> None:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        kind, run_name = LOGGER_TYPE_TO_CLASS[name], folder.resolve().name
        options: dict[str, Any] = {"logging_dir": str(folder / name)} if kind.requires_logging_directory else {}
        if name == "tensorboard":  # it names a run by its folder, and hides the steps that a resume repeats
            run_name, options = "", options | {"purge_step": first_step}
        flat = schema.flatten(config).items()
        with _accelerate_state():
            self._tracker = kind(run_name, **options)
            self._tracker.start()
            self._tracker.store_init_configuration(
                {key: value if isinstance(value, int | float | str) else json.dumps(value) for key, value in flat}
            )

    def log(self, line: dict[str, Any]) -> None:
        with _accelerate_state():
            self._tracker.log({name: value for name, value in line.items() if name != "step"}, step=line["step"])

    def close(self, *, failed: bool) -> None:
        with _accelerate_state():
            self._tracker.finish()


class Tracker:
    """All that a run logs to. `step` is the last that was logged before."""

    def __init__(self, config: Config, tree: dict[str, Any], folder: Path, run_id: str, step: int) -> None:
        self._open: dict[str, _Wandb | _Accelerated] = {}
        self._failed: set[str] = set()
        tree = shareable(tree)
        wandb = config.wandb
        if wandb.mode == "disabled" and "wandb" in config.trackers:
            wandb = replace(wandb, mode="online")
        if wandb.mode != "disabled":
            with self._guarded("wandb"):
                self._open["wandb"] = _Wandb(wandb, folder, run_id, tree)
        for name in sorted({*config.trackers} - {"wandb"}):
            with self._guarded(name):
                self._open[name] = _Accelerated(name, folder, tree, step + 1 if step else 0)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                console.warn(f"{name} failed ({first_line(error)}). Training goes on, and metrics.jsonl has everything")
            self._failed.add(name)

    def log(self, line: dict[str, Any]) -> None:
        for name, each in self._open.items():
            with self._guarded(name):
                each.log(line)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        if samples and isinstance(wandb := self._open.get("wandb"), _Wandb):
            with self._guarded("wandb"):
                wandb.log_samples(step, samples)

    def close(self, *, failed: bool) -> None:
        for name, each in self._open.items():
            with self._guarded(name):
                each.close(failed=failed)
