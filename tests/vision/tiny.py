"""Tiny random image-text models, each with its family's own processor and chat template."""

import json
import re

import numpy as np
import torch
import transformers
from PIL import Image

from minirl.vision.processor import AutoImageProcessor, processor_class
from scripts import template_sweep
from tests import toys
from tests.toy_tokenizers import make_tokenizer

_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_ENCODER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_IMAGES = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 128, "longest_edge": 1200},
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}

# For each family: its template, its special tokens, its text part's family and further settings, its encoder, the
# config's other keys, and the settings of its image processor and of its processor.
FAMILIES = {
    "idefics3": (
        "smolvlm",
        {
            "image_token": "<image>",
            "fake": "<fake_token_around_image>",
            "whole": "<global-img>",
            "end": "<end_of_utterance>",
        },
        ("llama", {}),
        _ENCODER | {"image_size": 16, "patch_size": 4},
        {"scale_factor": 2},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"image_seq_len": 4},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        _QWEN_TOKENS,
        ("qwen2_5_vl_text", {"rope_parameters": _ROPE}),
        _QWEN_ENCODER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        {},
        _QWEN_IMAGES,
        {},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        _QWEN_TOKENS,
        ("qwen3_vl_text", {"rope_parameters": _ROPE, "head_dim": 8}),
        _QWEN_ENCODER | {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        {},
        _QWEN_IMAGES,
        {},
    ),
    "qwen3_5": (
        "qwen3_5_nothink",
        _QWEN_TOKENS,
        ("qwen3_5_text", {"rope_parameters": _ROPE}),
        _QWEN_ENCODER | {"patch_size": 4, "num_position_embeddings": 16},
        {},
        _QWEN_IMAGES,
        {},
    ),
    "gemma3": (
        "gemma3",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        ("gemma3_text", {}),
        _ENCODER | {"image_size": 16, "patch_size": 2},
        {"mm_tokens_per_image": 16},  # more than the window
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"image_seq_length": 16},
    ),
    "gemma4": (
        "gemma4",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        ("gemma4_text", {"use_bidirectional_attention": "vision"}),
        _ENCODER | {"patch_size": 2, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256},
        {},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
        {},
    ),
    "mistral3": (
        "mistral_large_4",
        {"image_token": "[IMG]", "row_end": "[IMG_BREAK]", "end": "[IMG_END]"},
        ("mistral", {}),
        _ENCODER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 8},
        {"spatial_merge_size": 2},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "llava": (
        "llava_next",
        {"image_token": "<image>"},
        ("llama", {}),
        _ENCODER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4},
        {},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16},
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
}


def save(folder, family, *, seed=0, kind="AutoModelForImageTextToText", **changes):
    template, tokens, (text_family, text), encoder, others, image_processor, processor = FAMILIES[family]
    tokenizer = make_tokenizer(bos=True)
    tokenizer.chat_template = (template_sweep.installed() / f"{template}.jinja").read_text()
    markup = re.findall(r"<\|?turn\|?>|<\w+_of_turn>|\[/?INST\]", tokenizer.chat_template)
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(sorted({*tokens.values(), *markup, *tiles}), special_tokens=True)
    tokenizer.save_pretrained(folder)
    named = {name: token for name, token in tokens.items() if name.endswith("_token")}
    if family.startswith("gemma"):
        _update(folder / "tokenizer_config.json", {"extra_special_tokens": named})
    _update(folder / "preprocessor_config.json", image_processor)
    _update(folder / "processor_config.json", processor)

    shape = toys.SHAPE | toys.FAMILIES.get(text_family, {}) | text | {"max_position_embeddings": 1024}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=shape | {"model_type": text_family, "eos_token_id": tokenizer.eos_token_id},
        vision_config=encoder | {"initializer_range": 0.2},
        **ids | others | changes,
    )
    torch.manual_seed(seed)
    model = getattr(transformers, kind).from_config(config)
    for weight in model.parameters():  # some projectors begin at 0, or too small for an image to matter
        if weight.dim() > 1:
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return folder


def _update(path, values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def picture(seed, size=(40, 24)):
    noise = np.random.RandomState(seed).randint(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.NEAREST)


def own_processor(folder):
    """The family's processor as transformers makes it, but for the parts that need torchvision."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = processor_class(config)
    parts = dict.fromkeys(kind.get_attributes()) | json.loads((folder / "processor_config.json").read_text())
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder)
    return kind(**parts)


def own_inputs(processor, messages, images, **options):
    def in_parts(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    messages = [each | {"content": in_parts(each["content"])} for each in messages]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def own_logprobs(model, inputs, ids, temperature=1.0):
    """The log-probs of `ids[1:]` from the model's own forward, given the processor's `inputs` for their images."""
    ids = torch.tensor([ids], device=model.device)
    inputs = {name: value.to(model.device) for name, value in inputs.items() if name != "attention_mask"}
    types = {name: (ids == model.config.image_token_id).long() for name in inputs if name.endswith("type_ids")}
    logits = model(**inputs | types | {"input_ids": ids}, use_cache=False).logits[0, :-1]
    return (logits.double() / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].float()
