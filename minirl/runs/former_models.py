"""How runs that began in saved formats 1 and 2 load their models.

Loading has been mended since, in ways that change which weights a model has or trains. A run that
began before must go on as it began, or its checkpoints would not fit and its curves would jump.
"""

from pathlib import Path
from typing import Any

from minirl import console
from minirl.config.settings import ModelSettings
from minirl.models import families, lora, vocabulary
from minirl.models.families import BACKBONE, CAUSAL, IMAGE_TEXT
from minirl.models.source import GENERATION_CONFIG, PROCESSOR_TEMPLATE, ModelSource, Role
from minirl.models.vocabulary import TokenUse


class Format2Adapter(lora.SavedAdapter):
    def untie_head(self) -> bool:
        """Leave the starting model's head tied, since the run has trained a tied model."""
        return self.key != "model.name" and super().untie_head()


class Format2Source(ModelSource):
    """A model as format 2 loaded it, which merged an adapter of a tied head into both ends."""

    adapter_class = Format2Adapter
    quantizes_experts = False
    loads_encoders_whole = False

    def add_adapters(self, model: Any, settings: ModelSettings) -> None:
        """Add adapters as it did, which left a mixture's experts and MLPs without."""
        lora.add(model, settings.lora, lora.text_layers(model, settings.lora.targets, with_mlps=False))

    def takes_processors_template(self, tokenizer: Any) -> bool:
        return not tokenizer.chat_template

    def processor_loader(self, options: dict[str, Any]) -> None:
        """It read no images."""


class Format1Adapter(Format2Adapter):
    """An adapter as format 1 read it: by its own names and config, without what did not fit."""

    def rename(self, name: str) -> str:
        return name

    def target_saved_layers(self) -> None:
        pass

    def check_plain(self, trained: list[str]) -> None:
        self.refuse_all_but_lora(trained)

    def report_unmatched(self, cause: str, example: str) -> None:
        console.warn(f"{cause}. This run began without them, and goes on so. A new run would load them or stop")


class Format1Source(Format2Source):
    """A model as format 1 loaded it, which knew nothing of image parts or of untrained tokens."""

    adapter_class = Format1Adapter

    def optional_file(self, name: str) -> Path | None:
        """Return the file only if it is in the cache already. Two were not read at all."""
        if name in (GENERATION_CONFIG, PROCESSOR_TEMPLATE):
            return None
        path = self.folder / name
        return path if path.exists() else None

    def is_classifier(self) -> bool:
        """Return whether the weights are a classifier's, whatever an adapter's config says."""
        return families.has_classifier_weights(self.config())

    def auto_class(self, role: Role) -> str:
        """Return the text-only class where a family has one, which drops the image part."""
        if role == "critic" and self.base is None and not self.is_classifier():
            return BACKBONE
        auto_class = super().auto_class(role)
        if auto_class == IMAGE_TEXT and families.class_name(self.config(), CAUSAL):
            return CAUSAL
        return auto_class

    def check_causal(self) -> None:
        """Accept any config, since the run's weights have passed the test."""

    def embeddings_needed(self, model: Any, tokens: TokenUse) -> int:
        """Return as many as the model has, since it never grew."""
        return vocabulary.size(model)

    def add_adapters(self, model: Any, settings: ModelSettings) -> None:
        """Add adapters in the image part too, whether or not peft could load them again."""
        lora.add(model, settings.lora, _layers_of_all_parts(model, settings.lora.targets))

    def freeze(self, model: Any, train_vision: str) -> None:
        """Leave the image part open to training."""

    def token_rows(self, model: Any, auto_class: str, new: set[int], markup: frozenset[int]) -> list[int]:
        """Return no tokens, and say how many a new run would train."""
        ids = super().token_rows(model, auto_class, new, markup)
        if ids:
            console.note(
                f"the rows of {len(ids)} untrained tokens stay frozen, as this run began. A new run trains them"
            )
        return []

    def notes(self, model: Any) -> list[str]:
        if not families.class_name(self.config(), IMAGE_TEXT):
            return []
        has_image_part = families.decoder_path(model) is not None
        how = "with its image part open to training" if has_image_part else "without its image part"
        return [f"it goes on {how}, as this run began. A new run keeps that part as it is"]


def _layers_of_all_parts(model: Any, targets: list[str]) -> set[str]:
    """Return the layers that format 1 adapted. With fused experts, those named as attention's."""
    modules = dict(model.named_modules())
    if targets:
        return lora.targeted_layers(model, modules, targets)
    linear = lora.linear_layers(model, modules)
    if not families.has_fused_experts(model):
        return set(linear)
    in_attention = [name for name, classes in linear.items() if "Attention" in classes[1]]
    return lora.matching(linear, [name.rpartition(".")[2] for name in in_attention])
