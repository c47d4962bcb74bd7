"""The model that `minirl generate` is given, with what its run says of how to prompt it."""

import argparse
import contextlib
import re
import sys
from pathlib import Path
from typing import Any

from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, Message, turn
from minirl.cli.parser import Unset
from minirl.config.settings import LoraSettings, ModelSettings, RolloutSettings
from minirl.data.batch import Example
from minirl.engine.generator import Engine
from minirl.errors import InputError
from minirl.models import load
from minirl.models.source import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.pins import Pins
from minirl.runs import checkpoints
from minirl.runs.former_models import source_class
from minirl.runs.run_folder import is_run
from minirl.runs.trained_model import start_of, trained_model
from minirl.runtime import BatchSize, Runtime

LONG_REPLY = 512  # tokens, where --max-new-tokens is not given and the reply is to be used


class Speaker:
    def __init__(self, args: argparse.Namespace, reading: contextlib.ExitStack) -> None:
        self.args, path, trust = args, Path(args.model).expanduser(), args.trust_remote_code
        self.record: dict[str, Any] | None = None
        self.source = ModelSource(args.model, "MODEL_OR_RUN", trust, base_name=args.base)
        if is_run(path) or (path / checkpoints.STATE).is_file():
            trained, self.record = trained_model(path, reading)
            pins = Pins.of(self.record)
            self.source = source_class(pins)(str(trained.resolve()), "MODEL_OR_RUN", trust, pins=pins)
            if self.source.adapter_config:
                self.source = self.source.on(start_of(self.record, trust, args.base))
        self.config: dict[str, Any] = self.record["config"] if self.record else {}
        if self.source.is_classifier():
            raise InputError(f"{args.model} is a reward model, which scores text and cannot write any")
        self.tokenizer, self.context = self.source.tokenizer(), context_length(self.source.config()) or sys.maxsize
        by_default = self.record["chat"] if self.record else bool(self.tokenizer.chat_template)
        self.chat: bool = by_default if args.chat is None else args.chat
        if self.chat and not self.tokenizer.chat_template:
            raise InputError(f"--chat: {args.model} has no chat template")
        self.runtime = Runtime(args.device)
        if self.runtime.precision == "bf16-mixed":  # nothing trains here, so no float32 copy is needed
            self.runtime = Runtime(args.device, "bf16")
        self._data = self.config.get("data", {})
        self.chat_format = ChatFormat(self.tokenizer, self._data.get("special_tokens", "text"))

    def example(self, prompt: str, history: list[Message] | None = None) -> Example:
        """Rendered as the run's `data` was."""
        if re.search("[\ud800-\udfff]", prompt):
            raise InputError(f"the prompt has bytes that are not UTF-8: {prompt!a:.100}")
        opening = [turn("system", self._data["system"])] if self._data.get("system") else []
        content: Content = [*opening, *(history or ()), turn("user", prompt)] if self.chat else prompt
        return Example(self.chat_format.prompt(content, **self._data.get("chat_template_kwargs", {})), source=content)

    def new_tokens(self, otherwise: int) -> int:
        given = self.args.max_new_tokens
        return otherwise if isinstance(given, Unset) else given

    def sampling(self, new_tokens: int) -> RolloutSettings:
        stops = {key: value for key, value in self.config.get("rollout", {}).items() if key.startswith("stop")}
        return RolloutSettings(new_tokens, **stops).at(self.args.temperature)

    def engine(self, source: ModelSource, largest_token: int) -> Engine:
        """A QLoRA run's base is loaded in 4 bits, as it was trained. Its adapters then stay unmerged."""
        settings = ModelSettings(name=source.name)
        if (trained := self.config.get("model")) and trained["quantize"] != "none":
            settings = ModelSettings(name=source.name, quantize="nf4", lora=LoraSettings(rank=trained["lora"]["rank"]))
        tokens = TokenUse(largest_token, len(self.tokenizer))
        policy = load.load_model(source, "policy", self.runtime, settings, tokenizer=self.tokenizer, tokens=tokens)
        return Engine(policy, BatchSize("the batch size", 32, self.runtime.device))
