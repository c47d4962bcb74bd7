"""The model that `minirl generate` or `minirl serve` names, ready to sample from."""

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minirl import config
from minirl.chat.format import ChatFormat
from minirl.chat.messages import Content, transcript, turn
from minirl.config import Job
from minirl.config.overrides import escaped
from minirl.data.batch import Example
from minirl.errors import InputError
from minirl.models.load import load_model
from minirl.models.network import ImageUse
from minirl.models.policy import Policy
from minirl.models.source import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.rollout.collect import Collector
from minirl.runs.checkpoints import is_checkpoint
from minirl.runs.record import Record, require_files
from minirl.runs.store import is_run, origin_of
from minirl.runs.trained_model import start_of, trained_model
from minirl.runtime import Runtime
from minirl.train.setup import Setup

LONG_REPLY = 512  # tokens, where --max-new-tokens is not given
BATCH_SIZE = 32  # sequences that are decoded at once


class NamedModel:
    """The model that the command names, with what its run says of how to prompt it, if it has one."""

    def __init__(self, args: argparse.Namespace, reading: contextlib.ExitStack) -> None:
        self.args = args
        self.record: Record = {}
        self.source = ModelSource(args.model, "MODEL_OR_RUN", args.trust_remote_code, base_name=args.base)
        path = Path(args.model).expanduser()
        if is_run(path) or is_checkpoint(path):
            folder, self.record = trained_model(path, reading)
            self.source = origin_of(self.record).source(str(folder.resolve()), "MODEL_OR_RUN", args.trust_remote_code)
            if self.source.adapter_config:
                self.source = self.source.on(self.start())
        if self.source.is_classifier():
            raise InputError(f"{args.model} is a reward model, which scores text and cannot write any")

        self.saved_config: dict[str, Any] = self.record.get("config", {})
        self._data: dict[str, Any] = self.saved_config.get("data", {})
        self.template_options: dict[str, Any] = self._data.get("chat_template_kwargs", {})
        self.tools: list[dict[str, Any]] = self.record.get("tools", [])  # the schemas that it was shown
        tokenizer = self.source.tokenizer()
        load_processor = self.source.processor_loader(self._data.get("processor_kwargs", {}))
        self.chat = ChatFormat(tokenizer, self._data.get("special_tokens", "text"), load_processor)
        self.context = context_length(self.source.config()) or sys.maxsize
        self.as_chat: bool = args.chat
        if args.images:
            self.as_chat = True
        elif args.chat is None:
            self.as_chat = self.record["chat"] if self.record else bool(tokenizer.chat_template)
        if self.as_chat and not tokenizer.chat_template:
            raise InputError(f"--chat: {args.model} has no chat template")

        self.runtime = Runtime(args.device)
        if self.runtime.precision == "bf16-mixed":  # nothing trains, so no float32 copy is needed
            self.runtime = Runtime(args.device, "bf16")

    def start(self) -> ModelSource:
        return start_of(self.record, self.args.trust_remote_code, self.args.base)

    def question(self, text: str) -> Content:
        """Return the start of a conversation, with the images of the command line."""
        if not self.args.images:
            return text
        from minirl.vision import pictures

        return pictures.placed([turn("user", text)], self.args.images, Path())

    def example(self, prompt: Content) -> Example:
        """Return a prompt, or a conversation, as tokens that are rendered as the run's data was."""
        if re.search("[\ud800-\udfff]", transcript(prompt)):
            raise InputError(f"the prompt has bytes that are not UTF-8: {prompt!a:.100}")
        if self.as_chat:
            system = [turn("system", self._data["system"])] if self._data.get("system") else []
            prompt = system + ([turn("user", prompt)] if isinstance(prompt, str) else prompt)
        options = self.template_options | ({"tools": self.tools} if self.tools else {})
        return Example(self.chat.prompt(prompt, **options), source=prompt, chat_template_kwargs=options)

    def new_tokens(self, default: int | None = None) -> int:
        """Return the most tokens in a reply, which must leave room for a prompt."""
        new_tokens = self.args.max_new_tokens or default or min(LONG_REPLY, self.context // 2)
        if new_tokens >= self.context:
            raise InputError(f"--max-new-tokens leaves no room for a prompt in the model's {self.context} tokens")
        return new_tokens

    def job(self, sections: dict[str, Any], overrides: Sequence[tuple[str, Any]] = ()) -> Job:
        """Return a job that only samples. The run's own recipe is not imported."""
        model: dict[str, Any] = {"name": escaped(self.args.model)}
        trained = self.saved_config.get("model")
        if trained:
            model["frozen_precision"] = trained["frozen_precision"]
        if trained and trained["quantize"] != "none":  # the base is loaded as it was trained on
            model |= {"quantize": trained["quantize"], "lora": {"rank": trained["lora"]["rank"]}}
        data = self._data | {"path": "-", "eval_path": None, "chat_template": None}
        tree = {"model": model, "data": data, "train": {"micro_batch_tokens": 4096}, **sections}
        require_files(tree, self.record.get("paths", []), overrides)
        return config.load_sampling(tree, overrides)

    def setup(self, job: Job, new_tokens: int, source: ModelSource) -> Setup:
        rollout = job.config.rollout
        min_length = min(rollout.min_length, new_tokens)
        rollout = replace(rollout, max_new_tokens=new_tokens, min_length=min_length, batch_size=BATCH_SIZE)
        changes = {
            "rollout": rollout.at(self.args.temperature),
            "rollout.max_new_tokens": new_tokens,
            "data.max_length": self.context,
        }
        setup = Setup(job.changed(changes), runtime=self.runtime, start=source)
        setup.chat = self.chat.with_special_tokens(job.config.data.special_tokens)
        return setup

    def policy(self, setup: Setup, largest_token: int, images: ImageUse | None) -> Policy:
        tokenizer = self.chat.tokenizer
        tokens = TokenUse(largest_token, len(tokenizer))
        settings = setup.config.model
        return load_model(
            setup.start, "policy", self.runtime, settings, tokenizer=tokenizer, tokens=tokens, images=images
        )

    def plain_collector(
        self, source: ModelSource, new_tokens: int, largest_token: int, images: ImageUse | None
    ) -> Collector:
        """Return what completes single turns. Of the run's sampling settings, only the stops apply."""
        rollout = self.saved_config.get("rollout", {})
        stops = {key: rollout[key] for key in ("stop", "stop_token_ids") if key in rollout}
        setup = self.setup(self.job({"rollout": stops}), new_tokens, source)
        return setup.collector(self.policy(setup, largest_token, images))
