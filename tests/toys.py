"""Tiny random models and made-up data."""

import json
import random
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file

from minirl.allocation import BatchSize
from minirl.config import load
from minirl.data.batch import Batch, Example
from minirl.engine.generator import Engine
from minirl.files import shipped_configs, shipped_recipes
from minirl.models.source import without_hub_kernels
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from tests.toy_tokenizers import make_tokenizer

RECIPES = shipped_recipes()
ONLINE = ["ppo", "grpo"]  # those that learn from rewards
SAMPLING = [*ONLINE, "distill"]
FOR_GPUS = [name for name in shipped_configs() if name.endswith("gb")]
VOCABULARY = 384

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large enough that positions and masks matter
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_SLIDING = {"sliding_window": 12, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
# The windows are longer than the start-up probe, and shorter than the tests' rows.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 12},
    "mixtral": {"num_local_experts": 4},
    "gemma2": _SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _SLIDING,
    "gpt_oss": _SLIDING
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}},
    "glm4_moe": {"head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "smollm3": {},
    "gpt2": {"num_key_value_heads": None},
    "gptj": {"num_key_value_heads": None, "rotary_dim": 4},
    "gpt_neox": {"num_key_value_heads": None},
    "opt": {"num_key_value_heads": None, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "bloom": {"num_key_value_heads": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "qwen3_5_text": _LINEAR | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
    "gemma4_text": _SLIDING
    | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4}
    | {"pad_token_id": 0},
    "olmo3": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 4}
    | {"mamba_chunk_size": 16, "num_local_experts": 4, "shared_intermediate_size": 16, "logits_scaling": 4.0},
}
MIXTURES = ["qwen3_moe", "gpt_oss", "mixtral", "glm4_moe"]
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
# Families that ship with an image encoder: the family of the text part, and the encoder's shape.
WITH_VISION = {
    "gemma3": ("gemma3_text", _VISION | {"image_size": 32}),
    "gemma4": ("gemma4_text", _VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}),
    "mistral3": ("mistral", _VISION | {"model_type": "pixtral", "image_size": 8}),
    "qwen3_5": ("qwen3_5_text", _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
}


def make_model(family="llama", *, seed=0, kind="AutoModelForCausalLM", **changes):
    text, vision = WITH_VISION.get(family, (family, None))
    options = SHAPE | FAMILIES.get(text, {})
    options = {k: v for k, v in options.items() if v is not None or k.endswith("_id")} | changes
    if vision:
        kind = "AutoModelForImageTextToText"
        options = {"text_config": options | {"model_type": text}, "vision_config": dict(vision)}
    torch.manual_seed(seed)
    with without_hub_kernels():
        return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(family, **options)).eval()


