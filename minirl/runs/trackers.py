"""Logging to experiment trackers: to wandb directly, and to the others through accelerate.

metrics.jsonl has everything that they get, so whatever goes wrong in one, training goes on.
"""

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
    """Refuse a tracker that is unknown or not installed, before anything slow is loaded."""
    if not config.trackers:
        return
    from accelerate import tracking

    known = sorted(tracking.LOGGER_TYPE_TO_CLASS)
    installed = [str(name) for name in tracking.get_available_trackers()]
    for name in config.trackers:
        if name not in known:
            raise InputError(f"trackers: {name} is none of {', '.join(known)}")
        if name not in installed:
            raise InputError(f"trackers: {name} is not installed. Run: pip install {name}")


class Tracker:
    """All the trackers that a run logs to, as one that never raises.

    `tree` is the config as a mapping, and `step` the last step that was logged before.
    """

    def __init__(self, config: Config, tree: dict[str, Any], folder: Path, run_id: str, step: int) -> None:
        self._backends: dict[str, _WandbBackend | _AccelerateBackend] = {}
        self._failed: set[str] = set()
        tree = shareable(tree)

        settings = config.wandb
        if settings.mode == "disabled" and "wandb" in config.trackers:
            settings = replace(settings, mode="online")
        if settings.mode != "disabled":
            with self._warn_on_failure("wandb"):
                self._backends["wandb"] = _WandbBackend(settings, folder, run_id, tree)

        first_step = step + 1 if step else 0  # a new run begins with its evaluation at step 0
        for name in sorted(set(config.trackers) - {"wandb"}):
            with self._warn_on_failure(name):
                self._backends[name] = _AccelerateBackend(name, folder, tree, first_step)

    def log(self, line: dict[str, Any]) -> None:
        """Log a line of metrics.jsonl."""
        for name, backend in self._backends.items():
            with self._warn_on_failure(name):
                backend.log(line)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Log a table of samples, which only wandb takes."""
        backend = self._backends.get("wandb")
        if samples and isinstance(backend, _WandbBackend):
            with self._warn_on_failure("wandb"):
                backend.log_samples(step, samples)

    def close(self, *, failed: bool) -> None:
        """End the run in every tracker. `failed` says whether training did."""
        for name, backend in self._backends.items():
            with self._warn_on_failure(name):
                backend.close(failed=failed)

    @contextlib.contextmanager
    def _warn_on_failure(self, name: str) -> Iterator[None]:
        """Turn a tracker's first error into a warning, and ignore its later ones."""
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                failure = f"{name} failed ({first_line(error)})"
                console.warn(f"{failure}. Training goes on, and metrics.jsonl has everything")


class _WandbBackend:
    """wandb used directly, since a run keeps one id through its resumes and logs its samples."""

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
        # wandb drops what is logged below its own step, as the steps after a resume can be. So our
        # step is logged as a metric, against which the others are drawn.
        self._run.define_metric("*", step_metric="step")

    def log(self, line: dict[str, Any]) -> None:
        self._run.log(line)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        import wandb

        rows = []
        for sample in samples:
            cells = sample.values()
            rows.append([json.dumps(_without_images(cell)) if isinstance(cell, list) else cell for cell in cells])
        table = wandb.Table(columns=list(samples[0]), data=rows)
        self._run.log({"step": step, "samples": table})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _AccelerateBackend:
    """One of accelerate's trackers, such as TensorBoard or MLflow."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], first_step: int) -> None:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        tracker_class = LOGGER_TYPE_TO_CLASS[name]
        run_name = folder.resolve().name
        options: dict[str, Any] = {}
        if tracker_class.requires_logging_directory:
            options["logging_dir"] = str(folder / name)
        if name == "tensorboard":
            run_name = ""  # it names a run by its folder
            options["purge_step"] = first_step  # which hides the steps that a resume repeats

        scalars = {
            key: value if isinstance(value, int | float | str) else json.dumps(value)
            for key, value in schema.flatten(config).items()
        }
        with _accelerate_state():
            self._tracker = tracker_class(run_name, **options)
            self._tracker.start()
            self._tracker.store_init_configuration(scalars)

    def log(self, line: dict[str, Any]) -> None:
        metrics = {name: value for name, value in line.items() if name != "step"}
        with _accelerate_state():
            self._tracker.log(metrics, step=line["step"])

    def close(self, *, failed: bool) -> None:
        with _accelerate_state():
            self._tracker.finish()


@contextlib.contextmanager
def _accelerate_state() -> Iterator[None]:
    """Provide the global state that accelerate's trackers need, for one call.

    A state that outlived the call would bind an `Accelerator` that the caller makes later.
    """
    from accelerate import PartialState
    from accelerate.utils import patch_environment

    if PartialState._shared_state:  # the caller has one already
        yield
        return
    with patch_environment(LOCAL_RANK=-1, WORLD_SIZE=1):  # so that it joins no process group
        PartialState(cpu=True)
    try:
        yield
    finally:
        PartialState._reset_state()


def _without_images(items: list[Any]) -> list[Any]:
    """Return a list whose messages lack their images' paths and thumbnails, which stay on this machine."""
    kept = []
    for item in items:
        if isinstance(item, dict):
            item = {key: value for key, value in item.items() if key != "images"}
        kept.append(item)
    return kept
