"""`minirl generate`: samples from a model, or from a run's model before and after its training."""

from pathlib import Path
from typing import Any

from rich.table import Table

from minirl import checkpoint, console
from minirl.data import Renderer
from minirl.errors import InputError
from minirl.example import Content, Example
from minirl.folder import is_run, trained_model
from minirl.models import build
from minirl.models.loading import Source, context_length
from minirl.rollout import completion_text, end_ids
from minirl.runtime import Runtime
from minirl.sampler import Sampling, sample, uniforms
from minirl.settings import LoraSettings, ModelSettings


def _settings(source: Source, record: dict[str, Any] | None) -> ModelSettings:
    """A QLoRA run's base is loaded in 4 bits, as it was trained. Its adapters then stay unmerged."""
    trained: dict[str, Any] = record["config"]["model"] if record else {"quantize": "none"}
    if trained["quantize"] == "none":
        return ModelSettings(name=source.name)
    return ModelSettings(name=source.name, quantize="nf4", lora=LoraSettings(rank=trained["lora"]["rank"]))


def generate(
    name: str,
    prompts: list[str],
    *,
    chat: bool | None,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    device: str,
    trust_remote_code: bool,
) -> None:
    if max_new_tokens < 1 or not temperature >= 0 or not 0 <= seed < 2**32:
        raise InputError("--max-new-tokens must be at least 1, --temperature at least 0, and --seed from 0 to 2**32")
    path, record = Path(name).expanduser(), None
    sources = {"completion": Source(name, "MODEL_OR_RUN", trust_remote_code)}
    if is_run(path) or (path / checkpoint.STATE).is_file():
        trained, record = trained_model(path)
        sources = {
            "before": Source(record["config"]["model"]["name"], "the run's model.name", trust_remote_code),
            "after": Source(str(trained.resolve()), "MODEL_OR_RUN", trust_remote_code),
        }
    *_, last = sources.values()
    if build.is_classifier(last):
        raise InputError(f"{name} is a reward model, which scores text and cannot write any")
    tokenizer, context = last.tokenizer(), context_length(last.config())
    if chat is None:
        chat = record["chat"] if record else bool(tokenizer.chat_template)
    if chat and not tokenizer.chat_template:
        raise InputError(f"--chat: {name} has no chat template")
    contents: list[Content] = [[{"role": "user", "content": prompt}] if chat else prompt for prompt in prompts]
    examples = [Example(Renderer(tokenizer).prompt(content), source=content) for content in contents]
    if context is not None and max(len(example.prompt) for example in examples) + max_new_tokens > context:
        raise InputError(f"the prompt and --max-new-tokens are more than the model's {context} tokens")

    runtime = Runtime(device)
    if runtime.precision == "bf16-mixed":  # nothing trains here, so no float32 copy is needed
        runtime = Runtime(device, "bf16")
    draws, columns = uniforms(len(prompts), max_new_tokens, seed), []
    stops = record["config"].get("rollout", {}) if record else {}
    for when, source in sources.items():
        policy = build.policy(source, tokenizer, _settings(source, record), runtime)
        if record and when == "before" and source.fingerprint() != record["identity"]["model.name"]:
            console.warn(f"{source.name} has changed since the run started from it")
        ends, greedy = end_ids(policy), 1 if temperature == 0 else None
        stop_ids, stop = ends + stops.get("stop_token_ids", []), stops.get("stop", [])
        how = Sampling(max_new_tokens, temperature or 1, greedy, 1.0, stop_ids, stop, tokenizer)
        made = sample(policy, [example.prompt for example in examples], draws, how, batch_size=32).completions()
        columns.append([completion_text(tokenizer, e, ids, ends) for e, ids in zip(examples, made, strict=True)])
        del policy  # one model at a time

    table = Table("prompt", *sources, show_lines=True, expand=True)
    for column in table.columns:
        column.ratio, column.overflow = 1, "fold"
    for row in zip(prompts, *columns, strict=True):
        table.add_row(*(console.plain(text.strip()) for text in row))
    console.out.print(table)
