"""Logging to wandb. Whatever goes wrong there, training goes on."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minirl.config.settings import WandbSettings
from minirl.core import console
from minirl.core.errors import first_line


class Tracker:
    def __init__(self, settings: WandbSettings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        self._run: Any = None
        self._failed = False
        if settings.mode == "disabled":
            return
        with self._guarded():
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
                settings=wandb.Settings(console="off", quiet=True),
            )
            # wandb drops what is logged below its own step, as the steps after a resume can be.
            self._run.define_metric("*", step_metric="step")

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                console.warn(f"wandb failed ({first_line(error)}). Training goes on, and metrics.jsonl has everything")
            self._failed = True

    def log(self, line: dict[str, Any]) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.log(line)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        if self._run is not None and samples:
            with self._guarded():
                import wandb

                rows = [[json.dumps(v) if isinstance(v, list) else v for v in sample.values()] for sample in samples]
                self._run.log({"step": step, "samples": wandb.Table(columns=list(samples[0]), data=rows)})

    def close(self, *, failed: bool) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.finish(exit_code=int(failed))