def save_model(folder, family="llama", *, tokenizer=None, **changes):
    tokenizer = tokenizer or make_tokenizer()
    make_model(family, **{"eos_token_id": tokenizer.eos_token_id} | changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_base_model(folder, family="llama", **changes):
    """A model that has never seen a chat: it has no template, and its rows for the template's tokens are all alike."""
    tokenizer = make_tokenizer(template=None)
    model = make_model(family, **{"eos_token_id": tokenizer.eos_token_id} | changes)
    unseen = [id for id in tokenizer.added_tokens_decoder if id != tokenizer.eos_token_id]
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        layer.weight.data[unseen] = layer.weight.data.mean(0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def random_batch(seed=0, sizes=(1, 2, 3, 2), longest=20):
    """One row for each of `sizes`, with that many completions."""
    draw = random.Random(seed)

    def tokens():
        return [draw.randrange(VOCABULARY) for _ in range(draw.randint(1, longest))]

    return Batch([Example(tokens(), [tokens() for _ in range(size)]) for size in sizes])


def own_logprobs(model, batch, temperature=1.0):
    """The plainest way: the model's own forward, on one sequence at a time."""
    rows = []
    for example in batch.examples:
        for completion in example.completions:
            logits = model(torch.tensor([example.prompt + completion])).logits[0, len(example.prompt) - 1 : -1]
            logps = (logits.double() / temperature).log_softmax(-1)[range(len(completion)), completion]
            rows.append(torch.nn.functional.pad(logps, (0, batch.width - len(completion))))
    return torch.stack(rows).float()


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pairs(count=10):
    draw = random.Random(0)

    def some(words):
        return "".join(f" {draw.choice(words.split())}" for _ in range(draw.randint(1, 5)))

    return [
        {
            "prompt": f"Review {n}:{some('the film was this a play')}",
            "chosen": some("good fine great"),
            "rejected": some("bad dull poor"),
        }
        for n in range(count)
    ]


REWARDS = """
def low_ids(completion_ids):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
"""


def make_world(folder):
    save_model(folder / "model")
    save_model(folder / "teacher", seed=1, hidden_size=64)
    write_rows(folder / "pairs.jsonl", pairs())
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def config(world, recipe, output_dir):
    """Ten rows in batches of four: an epoch is three steps (unpaired: five), and its last is short."""
    tree = {
        "recipe": recipe,
        "output_dir": str(output_dir),
        "device": "cpu",
        "model": {"name": str(world / "model"), "lora": {"alpha": None}},  # the tests' rates suit a scale of 2
        "data": {"path": str(world / "pairs.jsonl"), "max_length": 128},
        "train": {"steps": 2, "batch_size": 4},
        "optimizer": {"lr": 1e-3},
        "eval": {"samples": 0},
    }
    if recipe in SAMPLING:
        # Some rows stop early, so that lengths are uneven.
        tree["rollout"] = {"max_new_tokens": 6, "temperature": 0.8, "stop_token_ids": list(range(300, 340))}
    if recipe in ONLINE:
        tree["rewards"] = {"low": {"function": f"{world}/rewards.py:low_ids"}}
    if recipe == "grpo":
        tree["grpo"] = {"group_size": 3, "kl_coef": 0.05}
    if recipe == "distill":
        tree["distill"] = {"teacher": str(world / "teacher")}
    return tree


def tiny_overrides(name, world, folder):
    """What puts the toy model and a few rows into a shipped GPU config."""
    rows = [row | {"question": row["prompt"], "answer": "1"} for row in pairs(16)]
    overrides = [f"model.name={world}/model", f"data.path={write_rows(folder / 'rows.jsonl', rows)}", "eval.samples=1"]
    overrides += ["data.subset=null", "data.eval_split=null", "data.eval_limit=null", "data.max_length=128"]
    overrides += ["train.batch_size=8"]
    if name.startswith("ppo"):
        judge = save_model(folder / "judge", kind="AutoModelForSequenceClassification", num_labels=1)
        overrides.append(f"rewards.preference.model={judge}")
    if name.startswith("grpo"):  # no answer is right, so that alone would leave nothing to learn
        overrides += [f"rewards.low.function={world}/rewards.py:low_ids", "grpo.group_size=2"]
    return overrides + ["rollout.max_new_tokens=8"] * name.startswith(("ppo", "grpo"))


def assemble(world, recipe, output_dir, *overrides):
    """A trainer, as it is before step 1."""
    return Trainer(Setup(load(config(world, recipe, output_dir), overrides)))


def engine(policy, batch_size, **options):
    return Engine(policy, BatchSize("batch_size", batch_size, policy.model.device), **options)


def without_report():
    """Drawing a report takes longer than a tiny run."""
    return mock.patch("minirl.runs.report.write_report", lambda runs, out: None)


def lines(run, *, evaluations=False):
    """A run's step lines or its evaluation lines, without what depends on the clock."""
    folder = Path(getattr(run, "output_dir", run))
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    timed = "step_seconds", "tokens_per_second", "peak_memory_gb", "time/"
    return [{k: v for k, v in r.items() if not k.startswith(timed)} for r in records if ("lr" not in r) == evaluations]


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def weights(run):
    """Every tensor of a run's final models."""
    folder = Path(getattr(run, "output_dir", run))
    paths = [path for name in ("policy", "value", "reward") for path in (folder / name).glob("*.safetensors")]
    assert paths
    return {f"{path.relative_to(folder)}:{name}": x for path in paths for name, x in load_file(path).items()}


def assert_same_run(one, other):
    """Bit for bit."""
    assert lines(one) == lines(other)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def assert_same_curve(one, other, *, evaluations=False):
    """Up to rounding."""
    ours, theirs = lines(one, evaluations=evaluations), lines(other, evaluations=evaluations)
    assert ours
    # At step 1 every reward is 0 up to rounding, so which side wins is rounding too.
    ours, theirs = ([{k: v for k, v in r.items() if "accuracies" not in k} for r in run] for run in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
