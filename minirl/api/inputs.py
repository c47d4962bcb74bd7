"""Rows and models that are passed to `minirl.run` as objects.

They are saved in the run's folder, and the config is pointed at the files. From there on they are
read like any others, so such a run can be resumed, evaluated and exported without the objects.
"""

import base64
import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from minirl import files
from minirl.config.settings import Config
from minirl.errors import InputError, first_line
from minirl.files import RUN_FILE
from minirl.models.source import ModelSource, quiet_transformers
from minirl.pins import Pins

FOLDER = "inputs"

# The setting that each argument takes the place of.
_SETTINGS = {"data": "data.path", "eval_data": "data.eval_path", "model": "model.name"}
_ROW_ARGUMENTS = ("data", "eval_data")
# The settings that describe what was replaced, and so must not apply to its replacement.
_CLEARED: dict[str, dict[str, Any]] = {
    "data.path": {"data.subset": None, "data.split": None},
    "data.eval_path": {"data.eval_split": None, "data.eval_fraction": 0},
    "model.name": {"model.revision": None},
}


@dataclass(frozen=True)
class Inputs:
    """The arguments of `minirl.run` that may be objects. All but the tokenizer may be names too."""

    data: Any = None
    eval_data: Any = None
    model: Any = None
    tokenizer: Any = None

    def overrides(self, paths: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Return the (key, value) overrides that put the arguments into a config.

        `paths` has the files of the saved objects, by key. An object that is not saved yet gets a
        placeholder, so that the config can be loaded to learn where the run's folder is.
        """
        overrides = []
        for argument, key in _SETTINGS.items():
            given = getattr(self, argument)
            if key in paths:
                value = paths[key]
            elif given is None:
                continue
            else:
                value = FOLDER if _is_object(given) else given
            overrides.append((key, value))
            overrides += _CLEARED[key].items()
        return overrides

    @contextlib.contextmanager
    def saved(self, config: Config) -> Iterator[list[tuple[str, Any]]]:
        """Save the objects in the run's folder, and yield the overrides that lead to their files.

        If the run is then refused, all that is new is removed again.
        """
        run = Path(config.output_dir).expanduser().absolute()
        folder = run / FOLDER
        new_folders = [path for path in [folder, *folder.parents] if not path.exists()]
        old_inputs = set(folder.glob("*"))
        paths: dict[str, Path] = {}
        try:
            for argument in _ROW_ARGUMENTS:
                rows = getattr(self, argument)
                if _is_object(rows):
                    write = partial(_write_rows, rows, argument)
                    paths[_SETTINGS[argument]] = _store(folder, write)
            if _is_object(self.model) or self.tokenizer is not None:
                paths["model.name"] = _store(folder, partial(self._write_model, config))
            yield self.overrides(paths)
        except InputError as error:
            error.args = (_name_arguments(str(error), paths),)
            raise
        finally:
            _remove_unused(run, set(paths.values()) - old_inputs)
            with contextlib.suppress(OSError):  # the first that is not empty ends the loop
                for path in new_folders:
                    path.rmdir()

    def _write_model(self, config: Config, folder: Path) -> Path:
        """Write the model and the tokenizer to a new folder in `folder`, and return that.

        One of the two is an object. The other may have to be read from where the model came from.
        """
        self._check_model_and_tokenizer()
        is_object = _is_object(self.model)
        origin = self.model.name_or_path if is_object else config.model.name
        if self.tokenizer is None and not origin:
            raise InputError("the model was not loaded from anywhere, so pass its tokenizer too")
        if is_object:
            source = ModelSource(origin, "tokenizer", config.model.trust_remote_code)
        else:
            source = ModelSource.start(config.model, Pins())

        name = re.sub(r"[^A-Za-z0-9-]", "-", Path(origin).name) or "model"
        path = folder / name
        with quiet_transformers():
            if is_object:
                self.model.save_pretrained(path)
            else:
                _copy_model(source, path)
            tokenizer = source.tokenizer() if self.tokenizer is None else self.tokenizer
            tokenizer.save_pretrained(path)
        return path

    def _check_model_and_tokenizer(self) -> None:
        is_plain = hasattr(self.model, "save_pretrained") and not hasattr(self.model, "peft_config")
        if _is_object(self.model) and not is_plain:
            raise InputError(
                "model must be a transformers model without adapters, "
                f"and this is a {type(self.model).__name__}. "
                "Merge adapters with merge_and_unload(); model.lora.rank makes new ones"
            )
        if self.tokenizer is not None and not hasattr(self.tokenizer, "convert_ids_to_tokens"):
            kind = type(self.tokenizer).__name__
            raise InputError(f"tokenizer must be a transformers tokenizer, and this is a {kind}")


def _is_object(given: Any) -> bool:
    """Return whether an argument was given, and as the thing itself and not as its name or path."""
    return given is not None and not isinstance(given, str | PathLike)


def _name_arguments(message: str, paths: Mapping[str, Path]) -> str:
    """Return an error's message with the rows' files, which the user never saw, as arguments."""
    for argument in _ROW_ARGUMENTS:
        path = paths.get(_SETTINGS[argument])
        if path is not None:
            message = message.replace(str(path), f"the rows given as {argument}")
    return message


def _remove_unused(run: Path, paths: Iterable[Path]) -> None:
    """Delete those of `paths` that the run's record does not name, as it does once it has begun."""
    record_file = run / RUN_FILE
    record = record_file.read_bytes() if record_file.is_file() else b""
    for path in paths:
        if path.name.encode() in record:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _store(folder: Path, write: Callable[[Path], Path]) -> Path:
    """Move into `folder` what `write` makes in a scratch folder, and return its path.

    The name follows from the contents, so that nothing that a run has read is ever overwritten.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(suffix=".partial", prefix=".", dir=folder) as scratch:
            written = write(Path(scratch))
            path = folder / f"{written.stem}-{_digest(written)}{written.suffix}"
            if not path.exists():
                files.settle(written)
                written.replace(path)
            return path
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {folder}: {first_line(error)}") from error


def _digest(path: Path) -> str:
    """Return a short hash of a file, or of all the files in a folder."""
    parts = sorted(part for part in [path, *path.rglob("*")] if part.is_file())
    digests = "".join(files.digest_file(part) for part in parts)
    return files.digest(digests.encode())[:12]


def _copy_model(source: ModelSource, path: Path) -> None:
    """Copy a named model's files, other than its tokenizer's, without loading it."""
    if source.base:
        problem = f"{source.name} holds adapters, and cannot be given another tokenizer"
        raise InputError(f"{problem}. Export it first")
    path.mkdir()
    folder = source.folder
    model_files = [*source.weight_files(), *folder.glob("*.index.json"), *folder.glob("*.py")]
    model_files.append(folder / "config.json")
    generation_config = source.optional_file("generation_config.json")
    if generation_config:
        model_files.append(generation_config)
    for file in model_files:
        shutil.copyfile(file, path / file.name)


def _write_rows(rows: Any, argument: str, folder: Path) -> Path:
    """Write a `Dataset` as Parquet, or any other rows as JSON lines, and return the file."""
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        kind = type(rows).__name__
        message = f"{argument} must be a Dataset or a list of rows, and this is a {kind}"
        if kind.endswith("DatasetDict"):
            message += f". Choose a split, as in {argument}=dataset['train']"
        raise InputError(message)

    if hasattr(rows, "to_parquet"):
        path = folder / f"{argument}.parquet"
        rows.to_parquet(path)
    else:
        path = folder / f"{argument}.jsonl"
        lines = (_json_line(row, f"{argument}[{index}]") for index, row in enumerate(rows))
        files.write_text(path, lines)
    return path


def _json_line(row: Any, where: str) -> str:
    """Return `row` as a line of JSON. `where` names it in an error."""
    if not isinstance(row, Mapping):
        wanted = "a dict of columns, as {'prompt': ...}"
        raise InputError(f"{where} must be {wanted}, and it is a {type(row).__name__}")
    try:
        return json.dumps(dict(row), default=_to_json) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be saved with the run: {first_line(error)}") from error


def _to_json(value: Any) -> Any:
    """Return a tensor, an array, a NumPy number, a path or an image in a form that `json` can write."""
    if isinstance(value, PathLike):
        return str(Path(value).absolute())
    if isinstance(value, bytes) or hasattr(value, "getexif"):
        from minirl.vision.pictures import to_bytes

        return f"data:image/*;base64,{base64.b64encode(to_bytes(value)).decode()}"
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot")
