"""`minirl generate`: samples from a model, or from a run's model before and after its training."""

import argparse
from pathlib import Path
from typing import Any

from rich.table import Table

from minirl.config.settings import LoraSettings, ModelSettings, RolloutSettings
from minirl.core import console
from minirl.core.errors import InputError
from minirl.core.example import Content, Example
from minirl.core.pins import Pins
from minirl.core.runtime import Runtime, tune_allocators
from minirl.core.sizes import BatchSize
from minirl.data import Renderer
from minirl.data.turns import turn
from minirl.models import build, families
from minirl.models.pretrained import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.outputs import checkpoints
from minirl.outputs.run_folder import is_run, trained_model
from minirl.sampling.completer import Completer
from minirl.sampling.drawing import uniforms
from minirl.sampling.engine import Engine


def _settings(source: ModelSource, record: dict[str, Any] | None) -> ModelSettings:
    """A QLoRA run's base is loaded in 4 bits, as it was trained. Its adapters then stay unmerged."""
    trained: dict[str, Any] = record["config"]["model"] if record else {"quantize": "none"}
    if trained["quantize"] == "none":
        return ModelSettings(name=source.name)
    return ModelSettings(name=source.name, quantize="nf4", lora=LoraSettings(rank=trained["lora"]["rank"]))


def _examples(prompts: list[str], tokenizer: Any, data: dict[str, Any], *, chat: bool) -> list[Example]:
    """Rendered as the run's `data` was."""
    renderer, options = Renderer(tokenizer, data.get("special_tokens", "text")), data.get("chat_template_kwargs", {})
    opening = [turn("system", data["system"])] if data.get("system") else []
    contents: list[Content] = [[*opening, turn("user", prompt)] if chat else prompt for prompt in prompts]
    return [Example(renderer.prompt(content, **options), source=content) for content in contents]


def main(args: argparse.Namespace) -> None:
    name, prompts, chat, trust_remote_code = args.model, args.prompts, args.chat, args.trust_remote_code
    max_new_tokens, temperature, seed = args.max_new_tokens, args.temperature, args.seed
    if max_new_tokens < 1 or not temperature >= 0 or not 0 <= seed < 2**32:
        raise InputError("--max-new-tokens must be at least 1, --temperature at least 0, and --seed from 0 to 2**32")
    path, record = Path(name).expanduser(), None
    sources = {"completion": ModelSource(name, "MODEL_OR_RUN", trust_remote_code)}
    if is_run(path) or (path / checkpoints.STATE).is_file():
        trained, record = trained_model(path)
        sources = {
            "before": ModelSource.start_of(record, trust_remote_code),
            "after": ModelSource(str(trained.resolve()), "MODEL_OR_RUN", trust_remote_code, pins=Pins.of(record)),
        }
    *_, last = sources.values()
    if families.is_classifier(last):
        raise InputError(f"{name} is a reward model, which scores text and cannot write any")
    tokenizer, context = last.tokenizer(), context_length(last.config())
    if chat is None:
        chat = record["chat"] if record else bool(tokenizer.chat_template)
    if chat and not tokenizer.chat_template:
        raise InputError(f"--chat: {name} has no chat template")
    examples = _examples(prompts, tokenizer, record["config"]["data"] if record else {}, chat=chat)
    tokens = TokenUse(max(id for example in examples for id in example.prompt), len(tokenizer))
    if context is not None and max(len(example.prompt) for example in examples) + max_new_tokens > context:
        raise InputError(f"the prompt and --max-new-tokens are more than the model's {context} tokens")

    tune_allocators()
    runtime = Runtime(args.device)
    if runtime.precision == "bf16-mixed":  # nothing trains here, so no float32 copy is needed
        runtime = Runtime(args.device, "bf16")
    stops = {k: v for k, v in (record["config"].get("rollout", {}) if record else {}).items() if k.startswith("stop")}
    sampling = RolloutSettings(max_new_tokens, temperature or 1, top_k=None if temperature else 1, **stops)
    draws, columns = uniforms(len(prompts), max_new_tokens, seed), []
    for when, source in sources.items():
        engine = Engine(
            build.policy(source, tokenizer, _settings(source, record), runtime, tokens=tokens),
            BatchSize("the batch size", 32, runtime.device),
        )
        if record and when == "before" and source.fingerprint() != record["identity"]["model.name"]:
            console.warn(f"{source.name} has changed since the run started from it")
        columns.append([completion.text for completion in Completer(engine, sampling)(examples, draws)[0]])
        del engine  # one model at a time

    table = Table("prompt", *sources, show_lines=True, expand=True)
    for column in table.columns:
        column.ratio, column.overflow = 1, "fold"
    for row in zip(prompts, *columns, strict=True):
        table.add_row(*(console.plain(text.strip()) for text in row))
    console.out.print(table)
