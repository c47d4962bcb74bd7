"""From a model's name to its config, tokenizer and weights, with one clear message where that fails."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from minirl import hub
from minirl.config.overrides import literal
from minirl.config.settings import ModelSettings
from minirl.errors import InputError
from minirl.files import RUN_FILE, digest, digest_file, run_of
from minirl.models import quantization
from minirl.pins import Pins
from minirl.runtime import is_out_of_memory

ADAPTER_CONFIG, GENERATION_CONFIG, HEAD = "adapter_config.json", "generation_config.json", "head.safetensors"
BASE_NOTE = "base_model.json"  # beside an adapter: the fingerprint of its base, and where that lies seen from its run
_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_TOKENIZER = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its load reports and bars: what matters in them is checked here, and said in our words."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def without_hub_kernels() -> contextlib.AbstractContextManager:
    """Some models and quantisers fetch code from the hub as they are built, whatever `use_kernels` says."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"it needs the kernel {name} from the hub, and minirl fetches no code")

    return mock.patch("transformers.integrations.hub_kernels.get_kernel", refuse)


@dataclass(frozen=True)
class ModelSource:
    """A model's name, and the config key that gave it. All its files on the hub come from one commit."""

    name: str
    key: str
    trust_remote_code: bool = False
    revision: str | None = None
    pins: Pins = field(default_factory=Pins, compare=False)
    base_name: str | None = None  # for an adapter: where its base is, in place of what its config says
    _fetched: dict[str, Path | None] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def start(cls, settings: ModelSettings, pins: Pins) -> "ModelSource":
        return cls(settings.name, "model.name", settings.trust_remote_code, settings.revision, pins)

    @classmethod
    def start_of(cls, record: dict[str, Any], trust_remote_code: bool, moved_to: str | None = None) -> "ModelSource":
        """Return the model that a saved run started from. Other weights are refused."""
        model, pins = record["config"]["model"], Pins.of(record)
        if moved_to is None:
            named = cls(literal(model["name"]), "the run's model.name", trust_remote_code, model.get("revision"), pins)
        else:
            named = cls(moved_to, "--base", trust_remote_code, pins=pins)
        if f"{named.name}@{named.revision or 'main'}" in pins.commits and not os.path.isdir(named.name):  # noqa: PTH112
            return named  # a commit cannot change
        if found := named.having(record["identity"]["model.name"]):
            return found
        try:
            cause = f"{named.key}: {named.location} has changed since the run started from it"
        except InputError as error:
            cause = str(error)
        raise InputError(f"{cause}. Say where the starting model is now with --base PATH")

    def renamed(self) -> list[Path]:
        """Return the folders that had this name, until a run published a later model under it."""
        path = Path(self.name).expanduser()
        return sorted(path.parent.glob(f"{path.name}-earlier-*")) if path.name in ("policy", "reward", "value") else []

    def having(self, fingerprint: str) -> "ModelSource | None":
        """Return this model, or one that had its name before, if it has the weights with this fingerprint."""
        for source in self, *(replace(self, name=str(path)) for path in self.renamed()):
            with contextlib.suppress(InputError):
                if source.fingerprint() == fingerprint:
                    return source
        return None

    def on(self, start: "ModelSource") -> "ModelSource":
        """Return this adapter on the base of the model that its run started from, wherever that is by now."""
        base = start.base or start
        return self if base.on_hub else replace(self, base_name=base.name)

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            with quiet_transformers(), without_hub_kernels():
                yield
        except InputError:
            raise
        except Exception as error:  # the hub, safetensors and transformers each raise kinds of their own
            if is_out_of_memory(error):
                raise
            if "contains custom code" in str(error):
                raise InputError(
                    f"{self.key}: {self.name} brings its own Python code. To run it, set model.trust_remote_code=true "
                    "or pass --trust-remote-code"
                ) from error
            raise InputError(f"{self.key}: cannot load {what} of {self.name}: {hub.cause(error)}") from error

    @cached_property
    def on_hub(self) -> bool:
        if Path(self.name).expanduser().is_dir():
            if self.revision is not None:
                raise InputError(f"model.revision is for a model on the hub, and {self.name} is a folder")
            return False
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name) or self.name.startswith("runs/"):
            raise InputError(f"{self.key}: there is no folder {self.name}")
        return True

    def file(self, name: str) -> Path | None:
        """One of its files, fetched if need be. transformers would take a refusal by the hub for a missing file."""
        if not self.on_hub:
            return path if (path := Path(self.name).expanduser() / name).exists() else None
        if name not in self._fetched:
            try:
                self._fetched[name] = hub.fetch(self.name, name, self.revision, self.pins)
            except Exception as error:  # the network's errors have no common base
                what = f"{self.name} at {self.revision}" if self.revision else self.name
                raise InputError(
                    f"{self.key}: {what} is not a folder here, and its {name} cannot be fetched: {hub.cause(error)}"
                ) from error
        return self._fetched[name]

    def companion(self, name: str) -> Path | None:
        """A file that format 1 read only if it was in the cache already. The runs that began then keep to that."""
        if self.pins.format_1:
            return path if (path := self.folder / name).exists() else None
        return self.file(name)

    @cached_property
    def folder(self) -> Path:
        """Where its files are. For a hub model, only those fetched so far."""
        with contextlib.suppress(InputError):  # without a network, the cache does not know that an adapter has none
            if found := self.file("config.json"):
                return found.parent
        with contextlib.suppress(InputError):
            if found := self.file(ADAPTER_CONFIG):
                return found.parent
        self.file("config.json")
        if self.on_hub:
            raise InputError(f"{self.key}: {self.name} is not a folder here, and the hub has no config.json for it")
        inner = [str(path) for part in ("policy", "reward") if (path := self.file(part))]
        hint = f". Did you mean {inner[0]}?" if inner else ""
        raise InputError(f"{self.key}: {self.name} holds no config.json, so it is not a model's folder{hint}")

    @property
    def location(self) -> str:
        """The name as it holds from any working directory."""
        return self.name if self.on_hub else str(self.folder.resolve())

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.on_hub else None

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        """Empty unless this is a LoRA adapter."""
        with self.reading("the adapter config"):
            path = self.file(ADAPTER_CONFIG) if self.folder else None
            return json.loads(path.read_bytes()) if path else {}

    @cached_property
    def base(self) -> "ModelSource | None":
        """If this is a LoRA adapter, the model that it adapts."""
        if not (config := self.adapter_config):
            return None
        if not isinstance(name := config.get("base_model_name_or_path"), str):
            raise InputError(f"{self.key}: the adapter {self.name} has no base_model_name_or_path in its config")
        name, note = self.base_name or name, self._base_note()
        revision = None if Path(name).expanduser().is_dir() else config.get("revision")
        key = f"{self.key} (the base of the adapter {self.name})"
        base = ModelSource(name, key, self.trust_remote_code, revision, self.pins)
        if not note or (revision and not self.base_name):
            return base
        run = None if self.base_name else run_of(self.folder)
        beside = [replace(base, name=os.path.normpath(run / note["path"]))] if run and "path" in note else []
        if found := next(filter(None, (each.having(note["fingerprint"]) for each in [*beside, base])), None):
            return found
        raise InputError(f"{key}: {base.location} has changed since the adapter was trained on it")

    def _base_note(self) -> dict[str, str]:
        """Before format 3 an adapter had none, and only its run knows the fingerprint."""
        if self.on_hub:
            return {}
        if path := self.file(BASE_NOTE):
            with self.reading(BASE_NOTE):
                return dict(json.loads(path.read_bytes()))
        with contextlib.suppress(LookupError, TypeError, ValueError):
            record = json.loads((run_of(self.folder) / RUN_FILE).read_bytes())  # type: ignore[operator]
            if literal(record["config"]["model"]["name"]) == self.adapter_config["base_model_name_or_path"]:
                return {"fingerprint": record["identity"]["model.name"]}
        return {}

    def _load(self, what: str, loader: Any, **options: Any) -> Any:
        with self.reading(what):
            return loader.from_pretrained(
                self.location, revision=self.commit, trust_remote_code=self.trust_remote_code, **options
            )

    def config(self) -> Any:
        import transformers

        return self.base.config() if self.base else self._load("the config", transformers.AutoConfig)

    def tokenizer(self) -> Any:
        import transformers

        if self.base and not self.companion(_TOKENIZER[0]):
            return self.base.tokenizer()
        for name in _TOKENIZER:
            self.file(name)
        # Offline, transformers 5.17 takes the config that an adapter lacks for a failed download.
        options = {"config": transformers.PreTrainedConfig()} if self.base and not self.file("config.json") else {}
        tokenizer = self._load("the tokenizer", transformers.AutoTokenizer, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without files, transformers makes an empty one
            raise InputError(f"{self.key}: {self.name} has no tokenizer files")
        if not tokenizer.chat_template and not self.pins.format_1 and (path := self.file("chat_template.json")):
            with self.reading("the chat template"):  # an image-text model may keep it with its processor
                tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return tokenizer

    def weight_files(self) -> list[Path]:
        """Only those that transformers reads: whether a repository's others are here depends on who fetched it."""
        names = _ADAPTER_WEIGHTS if self.base else _WEIGHTS
        if (main := next(filter(None, map(self.file, names)), None)) is None:
            raise InputError(f"{self.key}: {self.name} has no weights: there is no {names[0]}")
        with self.reading("the weights"):
            parts = json.loads(main.read_bytes())["weight_map"].values() if main.suffix == ".json" else [main.name]
        return [main.parent / name for name in sorted(set(parts))]

    def weights(
        self, auto_class: str, dtype: torch.dtype, device: torch.device, *, nf4: bool = False, **options: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The base model in `eval()` mode, so with every dropout off, and transformers' report on loading it."""
        import transformers

        if base := self.base:
            return base.weights(auto_class, dtype, device, nf4=nf4, **options)
        self.weight_files()
        self.file(GENERATION_CONFIG)
        options |= quantization.loading_options(self.config(), dtype, nf4=nf4)
        options |= {"dtype": dtype, "device_map": {"": device}, "output_loading_info": True, "use_kernels": False}
        # transformers' loading threads crash when they convert weights on MPS.
        serial = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        with serial if device.type == "mps" else contextlib.nullcontext():
            model, report = self._load("the weights", getattr(transformers, auto_class), **options)
        if getattr(model.config, "rescale_every", 0):  # RWKV would halve weights in place, and we would save them so
            model.config.rescale_every = 0
        quantization.prepare(model, dtype, quantization.method(self.config()))
        if device.type == "cpu":  # they may still be mapped from their files, which anyone can overwrite
            for tensor in chain(model.parameters(), model.buffers(), quantization.scales(model)):
                tensor.data = tensor.data.clone()
        return model.eval(), report

    def fingerprint(self) -> str:
        """Changes with the config and the weights, and not with where they are. Call it once they are loaded."""
        files = sorted(filter(None, [*self.weight_files(), self.companion(HEAD)]))
        own = list(map(_digest, [self.folder / (ADAPTER_CONFIG if self.base else "config.json"), *files]))
        return digest(" ".join([*own, self.base.fingerprint() if self.base else ""]).encode())


def _digest(path: Path) -> str:
    """Weights are read once for this, however many times they are compared."""
    status = path.stat()
    large = status.st_size > 2**26  # a smaller file can be written twice within one tick of the clock
    return (
        _remembered_digest(path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)
        if large
        else digest_file(path)
    )


@lru_cache(maxsize=256)
def _remembered_digest(path: Path, *version: int) -> str:
    return digest_file(path)


def context_length(config: Any) -> int | None:
    """The most positions that a model takes, if it has a limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    return limit - 2 if "roberta" in config.model_type else limit  # RoBERTa counts positions from 2
