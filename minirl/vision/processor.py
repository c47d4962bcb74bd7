"""A model's processor: which tokens stand for an image, and which tensors its encoder takes."""

import importlib
import inspect
import json
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

# From its own module, since the top level of transformers 5.17 withholds it without torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from minirl import files
from minirl.errors import InputError, first_line
from minirl.images import Grid, ImageToken
from minirl.vision import pictures
from minirl.vision.pictures import Picture

_REMEMBERED_SIZES = 4096


class _Expansion(NamedTuple):
    """What takes the place of an image's one placeholder in a rendered text."""

    text: str
    placeholders: int  # how many of its tokens the encoder's output replaces
    grid: Grid | None


class Processor:
    def __init__(self, folder: Path, config: Any, tokenizer: Any, options: dict[str, Any], *, trusted: bool) -> None:
        """`options` are `data.processor_kwargs`. Some processors change the `tokenizer`."""
        kind = processor_class(config)
        parameters = inspect.signature(kind.__init__).parameters
        of_processor = parameters.keys() - {*kind.get_attributes(), "chat_template"}
        for_images = {name: value for name, value in options.items() if name not in of_processor}
        image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=trusted, **for_images)
        known = {*image_processor.valid_kwargs.__annotations__, *of_processor} - {"self", "kwargs"}
        unknown = sorted(options.keys() - known)
        if unknown:
            listed = ", ".join(sorted(known))
            raise InputError(f"data.processor_kwargs: the processor has no {unknown[0]}. It has {listed}")

        saved = kind.get_processor_dict(folder)[0] | options
        arguments: dict[str, Any] = dict.fromkeys(kind.get_attributes())  # those for video and sound stay None
        arguments |= {name: value for name, value in saved.items() if name in of_processor}
        self._stock = kind(**arguments | {"image_processor": image_processor, "tokenizer": tokenizer})
        self._call_options = for_images  # again, since a processor's own defaults would win
        self._own_options = {name: value for name, value in options.items() if name in of_processor}
        self._expansion = lru_cache(_REMEMBERED_SIZES)(self._expand)

        self.placeholder: str = str(self._stock.image_token)  # as the chat template writes it
        self.image_id: int = config.image_token_id
        settings = [image_processor.to_dict(), saved, type(image_processor).__name__]
        self.digest = files.digest(json.dumps(settings, sort_keys=True, default=str).encode())

    def inputs(self, texts: list[str], images: list[list[Image.Image]]) -> dict[str, Any]:
        """Return the model's own inputs for some rendered texts, each with its images."""
        try:
            return dict(
                self._stock(
                    text=texts,
                    images=images,
                    add_special_tokens=False,
                    padding=len(texts) > 1,
                    return_tensors="pt",
                    **self._call_options,
                )
            )
        except (ValueError, TypeError, ZeroDivisionError) as error:
            sizes = ", ".join(f"{image.width} x {image.height}" for row in images for image in row)
            raise InputError(f"the model's processor refuses an image of {sizes}: {first_line(error)}") from error

    def _expand(self, size: tuple[int, int]) -> _Expansion:
        inputs = self.inputs([self.placeholder], [[Image.new("RGB", size, "grey")]])
        ids = inputs["input_ids"][0].tolist()
        grid = None
        if "image_grid_thw" in inputs:
            _, rows, columns = inputs["image_grid_thw"][0].tolist()
            merged = self._stock.image_processor.merge_size
            grid = rows // merged, columns // merged
        text = self._stock.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return _Expansion(text, ids.count(self.image_id), grid)

    def expanded(self, text: str, shown: list[Picture]) -> str:
        """Return a rendered text with each picture's placeholder replaced by all of its tokens."""
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(shown):
            raise InputError(
                f"the chat template shows {len(rest)} images where the conversation has {len(shown)}. "
                "It may take none in turns of that role"
            )
        pairs = zip(shown, rest, strict=True)
        return first + "".join(self._expansion(picture.size).text + after for picture, after in pairs)

    def marked(self, ids: list[int], shown: list[Picture]) -> list[int]:
        """Return the ids of an expanded text, with an `ImageToken` where each picture begins."""
        ids = list(ids)
        places = [place for place, id in enumerate(ids) if id == self.image_id]
        expansions = [self._expansion(picture.size) for picture in shown]
        if len(places) != sum(each.placeholders for each in expansions):
            raise InputError("the text has an image's placeholder where there is no image")
        for picture, expansion in zip(shown, expansions, strict=True):
            ids[places[0]] = ImageToken(self.image_id, picture, expansion.grid)
            del places[: expansion.placeholders]
        return ids

    def probe(self) -> Picture:
        """Return a picture for the self-checks. It is wide, so that few tiles cover it."""
        noise = np.random.RandomState(0).randint(256, size=(4, 16, 3), dtype=np.uint8)
        return pictures.read(Image.fromarray(noise).resize((256, 64), Image.Resampling.NEAREST), None)

    def with_options(self, saved: dict[str, bytes]) -> dict[str, bytes]:
        """Return a processor's files, by name, with the run's options as their defaults."""
        if not self._call_options and not self._own_options:
            return saved
        configs = {name: json.loads(content) for name, content in saved.items()}
        of_processor = configs.setdefault("processor_config.json", {})
        of_processor |= self._own_options
        own = self._stock.image_processor.to_dict()
        for config in configs.get("preprocessor_config.json"), of_processor.get("image_processor"):
            if config is not None:
                # One option may have changed another setting, as `max_pixels` does `size`.
                config |= {name: own[name] for name in ("size", *config) if name in own}
                config |= self._call_options
        return {name: json.dumps(config, indent=2, default=dict).encode() for name, config in configs.items()}


def processor_class(config: Any) -> Any:
    """Return the family's processor, without its need for those of video and sound.

    Those cannot be made without torchvision.
    """

    kind = transformers.PROCESSOR_MAPPING[type(config)]
    if kind.__name__ == "PixtralProcessor" and not transformers.utils.is_torchvision_available():
        kind = _pixtral_without_torchvision()
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def _pixtral_without_torchvision() -> Any:
    """Its module takes one function from the torchvision backend's, which Pillow's has too."""
    package = "transformers.models.pixtral"
    backend = f"{package}.image_processing_pixtral"
    sys.modules[backend] = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[backend]
