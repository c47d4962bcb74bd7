"""SFT and DPO with images, against TRL's own trainers."""

import datasets
import pytest
import transformers
import trl

from tests.parity.oracle import PAIRS, assert_same_curves
from tests.vision import tiny

ENDING = "<end_of_utterance>{{ '\\n' if message.role == 'user' }}{% endfor %}"


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
@pytest.mark.parametrize("vision", ["none", "all"])
def test_with_images(sides, tmp_path, recipe, vision):
    folder = tiny.save(tmp_path / "model", "idefics3")
    names = {"chosen": "chosen", "rejected": "rejected"} if recipe == "dpo" else {"completion": "chosen"}
    rows = []
    for number, pair in enumerate(PAIRS):
        tiny.picture(number, (24 + 8 * (number % 3), 24)).save(tmp_path / f"{number}.png")
        replies = {name: [{"role": "assistant", "content": pair[side].strip()}] for name, side in names.items()}
        rows.append(
            {"prompt": [{"role": "user", "content": "What?"}], "image": str(tmp_path / f"{number}.png"), **replies}
        )
    ours = sides.ours(recipe, rows, model={"name": str(folder), "train_vision": vision})

    def load():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        for part in model.model.vision_model, model.model.connector:
            part.requires_grad_(vision == "all")
        return model

    processor = transformers.AutoProcessor.from_pretrained(folder)
    # TRL also trains the line break after the end token.
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n{% endfor %}", ENDING)
    parts = {"model": load(), "processing_class": processor}
    parts["train_dataset"] = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    kinds = (trl.SFTTrainer, trl.SFTConfig) if recipe == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    if recipe == "dpo":
        parts["ref_model"] = load()
    assert_same_curves(ours, sides.theirs(recipe, *kinds, rows, parts=parts, max_length=None))
