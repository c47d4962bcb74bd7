"""An export's config and tokenizer in its base's own spelling, so that whatever reads the base reads the export.

transformers 5 saves them under new names. An older reader that misses `rope_theta` takes its default and says nothing.
"""

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minirl.errors import InputError
from minirl.files import run_of
from minirl.models.source import ModelSource
from minirl.runs.store import MODELS, RunStore
from minirl.runs.trained_model import start_of

_TOKENIZER = "tokenizer.json", "special_tokens_map.json", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json"
_COMPANIONS = "tokenizer.model", "LICENSE", "LICENSE.txt", "NOTICE"  # which transformers does not save again


def edit(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    change(keys := json.loads(path.read_bytes()))
    path.write_text(json.dumps(keys, indent=2) + "\n")


def _first_model(start: ModelSource) -> ModelSource:
    """Return the model that a chain of runs began with, as far back as it can be followed."""
    seen = set()
    with contextlib.suppress(InputError, KeyError):
        while start.folder.name.startswith(MODELS) and (run := run_of(start.folder)) and run not in seen:
            seen.add(run)
            start = start_of(RunStore.open(run).record, start.trust_remote_code)
    return start


def carry_over(start: ModelSource, export: ModelSource) -> None:
    """Rewrite the export's files as those of the model that it started from, with only what training changed."""
    start = _first_model(start)
    base, folder = start.base or start, export.folder
    for source in start, base:
        _copy(source, folder, [name for name in _COMPANIONS if not (folder / name).exists()])
    was, now = base.config().to_dict(), export.config().to_dict()
    if was["model_type"] != now["model_type"]:  # the text part alone, whose tokenizer's class is chosen by its type
        return
    keys = _with_changes(json.loads((base.folder / "config.json").read_bytes()), was, now)
    (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")

    ours, theirs = export.tokenizer(), start.tokenizer()
    source = start if start.file("tokenizer_config.json") else base
    _copy(source, folder, ["tokenizer_config.json"])
    if ours.get_vocab() == theirs.get_vocab():
        _copy(source, folder, list(_TOKENIZER))
    else:
        added = {str(id): token.__getstate__() for id, token in ours.added_tokens_decoder.items()}
        edit(folder / "tokenizer_config.json", lambda keys: keys.update(added_tokens_decoder=added))
    if (folder / "tokenizer.model").exists():  # it lacks the tokens that were added since it was made
        (folder / "added_tokens.json").write_text(json.dumps(ours.get_added_vocab(), indent=2))


def _copy(source: ModelSource, folder: Path, names: list[str]) -> None:
    for name in names:
        if path := source.file(name):
            shutil.copyfile(path, folder / name)


def _with_changes(written: dict[str, Any], was: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return a config as it was `written`, with what differs between its reading and the trained model's."""
    keys = {key: value for key, value in written.items() if key in now or key not in was}
    for key, value in now.items():
        if key == "_name_or_path" or (key in was and value == was[key]):
            continue
        inner = key.endswith("_config") and all(isinstance(each.get(key), dict) for each in (written, was, now))
        keys[key] = _with_changes(written[key], was[key], value) if inner else value
    return keys


def add_older_keys(folder: Path) -> None:
    """For a base that transformers 5 saved itself."""
    edit(folder / "config.json", _older_config)
    edit(folder / "tokenizer_config.json", _older_tokenizer)


def _older_config(config: dict[str, Any]) -> None:
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    rope = config.get("rope_parameters") or {}
    older = {}
    family = config.get("model_type", "")
    if "rope_theta" not in rope:  # each kind of layer has its own, which transformers 4 knew of these families alone
        if family.startswith("gemma3") and rope.get("sliding_attention"):
            older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = (rope.get("full_attention") or {}) if family.startswith(("gemma3", "olmo3")) else {}
    older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if family.startswith("gpt_neox") and rope:
        older |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in older}
    if rope.get("rope_type") == "longrope" and family == "phi3":  # it took these three and no others
        older["rope_scaling"] = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    config.update(older | config)
    for inner in config.values():
        if isinstance(inner, dict) and "model_type" in inner:
            _older_config(inner)


def _older_tokenizer(keys: dict[str, Any]) -> None:
    if keys.get("tokenizer_class") == "TokenizersBackend":
        keys["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(keys.get("extra_special_tokens"), list):
        keys["additional_special_tokens"] = keys.pop("extra_special_tokens")
