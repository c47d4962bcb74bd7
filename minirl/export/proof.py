"""An export, loaded again by transformers alone and compared with the model that was trained."""

import gc
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers
from torch import Tensor

from minirl import console
from minirl.chat.messages import as_text, turn
from minirl.config.settings import LoraSettings, ModelSettings
from minirl.data.batch import Batch, Example
from minirl.errors import MinirlError
from minirl.models import load
from minirl.models.source import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.runtime import Runtime

EXACT = 0.01  # the mean gap in nats beyond which an export that rounds nothing is refused
ROUNDED = 0.05  # and beyond which one that does is warned of
_CHAT = [
    turn("system", "Answer in one sentence."),
    turn("user", "A train covers 132 km in 1.5 hours. How fast is it?"),
    turn("assistant", "It travels at 88 km/h, since 132 / 1.5 = 88."),
    turn("user", "Merci ! Et en mètres par seconde ?\n\n    print(88 / 3.6)"),
]


def prove(
    source: ModelSource, trained: dict[str, Any], options: dict[str, Any], folder: Path, *, rounded: bool
) -> list[str]:
    """What was found, to be shown. `trained` is the run's `model` section, and `options` are its chat template's.

    One model is in memory at a time.
    """
    exported = ModelSource(str(folder), "DEST", source.trust_remote_code)
    with exported.reading("the export"):
        reloaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    texts = _renderings(tokenizer := source.tokenizer(), options)
    if texts != _renderings(reloaded, {}):
        raise MinirlError(
            "the export's tokenizer renders or splits a text otherwise than the run's. Nothing was written"
        )
    classifier = exported.is_classifier()
    ids, expected = _trained(source, trained, texts[-1][: context_length(source.config())], tokenizer, classifier)
    gc.collect()
    gaps = (_stock(exported, ids, classifier) - expected).abs()
    mean, what = gaps.mean().item(), "score" if classifier else "log-probs"
    gap = f"a mean of {mean:.2g} and at most {gaps.max():.2g}, over {len(ids) - 1} tokens"
    gap = f"{mean:.2g}" if classifier else gap
    if not rounded and trained["quantize"] == "none" and not mean <= EXACT:
        raise MinirlError(
            f"the export does not reload as the trained model: the gap in {what} is {gap}. Nothing was written"
        )
    if not mean <= ROUNDED:
        cause = "The adapters were trained on a 4-bit base" if trained["quantize"] != "none" else "Try --dtype fp32"
        console.warn(f"the export is noticeably another model than the one that was trained. {cause}")
    same = f"the same tokens for {len(texts) - 1} conversations" if len(texts) > 1 else "there is no chat template"
    return [f"gap in {what} to the trained model: {gap}", f"chat rendering: {same}"]


def _renderings(tokenizer: Any, options: dict[str, Any]) -> list[list[int]]:
    """The tokens of a plain text, and then of each conversation that the template takes."""
    found = [tokenizer(as_text(_CHAT))["input_ids"]]
    for chat in (_CHAT[1:2], _CHAT[1:], _CHAT) if tokenizer.chat_template else ():
        try:
            found.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **options))
        except jinja2.TemplateError:  # some take no system turn
            continue
    return found


@torch.no_grad()
def _trained(
    source: ModelSource, trained: dict[str, Any], ids: list[int], tokenizer: Any, classifier: bool
) -> tuple[list[int], Tensor]:
    """As training computes it: with its adapters unmerged, and on a 4-bit base if it had one."""
    runtime = Runtime("cpu", "fp32")
    if classifier:
        model = load.stock_model(source, "classifier", torch.float32, runtime.device)[0]
    else:
        lora = LoraSettings(rank=trained["lora"]["rank"] if source.base else 0)
        settings = ModelSettings(name=source.name, quantize=trained["quantize"], lora=lora)
        policy = load.load_model(
            source, "policy", runtime, settings, tokenizer=tokenizer, tokens=TokenUse(0, len(tokenizer))
        )
        model = policy.model
    ids = [id for id in ids if id < model.get_input_embeddings().weight.shape[0]]
    if classifier:
        return ids, model(torch.tensor([ids])).logits[0]
    return ids, policy.logprobs(Batch([Example(ids[:1], [ids[1:]])]))[0]


@torch.no_grad()
def _stock(exported: ModelSource, ids: list[int], classifier: bool) -> Tensor:
    loader = getattr(transformers, exported.auto_class("reward" if classifier else "policy"))
    with exported.reading("the export"):
        model = loader.from_pretrained(exported.name, dtype=torch.float32, trust_remote_code=exported.trust_remote_code)
        logits = model(torch.tensor([ids])).logits[0]
    return logits if classifier else logits[:-1].log_softmax(1)[range(len(ids) - 1), ids[1:]]
