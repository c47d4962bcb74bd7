"""Rows and models that are passed as objects. They are saved in the run's folder, and then read like any others."""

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


@dataclass(frozen=True)
class Inputs:
    data: Any = None
    eval_data: Any = None
    model: Any = None
    tokenizer: Any = None

    def overrides(self, paths: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The settings that the objects take the place of. Where `paths` lacks one, it is a stand-in."""
        replaced: dict[str, tuple[Any, dict[str, Any]]] = {
            "data.path": (self.data, {"data.subset": None, "data.split": None}),
            "data.eval_path": (self.eval_data, {"data.eval_split": None, "data.eval_fraction": 0}),
            "model.name": (self.model, {"model.revision": None}),
        }
        pairs = []
        for key, (given, also) in replaced.items():
            if given is not None or key in paths:
                pairs += [(key, paths.get(key, given if _is_name(given) else FOLDER)), *also.items()]
        return pairs

    @contextlib.contextmanager
    def saved(self, config: Config) -> Iterator[list[tuple[str, Any]]]:
        """Gives the overrides that lead to the files. If the run is then refused, what is new is removed again."""
        run = Path(config.output_dir).expanduser().absolute()
        home, paths = run / FOLDER, {}
        made, old = [path for path in [home, *home.parents] if not path.exists()], set(home.glob("*"))
        try:
            for key, name, rows in ("data.path", "data", self.data), ("data.eval_path", "eval_data", self.eval_data):
                if rows is not None and not _is_name(rows):
                    paths[key] = _store(home, partial(_write_rows, rows, name))
            if self.tokenizer is not None or not (self.model is None or _is_name(self.model)):
                paths["model.name"] = _store(home, partial(self._write_model, config))
            yield self.overrides(paths)
        except InputError as error:
            message = str(error)
            for key, name in ("data.path", "data"), ("data.eval_path", "eval_data"):
                message = message.replace(str(paths[key]), f"the rows given as {name}") if key in paths else message
            error.args = (message,)
            raise
        finally:
            record = (run / RUN_FILE).read_bytes() if (run / RUN_FILE).is_file() else b""
            for path in {path for path in paths.values() if path.name.encode() not in record} - old:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()

    def _write_model(self, config: Config, folder: Path) -> Path:
        model, tokenizer, named = self.model, self.tokenizer, self.model is None or _is_name(self.model)
        if not named and (hasattr(model, "peft_config") or not hasattr(model, "save_pretrained")):
            raise InputError(
                f"model must be a transformers model without adapters, and this is a {type(model).__name__}. "
                "Merge adapters with merge_and_unload(); model.lora.rank makes new ones"
            )
        if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise InputError(f"tokenizer must be a transformers tokenizer, and this is a {type(tokenizer).__name__}")
        origin = config.model.name if named else model.name_or_path
        if tokenizer is None and not origin:
            raise InputError("the model was not loaded from anywhere, so pass its tokenizer too")
        source = (
            ModelSource.start(config.model, Pins())
            if named
            else ModelSource(origin, "tokenizer", config.model.trust_remote_code)
        )
        path = folder / (re.sub(r"[^A-Za-z0-9-]", "-", Path(origin).name) or "model")
        with quiet_transformers():
            _copy_model(source, path) if named else model.save_pretrained(path)
            (source.tokenizer() if tokenizer is None else tokenizer).save_pretrained(path)
        return path


def _is_name(given: Any) -> bool:
    return isinstance(given, str | PathLike)


def _copy_model(source: ModelSource, path: Path) -> None:
    if source.base:
        raise InputError(f"{source.name} holds adapters, and cannot be given another tokenizer. Export it first")
    path.mkdir()
    folder = source.folder
    for file in *source.weight_files(), *folder.glob("*.index.json"), *folder.glob("*.py"), folder / "config.json":
        shutil.copyfile(file, path / file.name)
    if generation := source.companion("generation_config.json"):
        shutil.copyfile(generation, path / generation.name)


def _write_rows(rows: Any, name: str, folder: Path) -> Path:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        hint = f". Choose a split, as in {name}=dataset['train']" * (type(rows).__name__.endswith("DatasetDict"))
        raise InputError(f"{name} must be a Dataset or a list of rows, and this is a {type(rows).__name__}{hint}")
    if hasattr(rows, "to_parquet"):
        rows.to_parquet(folder / f"{name}.parquet")
        return folder / f"{name}.parquet"
    files.write_text(folder / f"{name}.jsonl", (_line(row, f"{name}[{n}]") for n, row in enumerate(rows)))
    return folder / f"{name}.jsonl"


def _line(row: Any, where: str) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot")

    if not isinstance(row, Mapping):
        raise InputError(f"{where} must be a dict of columns, as {{'prompt': ...}}, and it is a {type(row).__name__}")
    try:
        return json.dumps(dict(row), default=plain) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be saved with the run: {first_line(error)}") from error


def _store(home: Path, write: Callable[[Path], Path]) -> Path:
    """Under a name that follows from the contents, so that nothing that a run has read is ever overwritten."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", home) as scratch:
            written = write(Path(scratch))
            parts = sorted(filter(Path.is_file, [written, *written.rglob("*")]))
            digest = files.digest("".join(map(files.digest_file, parts)).encode())[:12]
            if not (path := home / f"{written.stem}-{digest}{written.suffix}").exists():
                files.settle(written)
                written.replace(path)
            return path
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {home}: {first_line(error)}") from error
