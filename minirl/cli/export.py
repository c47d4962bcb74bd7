"""`minirl export`: a run's model as a folder that needs neither minirl nor peft."""

import argparse
import shutil
from pathlib import Path

from minirl.core import console, files
from minirl.core.errors import InputError
from minirl.core.pins import Pins
from minirl.outputs.run_folder import trained_model


def main(args: argparse.Namespace) -> None:
    _export(args.run, args.destination, trust_remote_code=args.trust_remote_code)
    console.show(str(args.destination))


def _export(run: Path, destination: Path, *, trust_remote_code: bool) -> None:
    model, record = trained_model(run)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder")
    from minirl.models import build
    from minirl.models.pretrained import ModelSource

    source = ModelSource(str(model.resolve()), "RUN", trust_remote_code, pins=Pins.of(record))
    try:
        with files.write_folder(destination.resolve()) as folder:
            if source.base is None:
                shutil.copytree(model, folder, dirs_exist_ok=True)
                return
            start = ModelSource.start_of(record, trust_remote_code)
            build.merge(source, folder)
            if start.fingerprint() != record["identity"]["model.name"]:
                raise InputError(f"{start.name} has changed since the adapters were trained on it")
            if (model / "README.md").exists():
                shutil.copy(model / "README.md", folder)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}") from error
