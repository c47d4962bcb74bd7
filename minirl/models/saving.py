"""Writing a model as its makers shipped it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from minirl.models.source import GENERATION_CONFIG, ModelSource, quiet_transformers

_PROCESSOR = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"
_STALE = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$")  # buffers of older transformers


@dataclass(frozen=True)
class Extras:
    """What a checkpoint holds and a loaded model does not. It is read at the start, and saved as it was."""

    files: dict[str, bytes] = field(default_factory=dict)  # an image or sound processor's
    tensors: dict[str, Tensor] = field(default_factory=dict)  # such as the layers for multi-token prediction

    @classmethod
    def of(cls, source: ModelSource, model: Any, report: dict[str, Any] | None) -> "Extras":
        """Without transformers' `report` on loading the model, only the files."""
        base = source.base or source
        names = _PROCESSOR if any(hasattr(base.config(), f"{part}_config") for part in ("vision", "audio")) else ()
        files = {name: path.read_bytes() for name in names if (path := source.file(name) or base.file(name))}
        if report is None or type(model).__name__ not in (base.config().architectures or ()):
            return cls(files)
        ignored, own, tensors = model._keys_to_ignore_on_load_unexpected or (), set(model.state_dict()), {}
        for path in (path for path in base.weight_files() if path.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                for name in set(file.keys()) - own:
                    unused = name in report["unexpected_keys"] or any(re.search(each, name) for each in ignored)
                    if unused and not _STALE.search(name):
                        tensors[name] = file.get_tensor(name).clone()
        return cls(files, dict(sorted(tensors.items())))

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def save_model(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    # transformers refuses to save generation settings that it loads without complaint, such as top_k without
    # do_sample. They are the user's, so they are written as they came.
    generation = getattr(model, "generation_config", None)
    with quiet_transformers():
        if generation is None:
            model.save_pretrained(folder, state_dict=state)
            return
        model.generation_config = type(generation)()
        try:
            model.save_pretrained(folder, state_dict=state)
        finally:
            model.generation_config = generation
    generation.to_json_file(folder / GENERATION_CONFIG)
