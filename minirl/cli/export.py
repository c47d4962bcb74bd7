"""`minirl export`: a run's model as a standalone folder, checked by loading it again."""

import argparse
import contextlib
from pathlib import Path

from minirl import console, files
from minirl.errors import InputError
from minirl.export import modelfile, proof, upload
from minirl.export.folder import write
from minirl.models.load import fitting_in_memory
from minirl.runs.record import Record
from minirl.runs.store import origin_of
from minirl.runs.trained_model import start_of, trained_model


def main(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as reading:
        model, record = trained_model(args.run, reading)
        _check_arguments(args, model)
        findings = _export(args, model, record)
    console.show("\n".join([*findings, str(args.destination)]))
    if args.push:
        console.show(upload.push(args.destination, args.push, public=args.public))


def _check_arguments(args: argparse.Namespace, model: Path) -> None:
    destination = args.destination
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder")
    for folder in model, args.run / model.name:
        if destination.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{destination} is inside the model that is to be exported")
    if args.push is not None:
        upload.check_name(args.push)
    elif args.public:
        raise InputError("--public needs --push")


def _export(args: argparse.Namespace, model: Path, record: Record) -> list[str]:
    """Write the export, and return the lines that say how it compares and how to use it."""
    source = origin_of(record).source(str(model.resolve()), "RUN", args.trust_remote_code)
    start = None
    try:
        start = start_of(record, args.trust_remote_code, args.base)
    except InputError as error:
        if source.adapter_config or args.base:
            raise
        console.warn(f"the export lacks its base's own files, such as its licence. {error}")
    if start and source.adapter_config:
        source = source.on(start)

    settings = record["config"]
    options = settings["data"].get("chat_template_kwargs", {})
    is_rounded = args.dtype in ("bf16", "fp16")
    try:
        with files.write_folder(args.destination.resolve()) as folder:
            write(source, start, options, folder, args.dtype)
            with fitting_in_memory(source, folder):
                findings = proof.prove(source, settings["model"], options, folder, rounded=is_rounded)
                if record.get("images") and model.name == "policy":
                    is_exact = not is_rounded and settings["model"]["quantize"] == "none"
                    findings.append(proof.prove_images(source, settings, folder, is_exact=is_exact))
            tokenizer = source.tokenizer()
            if model.name == "policy" and modelfile.write(tokenizer, record, folder):
                findings += modelfile.advice(tokenizer, args.destination)
    except OSError as error:
        raise InputError(f"cannot write {args.destination}: {error}") from error
    return findings
