"""Tiny random checkpoints of every text and image-text family in transformers.

They are for `family_sweep.py`. Each is the family's default config, shrunk by the names of its
settings, so that a new family needs no code here unless its sizes depend on each other.
"""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT

from minirl.models.source import without_hub_kernels
from tests.toy_tokenizers import make_tokenizer
from tests.toys import VOCABULARY

FAMILIES = sorted({*CAUSAL, *IMAGE_TEXT})
MOST_PARAMETERS = 30_000_000

# Patterns for the names that families give to the same settings.
WIDTH = "hidden_size|d_model|n_embd|embed_dim|emb_dim"
HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?)|num_key_value_heads|num_kv_heads"
DEPTH = r"(\w+_)?num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth|layers|num_blocks"
LAYER_NUMBERS = r"\w+_(indexes|idxs|indices|layer_ids)|(moe|mlp_only|cross_attention|index)_layers"
# The most that a setting may be, by the first pattern that matches its name. Windows are shorter
# than the sweep's rows.
LIMITS = {
    r"(?!mel_|audio_|additional_)\w*vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r"\w*num_key_value_heads|num_kv_heads|n_groups?|num_expert_group|topk_group|first_k_dense_replace": 1,
    r"num_dense_layers": 1,
    HEADS + r"|linear_num_\w+_heads|num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"\w*num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"sliding_window(_size)?|attention_(chunk|window)_size": 12,
    r"(mamba_)?chunk_size|\w*(d_state|state_size)|linear_\w*head_dim": 16,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|lora_rank)|d_ff|dff|dim_ff|d_inner|mlp_dim": 32,
    r"\w*(_hidden_size|_hidden_dim|_channels|projection_dim|per_layer_input|expert_dim)": 32,
    r"output_dim|mm_embed_dim|output_proj_dims": 32,
    r"max_position_embeddings|n_positions|position_embedding_size|codebook_size|num_embeddings": 1024,
}
# Settings that replace the shrunk ones, by the `model_type` of a config or of a part of one.
_MAMBA = {"mamba_d_head": "auto", "mamba_n_heads": 8}
_CONV = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KV |= {"num_kv_shared_layers": 2, "head_dim": 32, "hidden_size": 64}
_HALF_ROTARY = {"hidden_size": 256, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
EXCEPTIONS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 32, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 64},
    "gemma4_unified_text": _SHARED_KV | {"global_head_dim": 64},
    "glm4v_moe_text": _HALF_ROTARY,
    "glm4v_text": _HALF_ROTARY,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONV | {"full_attn_idxs": [1]},
    "lfm2_moe": _CONV,
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 128},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "step3p5": {"sliding_window": 12},
    "zamba2": {"mamba_headdim": 40, "attention_hidden_size": 320},
}
# Parts that a family ships with, and that its default config leaves out.
PARTS = {"gemma4": {"vision_config": {}}, "gemma4_unified": {"vision_config": {}}}


def auto_class(family: str) -> type:
    """Return the auto class for the model that the family's makers ship."""
    if family in IMAGE_TEXT:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def integers(settings: dict, pattern: str) -> dict[str, int]:
    """Return the integer settings whose names match `pattern`."""
    found = {}
    for key, value in settings.items():
        if type(value) is int and re.fullmatch(pattern, key):
            found[key] = value
    return found


def fewer_layers(settings: dict) -> dict:
    """Return the changes that keep only the first layer of each kind, and the last layer."""
    depths = integers(settings, DEPTH)
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple)}
    depth = max(depths.values(), default=len(lists.get("layers_block_type", ())))
    if depth <= 2:
        return {}

    # A list tells layers apart by naming some of them, or by having an entry for each.
    layer_numbers = {}
    per_layer = {}
    for key, value in lists.items():
        if re.fullmatch(LAYER_NUMBERS, key):
            layer_numbers[key] = value
        elif len(value) == depth:
            per_layer[key] = value
    first_of_kind = {}
    for layer in range(depth):
        entries = [value[layer] for value in per_layer.values()]
        named = [layer in value for value in layer_numbers.values()]
        first_of_kind.setdefault(str(entries + named), layer)
    firsts = list(first_of_kind.values())[:4]
    kept = sorted({*firsts, depth - 1})

    changes = {key: min(value, len(kept)) for key, value in depths.items()}
    for key, value in per_layer.items():
        changes[key] = [value[layer] for layer in kept]
    for key, value in layer_numbers.items():
        changes[key] = [kept.index(layer) for layer in value if layer in kept]
    return changes


def narrower(settings: dict) -> dict:
    """Return the changes that leave two heads of the family's own size, as its RoPE expects."""
    widths = integers(settings, WIDTH)
    if not widths:
        return {}
    heads = integers(settings, HEADS)
    old_width = widths.get("hidden_size") or max(widths.values())
    head_count = heads.get("num_attention_heads") or max(heads.values(), default=0)
    head_size = settings.get("head_dim") or (old_width // head_count if head_count else 32)
    even_size = head_size + head_size % 2
    new_width = 64 if "qk_rope_head_dim" in settings else 2 * even_size

    # Any other size that equals the width is taken to depend on it.
    sizes = integers(settings, r"(?!.*(vocab|intermediate|ffn)).*(_size|_dim|_width)")
    dependent = [key for key, value in sizes.items() if value == old_width]
    return dict.fromkeys([*widths, *dependent], new_width)


def shrink(config: transformers.PreTrainedConfig, tokens: dict) -> dict:
    """Return the settings of a tiny `config`.

    `tokens` collects the special tokens' ids, so that each has one id in all parts of the config.
    """
    settings = config.to_dict()
    for key in "per_layer_config", "kv_source_layers":  # they are made again from the layers' types
        settings.pop(key, None)

    small = settings | fewer_layers(settings)
    for pattern, limit in reversed(LIMITS.items()):
        for key, value in integers(settings, pattern).items():
            small[key] = min(value, limit)
    small |= narrower(settings)
    if "vocab_size" in settings:
        small["vocab_size"] = VOCABULARY
    ungrouped = settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads")
    if ungrouped and small["num_key_value_heads"]:
        small["num_key_value_heads"] = small["num_attention_heads"]

    for key, value in settings.items():
        part = vars(config).get(key)
        is_token = re.fullmatch(r"\w+_token_(id|index)|(image|im|point|center)_\w+_id", key)
        if isinstance(part, transformers.PreTrainedConfig):
            small[key] = shrink(part, tokens)
        elif is_token and value is not None:
            small[key] = tokens.setdefault(key, VOCABULARY - len(tokens))

    if "text_config" in small:  # what the other parts put out joins the text's embeddings
        for key in "vision_config", "audio_config":
            for name in integers(small.get(key) or {}, "(out|text)_hidden_size"):
                small[key][name] = small["text_config"]["hidden_size"]
    return small | EXCEPTIONS.get(config.model_type, {})


def save_tiny(family: str, folder: Path) -> None:
    """Write a tiny random checkpoint of the family, with a tokenizer, or raise if none results."""
    tokenizer = make_tokenizer()
    loader = auto_class(family)
    default = transformers.AutoConfig.for_model(family, **PARTS.get(family, {}))
    tokens = {
        "bos_token_id": 0,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = type(default).from_dict(shrink(default, tokens))
    with without_hub_kernels():
        with torch.device("meta"):
            size = loader.from_config(config).num_parameters()
        if size > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")

        torch.manual_seed(0)
        model = loader.from_config(config, dtype=torch.float32)
        # With noise, positions and masks matter, and no branch starts at zero.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

        _, report = loader.from_pretrained(folder, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"it reloads without {min(report['missing_keys'])}")
