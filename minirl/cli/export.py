"""`minirl export`: a run's model as a standalone folder, checked by loading it again."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from minirl import console, files
from minirl.errors import InputError
from minirl.export import modelfile, proof, upload
from minirl.export.folder import write
from minirl.models.source import ModelSource
from minirl.pins import Pins
from minirl.runs.former_models import source_class
from minirl.runs.trained_model import start_of, trained_model


def main(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as reading:
        _export(args, *trained_model(args.run, reading))


def _export(args: argparse.Namespace, model: Path, record: dict[str, Any]) -> None:
    destination = args.destination
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder")
    if any(destination.resolve().is_relative_to(each.resolve()) for each in (model, args.run / model.name)):
        raise InputError(f"{destination} is inside the model that is to be exported")
    if args.push is not None:
        upload.check_name(args.push)
    elif args.public:
        raise InputError("--public needs --push")
    pins = Pins.of(record)
    source = source_class(pins)(str(model.resolve()), "RUN", args.trust_remote_code, pins=pins)
    start: ModelSource | None = None
    try:
        start = start_of(record, args.trust_remote_code, args.base)
    except InputError as error:
        if source.adapter_config or args.base:
            raise
        console.warn(f"the export lacks its base's own files, such as its licence. {error}")
    source = source.on(start) if start and source.adapter_config else source
    settings = record["config"]
    options = settings["data"].get("chat_template_kwargs", {})
    try:
        with files.write_folder(destination.resolve()) as folder:
            write(source, start, options, folder, args.dtype)
            found = proof.prove(source, settings["model"], options, folder, rounded=args.dtype in ("bf16", "fp16"))
            if model.name == "policy" and modelfile.write(tokenizer := source.tokenizer(), record, folder):
                found += modelfile.advice(tokenizer, destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}") from error
    console.show("\n".join([*found, str(destination)]))
    if args.push:
        console.show(upload.push(destination, args.push, public=args.public))
