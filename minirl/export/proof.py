"""Check an export: load it with transformers alone, and compare it with the trained model."""

import gc
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers
from torch import Tensor

from minirl import console, images
from minirl.chat.format import ChatFormat
from minirl.chat.messages import as_text, turn
from minirl.config.settings import LoraSettings, ModelSettings
from minirl.data.batch import Batch, Example
from minirl.errors import MinirlError
from minirl.models import load, vocabulary
from minirl.models.network import ImageUse
from minirl.models.policy import Policy
from minirl.models.source import ModelSource, Role, context_length
from minirl.models.vocabulary import TokenUse
from minirl.runtime import Runtime

# Limits on the mean gap between the two models' log-probs, in nats.
MAX_EXACT_GAP = 0.01  # beyond it, an export that rounds nothing is refused
MAX_ROUNDED_GAP = 0.05  # beyond it, any other is warned of

_CHAT = [
    turn("system", "Answer in one sentence."),
    turn("user", "A train covers 132 km in 1.5 hours. How fast is it?"),
    turn("assistant", "It travels at 88 km/h, since 132 / 1.5 = 88."),
    turn("user", "Merci ! Et en mètres par seconde ?\n\n    print(88 / 3.6)"),
]


def prove(
    source: ModelSource,
    trained: dict[str, Any],
    options: dict[str, Any],
    folder: Path,
    *,
    rounded: bool,
) -> list[str]:
    """Return lines that say how closely the export in `folder` matches `source`, or raise.

    `trained` is the run's `model` section, and `options` are its chat template's. `rounded` says
    that the weights were cast to 16 bits.
    """
    export = ModelSource(str(folder), "DEST", source.trust_remote_code)
    tokenizer = source.tokenizer()
    samples = _tokenised_samples(tokenizer, options)
    _check_tokenizer(export, samples)

    # One model is in memory at a time.
    ids = samples[-1][: context_length(source.config())]
    is_classifier = export.is_classifier()
    if is_classifier:
        ids, expected = _trained_score(source, ids)
    else:
        ids, expected = _trained_logprobs(source, trained, tokenizer, ids)
    gc.collect()
    gaps = (_exported_outputs(export, ids, is_classifier) - expected).abs()

    mean_gap = gaps.mean().item()
    if is_classifier:
        what = "score"
        gap = f"{mean_gap:.2g}"
    else:
        what = "log-probs"
        gap = f"a mean of {mean_gap:.2g} and at most {gaps.max():.2g}, over {len(ids) - 1} tokens"

    # The comparisons are written so that a gap of NaN fails them.
    quantised = trained["quantize"] != "none"
    if not rounded and not quantised and not mean_gap <= MAX_EXACT_GAP:
        problem = f"the export does not reload as the trained model: the gap in {what} is {gap}"
        raise MinirlError(f"{problem}. Nothing was written")
    if not mean_gap <= MAX_ROUNDED_GAP:
        problem = "the export is noticeably another model than the one that was trained"
        cause = "The adapters were trained on a 4-bit base" if quantised else "Try --dtype fp32"
        console.warn(f"{problem}. {cause}")

    chats = len(samples) - 1
    same = f"the same tokens for {chats} conversations" if chats else "there is no chat template"
    return [f"gap in {what} to the trained model: {gap}", f"chat rendering: {same}"]


def _tokenised_samples(tokenizer: Any, options: dict[str, Any]) -> list[list[int]]:
    """Return the ids of a plain text, and then of each conversation that the template takes.

    They come from transformers and not from `ChatFormat`, since other tools will get them that way.
    """
    samples = [tokenizer(as_text(_CHAT))["input_ids"]]
    if not tokenizer.chat_template:
        return samples
    for chat in (_CHAT[1:2], _CHAT[1:], _CHAT):
        try:
            ids = tokenizer.apply_chat_template(
                chat,
                add_generation_prompt=True,
                return_dict=False,
                **options,
            )
        except jinja2.TemplateError:  # some take no system turn
            continue
        samples.append(ids)
    return samples


