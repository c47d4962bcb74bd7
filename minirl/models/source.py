"""From a model's name to its files, config, tokenizer and weights, with clear errors on the way."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from safetensors.torch import load_file

from minirl import hub
from minirl.allocation import is_out_of_memory
from minirl.config.overrides import literal
from minirl.config.settings import ModelSettings
from minirl.errors import InputError
from minirl.files import RUN_FILE, digest, digest_file, run_of
from minirl.models import families, lora, quantization, sharding, streaming, vocabulary
from minirl.models.families import BACKBONE, CAUSAL, CLASSIFIER, IMAGE_TEXT
from minirl.models.vocabulary import TokenUse
from minirl.patching import patched
from minirl.pins import Pins

# What a model is loaded for. `load.load_model` says what each gives.
Role = Literal["policy", "reward", "critic", "teacher", "classifier", "encoder"]

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"  # where an image-text model may keep its chat template
HEAD = "head.safetensors"  # a scorer's head, where the model's own files cannot hold it
BASE_NOTE = "base_model.json"  # beside an adapter: its base's fingerprint, and path from its run

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"
_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"


@dataclass(frozen=True)
class ModelSource:
    """A model or a LoRA adapter, in a folder or on the hub, where all its files are of one commit.

    A subclass can change how it is loaded. The sources that it makes are then of that class too.
    """

    name: str
    key: str  # the config key that gave the name, for messages
    trust_remote_code: bool = False
    revision: str | None = None
    pins: Pins = field(default_factory=Pins, compare=False)
    base_name: str | None = None  # where an adapter's base is, in place of what its config says
    _fetched: dict[str, Path | None] = field(default_factory=dict, init=False, compare=False)

    adapter_class: ClassVar[type[lora.SavedAdapter]] = lora.SavedAdapter
    quantizes_experts: ClassVar[bool] = True
    loads_encoders_whole: ClassVar[bool] = True  # with their adapter, and never with random weights

    @classmethod
    def start(cls, settings: ModelSettings, pins: Pins) -> "ModelSource":
        """Return the model that a run with these settings starts from."""
        return cls(settings.name, "model.name", settings.trust_remote_code, settings.revision, pins)

    def other(self, name: str, key: str, revision: str | None = None) -> "ModelSource":
        """Return another model of the same run: of the same class, trust and pins."""
        return type(self)(name, key, self.trust_remote_code, revision, self.pins)

    def error(self, complaint: str) -> InputError:
        """Return an error that names the key and the model, and goes on with `complaint`."""
        return InputError(f"{self.key}: {self.name} {complaint}")

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Keep the libraries quiet, and turn what they raise into an error about `what`."""
        try:
            with quiet_transformers(), without_hub_kernels():
                yield
        except InputError:
            raise
        except Exception as error:  # the hub, safetensors and transformers share no base class
            if is_out_of_memory(error):
                raise
            if "contains custom code" in str(error):
                raise self.error(
                    "brings its own Python code. "
                    "To run it, set model.trust_remote_code=true or pass --trust-remote-code"
                ) from error
            cause = hub.cause(error)
            raise InputError(f"{self.key}: cannot load {what} of {self.name}: {cause}") from error

    # Its files

    @cached_property
    def on_hub(self) -> bool:
        if Path(self.name).expanduser().is_dir():
            if self.revision is not None:
                raise InputError(f"model.revision is for a model on the hub, and {self.name} is a folder")
            return False
        is_repository_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name)
        if not is_repository_name or self.name.startswith("runs/"):
            raise InputError(f"{self.key}: there is no folder {self.name}")
        return True

    def file(self, name: str) -> Path | None:
        """Return the path of one of its files, fetched if need be, or None if it has no such file.

        Fetching is not left to transformers, which takes a refusal by the hub for a missing file.
        """
        if not self.on_hub:
            path = Path(self.name).expanduser() / name
            return path if path.exists() else None
        if name not in self._fetched:
            try:
                self._fetched[name] = hub.fetch(self.name, name, self.revision, self.pins)
            except Exception as error:  # the network's errors share no base class
                what = f"{self.name} at {self.revision}" if self.revision else self.name
                raise InputError(
                    f"{self.key}: {what} is not a folder here, and its {name} cannot be fetched: {hub.cause(error)}"
                ) from error
        return self._fetched[name]

    def optional_file(self, name: str) -> Path | None:
        """Return a file that the model would load without, such as its card or a saved head."""
        return self.file(name)

    @cached_property
    def folder(self) -> Path:
        """Where its files are. For a model on the hub, it holds only those fetched so far."""
        # Without a network, the cache does not know that an adapter has no config.json.
        for name in "config.json", ADAPTER_CONFIG:
            with contextlib.suppress(InputError):
                found = self.file(name)
                if found:
                    return found.parent
        self.file("config.json")  # raises the error that was suppressed, if there was one
        if self.on_hub:
            raise self.error("is not a folder here, and the hub has no config.json for it")
        inner = self.file("policy") or self.file("reward")
        hint = f". Did you mean {inner}?" if inner else ""
        raise self.error(f"holds no config.json, so it is not a model's folder{hint}")

    @property
    def location(self) -> str:
        """Its name, as that holds from any working directory."""
        return self.name if self.on_hub else str(self.folder.resolve())

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.on_hub else None

    def weight_files(self) -> list[Path]:
        """Return the files of weights that transformers or peft reads.

        Whether a repository's other ones are in the cache depends on who has fetched it.
        """
        names = (ADAPTER_WEIGHTS, "adapter_model.bin") if self.base else _WEIGHTS
        for name in names:
            path = self.file(name)
            if path is None:
                continue
            if path.suffix != ".json":
                return [path]
            with self.reading("the weights"):
                shards = json.loads(path.read_bytes())["weight_map"].values()
            return [path.parent / shard for shard in sorted(set(shards))]
        raise self.error(f"has no weights: there is no {names[0]}")

    # Which weights it has, and where they are now

    def fingerprint(self) -> str:
        """Return a digest of its config and weights, wherever they are. Load the weights first."""
        files = self.weight_files()
        head = self.optional_file(HEAD)
        if head:
            files.append(head)
        config = self.folder / (ADAPTER_CONFIG if self.base else "config.json")
        digests = [_digest(path) for path in [config, *sorted(files)]]
        digests.append(self.base.fingerprint() if self.base else "")
        return digest(" ".join(digests).encode())

    def renamed(self) -> list[Path]:
        """Return the folders that had this name, until a run published a later model under it."""
        path = Path(self.name).expanduser()
        if path.name not in ("policy", "reward", "value"):
            return []
        return sorted(path.parent.glob(f"{path.name}-earlier-*"))

    def having(self, fingerprint: str) -> "ModelSource | None":
        """Return this model, or one that had its name before, if it has this fingerprint."""
        earlier = [replace(self, name=str(path)) for path in self.renamed()]
        for source in [self, *earlier]:
            with contextlib.suppress(InputError):
                if source.fingerprint() == fingerprint:
                    return source
        return None

    # If it is an adapter

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        """peft's config, which is empty unless this is an adapter."""
        with self.reading("the adapter config"):
            # `folder` comes first, since it has the better error for a name that is no model.
            path = self.folder and self.file(ADAPTER_CONFIG)
            return json.loads(path.read_bytes()) if path else {}

    @cached_property
    def base(self) -> "ModelSource | None":
        """The model that this adapter adapts, or None if this is no adapter."""
        config = self.adapter_config
        if not config:
            return None
        name = config.get("base_model_name_or_path")
        if not isinstance(name, str):
            raise InputError(f"{self.key}: the adapter {self.name} has no base_model_name_or_path in its config")
        name = self.base_name or name
        revision = None if Path(name).expanduser().is_dir() else config.get("revision")
        base = self.other(name, f"{self.key} (the base of the adapter {self.name})", revision)
        note = self._base_note()
        if not note or (revision and not self.base_name):  # a commit cannot change
            return base

        # A project that was moved as a whole has the base at the same path from the run.
        candidates = [base]
        run = None if self.base_name else run_of(self.folder)
        if run and "path" in note:
            candidates.insert(0, replace(base, name=os.path.normpath(run / note["path"])))
        for candidate in candidates:
            found = candidate.having(note["fingerprint"])
            if found:
                return found
        raise InputError(f"{base.key}: {base.location} has changed since the adapter was trained on it")

    def _base_note(self) -> dict[str, str]:
        """Return what is known of the base that the adapter was trained on. That may be nothing."""
        if self.on_hub:
            return {}
        path = self.file(BASE_NOTE)
        if path:
            with self.reading(BASE_NOTE):
                return dict(json.loads(path.read_bytes()))
        # An adapter without a note may lie in its run's folder, whose record has the fingerprint.
        run = run_of(self.folder)
        if run:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                record = json.loads((run / RUN_FILE).read_bytes())
                started_from = literal(record["config"]["model"]["name"])
                if started_from == self.adapter_config["base_model_name_or_path"]:
                    return {"fingerprint": record["identity"]["model.name"]}
        return {}

    def on(self, start: "ModelSource") -> "ModelSource":
        """Return this adapter on the base of its run's starting model, wherever that is by now."""
        base = start.base or start
        return self if base.on_hub else replace(self, base_name=base.name)

    def adapter(self, model: Any) -> lora.SavedAdapter:
        """Return this adapter's tensors and config, read for `model`, which is its loaded base."""
        with lora.using_peft() as peft, self.reading("the adapter"):
            (path,) = self.weight_files()
            is_pickle = path.suffix != ".safetensors"
            tensors = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
            config = peft.PeftConfig.from_pretrained(str(self.folder))
        if config.is_prompt_learning:
            raise self.error("is a learned prompt, and no adapter of the model's layers")
        return self.adapter_class(model, config, tensors, self.key, self.name)

    # What transformers makes of it

    def _load(self, what: str, loader: Any, **options: Any) -> Any:
        with self.reading(what):
            return loader.from_pretrained(
                self.location,
                revision=self.commit,
                trust_remote_code=self.trust_remote_code,
                **options,
            )

    def config(self) -> Any:
        """Return transformers' config of the model, or of the adapter's base."""
        import transformers

        if self.base:
            return self.base.config()
        return self._load("the config", transformers.AutoConfig)

    def tokenizer(self) -> Any:
        """Return its tokenizer, or the base's if this is an adapter without one."""
        import transformers

        if self.base and not self.optional_file("tokenizer_config.json"):
            return self.base.tokenizer()
        for name in _TOKENIZER_FILES:
            self.file(name)
        options = {}
        if self.base and not self.file("config.json"):
            # Offline, transformers 5.17 takes the config that adapters lack for a failed download.
            options["config"] = transformers.PreTrainedConfig()
        tokenizer = self._load("the tokenizer", transformers.AutoTokenizer, **options)
        # Without files, transformers makes an empty tokenizer and does not complain.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise self.error("has no tokenizer files")
        if self.takes_processors_template(tokenizer):
            path = self.optional_file(PROCESSOR_TEMPLATE)
            if path:
                with self.reading("the chat template"):
                    tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return tokenizer

    def takes_processors_template(self, tokenizer: Any) -> bool:
        """Return whether the tokenizer lacks a template, or has one that cannot show the model's images."""
        template = tokenizer.chat_template
        return not template or ("image" not in str(template) and hasattr(self.config(), "vision_config"))

    def processor_loader(self, options: dict[str, Any]) -> Callable[[], Any] | None:
        """Return a function that loads its `vision.processor.Processor`, or None if it reads no images."""
        config = self.config()
        if getattr(config, "vision_config", None) is None:
            return None

        def load() -> Any:
            from minirl.vision.processor import Processor

            sources = [source for source in (self, self.base) if source]
            owner = next((each for each in sources if list(filter(None, map(each.file, PROCESSOR_FILES)))), None)
            if owner is None:
                raise self.error(f"has no {PROCESSOR_FILES[0]}, so it cannot read images")
            with self.reading("the processor"):
                return Processor(owner.folder, config, self.tokenizer(), options, trusted=self.trust_remote_code)

        return load

    def weights(
        self,
        auto_class: str,
        dtype: torch.dtype,
        device: torch.device,
        *,
        nf4: bool = False,
        shard: bool = False,
        **options: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """Return the model, or the adapter's base, and transformers' report on loading it.

        The model is in `eval()` mode and stays so, which keeps every dropout off. With `nf4` or
        `shard`, each weight shrinks as it is read, so the whole model is never held.
        """
        import transformers

        if self.base:
            return self.base.weights(auto_class, dtype, device, nf4=nf4, shard=shard, **options)
        self.weight_files()  # these two calls fetch, and so raise the hub's own refusal
        self.file(GENERATION_CONFIG)
        config = self.config()
        keeps_mxfp4 = nf4 and quantization.method(config) == quantization.MXFP4
        options |= quantization.loading_options(config, dtype, nf4=nf4)
        with contextlib.ExitStack() as stack:
            if shard:
                stack.enter_context(streaming.sharded_as_read())
            elif keeps_mxfp4:
                stack.enter_context(streaming.before_reading(quantization.leave_out_experts))
            elif nf4 and self.quantizes_experts:
                stack.enter_context(streaming.shrunk_as_read(quantization.pack_experts))
            elif device.type == "mps":  # transformers' threads crash converting weights there
                stack.enter_context(streaming.on_one_thread())
            model, report = self._load(
                "the weights",
                getattr(transformers, auto_class),
                dtype=dtype,
                device_map={"": device},
                output_loading_info=True,
                use_kernels=False,
                **options,
            )
        if keeps_mxfp4:
            with self.reading("the experts"):
                taken = quantization.take_mxfp4(model, self.weight_files())
            report["missing_keys"] = set(report["missing_keys"]) - taken
        # RWKV would halve some weights in place, and they would be saved so.
        if getattr(model.config, "rescale_every", 0):
            model.config.rescale_every = 0
        quantization.prepare(model, dtype, quantization.method(config))
        # On a CPU the weights may still be mapped from their files, which anyone can overwrite.
        if device.type == "cpu":
            for tensor in chain(model.parameters(), model.buffers(), quantization.scales(model)):
                if not sharding.is_placeholder(tensor) and not streaming.is_mapped(tensor):
                    tensor.data = tensor.data.clone()
        if shard:
            sharding.gather_to_run(model)
        return model.eval(), report

    # The class that it loads as

    def is_classifier(self) -> bool:
        """Return whether this is a sequence classifier, or an adapter that makes one."""
        by_adapter = self.adapter_config.get("task_type") == "SEQ_CLS"
        return by_adapter or families.has_classifier_weights(self.config())

    def auto_class(self, role: Role) -> str:
        """Return the auto class that loads the model for `role`, or raise if it is unfit for it."""
        if role == "encoder":
            return BACKBONE
        if role == "classifier":
            return CLASSIFIER
        if role == "reward" or (role == "critic" and self.is_classifier()):
            self._check_one_score()
            return CLASSIFIER
        # A critic needs no output head. But an adapter's names, and the text part of an image-text
        # model, are those of the whole class.
        if role == "critic" and not (self.base or families.class_name(self.config(), IMAGE_TEXT)):
            return BACKBONE
        return self._language_model_class()

    def _language_model_class(self) -> str:
        """Return the auto class of a language model that keeps all of the checkpoint."""
        if self.is_classifier():
            raise self.error("is a sequence classifier, not a causal language model")
        config = self.config()
        with self.reading("the class"):
            image_text = families.class_name(config, IMAGE_TEXT)
            causal = families.class_name(config, CAUSAL)
        family = config.model_type
        if not image_text and not causal:
            raise self.error(f"is of the type {family}, which is no causal language model")
        if family in families.UNFIT:
            raise self.error(f"is of the type {family}, {families.UNFIT[family]}")
        if not causal and config.is_encoder_decoder:
            raise self.error("is an encoder-decoder model, and no causal language model")
        if not image_text or causal in (config.architectures or ()):
            return CAUSAL
        return IMAGE_TEXT

    def _check_one_score(self) -> None:
        """Refuse a model that cannot be trained and saved as a classifier with one output."""
        config = self.config()
        if families.has_classifier_weights(config) and config.num_labels != 1:
            raise self.error(f"has {config.num_labels} outputs, and a model to train must have one")
        if not families.class_name(config, CLASSIFIER):
            raise InputError(
                f"{self.key}: transformers has no sequence classifier of the type "
                f"{config.model_type}, so a reward model made of {self.name} "
                "could not be loaded again"
            )

    # How it trains

    def check_causal(self) -> None:
        """Refuse a model whose config lets tokens see later ones. Loading tests the weights too."""
        setting = families.bidirectional_setting(self.config())
        if setting:
            raise self.error(f"is not a causal model: its config has {setting}")

    def embeddings_needed(self, model: Any, tokens: TokenUse) -> int:
        """Return how many embeddings the model needs. It grows only for a token that it meets."""
        known = vocabulary.size(model)
        return tokens.size if tokens.largest >= known else known

    def add_adapters(self, model: Any, settings: ModelSettings) -> None:
        """Add new LoRA adapters to the model's text part, and to the image parts that are to train."""
        targets = settings.lora.targets
        layers = lora.text_layers(model, targets) | lora.image_layers(model, settings.train_vision)
        stacks = lora.expert_stacks(model, targets)
        lost = lora.add(model, settings.lora, layers, stacks)
        if lost and not targets and layers - lost:  # the default is then the other layers
            lora.remove(model)
            stacks = {name for name in stacks if name.rpartition(".")[0] not in lost}
            lost = lora.add(model, settings.lora, layers - lost, stacks)
        if lost:
            advice = "Leave that layer out of model.lora.targets" if layers - lost else "Set model.lora.rank=0"
            raise InputError(
                f"model.lora: peft renames the adapter of {min(lost)} wrongly as it loads it, "
                f"so it could not be used again. {advice}"
            )

    def freeze(self, model: Any, train_vision: str) -> None:
        """Freeze the weights that must stay as they came."""
        families.freeze_all_but_text(model, train_vision)

    def token_rows(self, model: Any, auto_class: str, new: set[int], markup: frozenset[int]) -> list[int]:
        """Return the tokens whose rows train beside LoRA: the `new` ones, and untrained `markup`.

        A run settles them once, since they rest on a threshold and decide a checkpoint's shape.
        """
        pinned = self.pins.token_rows
        key = f"{self.key} as {auto_class}"
        if key not in pinned:
            pinned[key] = sorted(new | vocabulary.untrained(model, markup - new))
        return pinned[key]

    def notes(self, model: Any) -> list[str]:
        """Return what a run should tell its user about how it trains the loaded `model`."""
        return []


def context_length(config: Any) -> int | None:
    """Return the most positions that a model takes, or None if it has no limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    if "roberta" in config.model_type:  # it counts positions from 2
        return limit - 2
    return limit


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turn off transformers' reports and bars. What matters in them, minirl checks and says."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Refuse the code that some models fetch as they are built, whatever `use_kernels` says."""
    from transformers.integrations import hub_kernels

    def refuse(name: str, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"it needs the kernel {name} from the hub, and minirl fetches no code")

    with patched(hub_kernels, "get_kernel", refuse):
        yield


def _digest(path: Path) -> str:
    """Return the file's digest. A large file is read once, however often it is compared."""
    status = path.stat()
    # A smaller file can be written twice within one tick of the clock.
    if status.st_size <= 2**26:
        return digest_file(path)
    return _remembered_digest(path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=256)
def _remembered_digest(path: Path, *version: int) -> str:
    return digest_file(path)
