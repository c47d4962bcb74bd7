"""`minirl export`: a run's model as a standalone folder, checked by loading it again."""

import argparse
import shlex

from minirl.core import console, files
from minirl.core.errors import InputError
from minirl.core.pins import Pins
from minirl.export import modelfile, proof, standalone_folder, upload
from minirl.models.pretrained import ModelSource
from minirl.outputs.run_folder import trained_model


def main(args: argparse.Namespace) -> None:
    (model, record), destination = trained_model(args.run), args.destination
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder")
    if destination.resolve().is_relative_to(model.resolve()):
        raise InputError(f"{destination} is inside the model that is to be exported")
    if args.push is not None:
        upload.check_name(args.push)
    elif args.public:
        raise InputError("--public needs --push")
    source = ModelSource(str(model.resolve()), "RUN", args.trust_remote_code, pins=Pins.of(record))
    start = ModelSource.start_of(record, args.trust_remote_code)
    try:
        with files.write_folder(destination.resolve()) as folder:
            standalone_folder.write(source, start, record, folder, args.dtype)
            found = proof.prove(source, record["config"]["model"], folder, rounded=args.dtype in ("bf16", "fp16"))
            if model.name == "policy" and modelfile.write(source.tokenizer(), record, folder):
                found.append(f"for Ollama: ollama create NAME -f {shlex.quote(str(destination / 'Modelfile'))}")
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}") from error
    console.show("\n".join([*found, str(destination)]))
    if args.push:
        console.show(upload.push(destination, args.push, public=args.public))