def _check_tokenizer(export: ModelSource, expected: list[list[int]]) -> None:
    """Require the same ids from the export without options, which are its defaults by now."""
    trust = export.trust_remote_code
    with export.reading("the export"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(export.name, trust_remote_code=trust)
    if _tokenised_samples(tokenizer, {}) != expected:
        problem = "the export's tokenizer renders or splits a text otherwise than the run's"
        raise MinirlError(f"{problem}. Nothing was written")


@torch.no_grad()
def _trained_score(source: ModelSource, ids: list[int]) -> tuple[list[int], Tensor]:
    """Return the ids that a trained reward model can read, and its score for them."""
    model, _, _ = load.stock_model(source, "classifier", torch.float32, torch.device("cpu"))
    ids = _with_embeddings(model, ids)
    return ids, model(torch.tensor([ids]), use_cache=False).logits[0]


@torch.no_grad()
def _trained_logprobs(
    source: ModelSource,
    trained: dict[str, Any],
    tokenizer: Any,
    ids: list[int],
) -> tuple[list[int], Tensor]:
    """Return the ids that a trained policy can read, and their log-probs."""
    policy = _trained_policy(source, trained, tokenizer)
    ids = _with_embeddings(policy.model, ids)
    return ids, policy.logprobs(Batch([Example(ids[:1], [ids[1:]])]))[0]


def _trained_policy(
    source: ModelSource, trained: dict[str, Any], tokenizer: Any, use: ImageUse | None = None
) -> Policy:
    """Return the policy as training computes it: with its adapters unmerged, and on a 4-bit base if it had one."""
    lora = LoraSettings(rank=trained["lora"]["rank"] if source.base else 0)
    settings = ModelSettings(name=source.name, quantize=trained["quantize"], lora=lora)
    tokens = TokenUse(0, len(tokenizer))
    runtime = Runtime("cpu", "fp32")
    return load.load_model(source, "policy", runtime, settings, tokenizer=tokenizer, tokens=tokens, images=use)


def _exported_model(export: ModelSource, role: Role) -> Any:
    loader = getattr(transformers, export.auto_class(role))
    with export.reading("the export"):
        return loader.from_pretrained(export.name, dtype=torch.float32, trust_remote_code=export.trust_remote_code)


def _with_embeddings(model: Any, ids: list[int]) -> list[int]:
    """Return the ids for which the model has an embedding. A tokenizer may know more."""
    size = vocabulary.size(model)
    return [id for id in ids if id < size]


@torch.no_grad()
def _exported_outputs(export: ModelSource, ids: list[int], is_classifier: bool) -> Tensor:
    """Return the export's score for the ids, or their log-probs, from stock transformers."""
    model = _exported_model(export, "reward" if is_classifier else "policy")
    with export.reading("the export"):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    if is_classifier:
        return logits
    logprobs = logits[:-1].log_softmax(1)
    return logprobs[range(len(ids) - 1), ids[1:]]


@torch.no_grad()
def prove_images(source: ModelSource, config: dict[str, Any], folder: Path, *, is_exact: bool) -> str:
    """Return a line that says how closely the export matches `source` on an image, or raise.

    The export's side is its own processor, without options, and its own forward.
    """
    data = config["data"]
    tokenizer = source.tokenizer()
    chat = ChatFormat(tokenizer, load_processor=source.processor_loader(data["processor_kwargs"]))
    processor = chat.processor
    question = turn("user", f"{images.MARK}What is this?") | {"images": [processor.probe()]}
    ids = chat.prompt([question], **data["chat_template_kwargs"])
    start = len(ids) - 3  # the image's own tokens are not predicted
    policy = _trained_policy(source, config["model"], tokenizer, ImageUse(processor, is_certain=True))
    expected = policy.logprobs(Batch([Example(ids[:start], [ids[start:]])]))[0]
    del policy
    gc.collect()

    export = ModelSource(str(folder), "DEST", source.trust_remote_code)
    load_processor = export.processor_loader({})
    assert load_processor is not None
    parts = [question | {"content": images.in_parts(question)}]
    text = export.tokenizer().apply_chat_template(parts, add_generation_prompt=True, tokenize=False)
    inputs = load_processor().inputs([text], [[processor.probe().to_pil()]])
    if inputs["input_ids"][0].tolist() != ids:
        raise MinirlError("the export's processor gives an image other tokens than the run's. Nothing was written")
    logits = _exported_model(export, "policy")(**inputs, use_cache=False).logits[0, start - 1 : -1]
    gap = (logits.log_softmax(1)[range(len(ids) - start), ids[start:]] - expected).abs().mean().item()
    if is_exact and not gap <= MAX_EXACT_GAP:
        raise MinirlError(f"the export's log-probs after an image differ by {gap:.2g}. Nothing was written")
    return f"gap in log-probs after an image: a mean of {gap:.2g}"
