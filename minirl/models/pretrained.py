"""From a model's name to its config, tokenizer and weights, with one clear message where that fails."""

import contextlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from minirl.core.errors import InputError, first_line
from minirl.core.files import digest, digest_file
from minirl.core.runtime import is_out_of_memory

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"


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
    """A model's name, and the config key that gave it."""

    name: str
    key: str
    trust_remote_code: bool = False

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
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.key}: {self.name} brings its own Python code. Set model.trust_remote_code=true to run it"
                ) from error
            raise InputError(f"{self.key}: cannot load {what} of {self.name}: {first_line(error)}") from error

    @property
    def folder(self) -> Path:
        """Where its files are. For a hub model, only those fetched so far."""
        from transformers.utils import cached_file

        path = Path(self.name).expanduser()
        if path.is_dir():
            if not (path / "config.json").exists() and not (path / ADAPTER_CONFIG).exists():
                inner = [str(path / part) for part in ("policy", "reward") if (path / part).is_dir()]
                hint = f". Did you mean {inner[0]}?" if inner else ""
                raise InputError(f"{self.key}: {self.name} holds no config.json, so it is not a model's folder{hint}")
            return path
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name) or self.name.startswith("runs/"):
            raise InputError(f"{self.key}: there is no folder {self.name}")
        failure = None
        for name in "config.json", ADAPTER_CONFIG:
            try:
                return Path(cached_file(self.name, name)).parent
            except Exception as error:
                failure = failure or error
        assert failure is not None
        raise InputError(
            f"{self.key}: {self.name} is not a folder here, and the hub did not give a model of that name "
            f"({first_line(failure)})"
        ) from failure

    @property
    def location(self) -> str:
        """The name as it holds from any working directory."""
        path = Path(self.name).expanduser()
        return str(path.resolve()) if path.is_dir() else self.name

    @property
    def base(self) -> "ModelSource | None":
        """If this is a LoRA adapter, the model that it adapts."""
        if not (path := self.folder / ADAPTER_CONFIG).exists():
            return None
        with self.reading("the adapter config"):
            name = json.loads(path.read_text("utf-8"))["base_model_name_or_path"]
        return ModelSource(name, f"{self.key} (the base of the adapter {self.name})", self.trust_remote_code)

    def config(self) -> Any:
        import transformers

        if base := self.base:
            return base.config()
        with self.reading("the config"):
            return transformers.AutoConfig.from_pretrained(self.location, trust_remote_code=self.trust_remote_code)

    def tokenizer(self) -> Any:
        import transformers

        if (base := self.base) and not (self.folder / "tokenizer_config.json").exists():
            return base.tokenizer()
        with self.reading("the tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.location, trust_remote_code=self.trust_remote_code
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without files, transformers makes an empty one
            raise InputError(f"{self.key}: {self.name} has no tokenizer files")
        return tokenizer

    def weights(
        self, auto_class: str, dtype: torch.dtype, device: torch.device, *, nf4: bool = False, **options: Any
    ) -> tuple[Any, set[str]]:
        """The base model in `eval()` mode, so with every dropout off, and the weights that its files lack."""
        import transformers

        if base := self.base:
            return base.weights(auto_class, dtype, device, nf4=nf4, **options)
        if nf4:
            require_bitsandbytes("model.quantize")
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        # transformers' loading threads crash when they convert weights on MPS.
        serial = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        with self.reading("the weights"), serial if device.type == "mps" else contextlib.nullcontext():
            model, report = getattr(transformers, auto_class).from_pretrained(
                self.location,
                dtype=dtype,
                device_map={"": device},
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                use_kernels=False,
                **options,
            )
        if getattr(model.config, "rescale_every", 0):  # RWKV would halve weights in place, and we would save them so
            model.config.rescale_every = 0
        for module in model.modules():
            # In eval() mode on such a CPU, bitsandbytes would repack its weights for a kernel that has no backward.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model.eval(), set(report["missing_keys"])

    def processor_files(self) -> list[Path]:
        """The files that a model with an image encoder needs beside its tokenizer."""
        from transformers.utils import cached_file

        if not hasattr(self.config(), "vision_config"):
            return []
        found = []
        for name in "preprocessor_config.json", "processor_config.json":
            with contextlib.suppress(OSError):  # a model has one or both
                found.append(cached_file(self.location, name))
        return [Path(path) for path in found if path]

    def fingerprint(self) -> str:
        """Changes with the config and the weights, and not with where they are. Call it once they are loaded."""
        folder, base = self.folder, self.base
        # Only what transformers reads: whether a repository's other files are here depends on who fetched it.
        main = next(folder / name for name in (_ADAPTER_WEIGHTS if base else _WEIGHTS) if (folder / name).exists())
        names = json.loads(main.read_bytes())["weight_map"].values() if main.suffix == ".json" else [main.name]
        files = [folder / name for name in sorted({*names, "head.safetensors"}) if (folder / name).exists()]
        own = [digest_file(path) for path in [folder / (ADAPTER_CONFIG if base else "config.json"), *files]]
        return digest(" ".join([*own, base.fingerprint() if base else ""]).encode())


def save_model(model: Any, state: dict[str, torch.Tensor], folder: Path) -> None:
    # transformers refuses to save generation settings that it loads without complaint, such as top_k without
    # do_sample. They are the user's, so they are written as they came.
    generation = getattr(model, "generation_config", None)
    if generation is None:
        model.save_pretrained(folder, state_dict=state)
        return
    model.generation_config = type(generation)()
    try:
        model.save_pretrained(folder, state_dict=state)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")


def context_length(config: Any) -> int | None:
    """The most positions that a model takes, if it has a limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    return limit - 2 if "roberta" in config.model_type else limit  # RoBERTa counts positions from 2


def import_bitsandbytes() -> Any:
    """The module, or None if it is not installed. Call this before importing peft, which imports it too.

    On some CPUs its import asks the hub for an inference kernel. minirl never runs that, and asks for nothing unbidden.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return None
    real = sys.modules.get("kernels")
    sys.modules["kernels"] = SimpleNamespace(get_kernel=lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None))  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if real is not None:
            sys.modules["kernels"] = real


def require_bitsandbytes(key: str) -> Any:
    if (module := import_bitsandbytes()) is None:
        raise InputError(f"{key} needs bitsandbytes: pip install bitsandbytes")
    return module
