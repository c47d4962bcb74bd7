"""Seeded combinations of settings, each trained, resumed and given to the other commands, on CUDA.

Most settings change no kernel, but any of them can lead to a line that takes a tensor for the host's.
"""

import random

import pytest
import yaml

from minirl.cli import main
from minirl.models.quantization import import_bitsandbytes
from tests import toys

pytestmark = [pytest.mark.usefixtures("flash"), pytest.mark.filterwarnings("ignore:Paged optimizers")]

# Each list is one choice. Its entries are overrides, and each is dealt to some run before any is dealt again.
FOR_ALL = [
    ["", "model.precision=bf16", "model.precision=fp16-mixed", "model.precision=fp32"],
    ["", "model.lora.rank=4", "model.lora.rank=4 model.frozen_precision=bf16", "model.lora.rank=4 model.quantize=nf4"],
    ["", "model.activation_checkpointing=true", "model.activation_offloading=true", "train.micro_batch_tokens=40"],
    ["", "optimizer.name=adamw_8bit", "optimizer.name=torch.optim.SGD", "optimizer.weight_decay=0.1"],
    ["eval.samples=2", "eval.best=eval/loss", "eval.sets.more.path=ROWS", "data.as_chat=true"],
]
FOR_SAMPLING = [
    ["eval.temperature=0.5", "eval.temperature=0", "eval.completions=2", ""],
    ["", "rollout.top_k=5", "rollout.top_p=0.8", "rollout.stop=[e]", "rollout.batch_size=3"],
]
EPISODES = "data.as_chat=true rollout.environment=tests.rollout.worlds:Counting rollout.max_new_tokens=40"
FOR_REWARDS = [["", EPISODES, "rewards.judge.model=JUDGE", "rollout.min_length=3 rollout.missing_end_penalty=1"]]
BY_RECIPE = {
    "ppo": [
        "ppo.critic.mode=separate",
        "ppo.epochs=2 ppo.minibatches=2",
        "ppo.group_size=2 ppo.whiten_rewards=true",
        "ppo.kl_target=1",
    ],
    "grpo": [
        "grpo.resample=1 grpo.mask_truncated=true",
        "grpo.epochs=2 grpo.loss=cispo",
        "grpo.ratio=sequence grpo.normalize=sequence",
        "grpo.kl_coef=0 grpo.advantage=leave_one_out",
    ],
    "distill": ["", "distill.beta=0.5"],
    "dpo": ["dpo.loss=ipo dpo.ld_alpha=0.5", "dpo.loss=simpo"],
    "kto": [""],
    "bco": ["bco.embedding_model=MODEL"],
    "sft": ["model.add_tokens=[<new>]"],
    "reward": ["reward.centering=0.01"],
}
ALWAYS_IN_CI = "bco", "sft", "reward"  # for the embedder, new tokens and a model that cannot sample


def combinations():
    """Yield the runs. CI takes each that is the first to be dealt some entry, and a few recipes' own."""
    draw = random.Random(0)
    decks = {}
    dealt = set()

    def deal(choice):
        deck = decks.setdefault(tuple(choice), [])
        if not deck:
            deck += draw.sample(choice, len(choice))
        return deck.pop(0)

    for recipe, own_entries in BY_RECIPE.items():
        choices = list(FOR_ALL)
        if recipe in toys.SAMPLING:
            choices += FOR_SAMPLING
        if recipe in toys.ONLINE:
            choices += FOR_REWARDS
        for own in own_entries:
            entries = [deal(choice) for choice in choices]
            in_ci = recipe in ALWAYS_IN_CI or not dealt.issuperset(entries)
            dealt.update(entries)
            words = " ".join([own, *entries])
            if recipe in toys.ONLINE:
                words = words.replace("eval/loss", "eval/reward")
            marks = () if in_ci else pytest.mark.release
            yield pytest.param(recipe, words.split(), id=f"{recipe} {words}", marks=marks)


@pytest.mark.parametrize(("recipe", "overrides"), list(combinations()))
def test_settings_and_commands(recipe, overrides, toy, tmp_path, capsys):
    if {"model.quantize=nf4", "optimizer.name=adamw_8bit"} & set(overrides) and import_bitsandbytes() is None:
        pytest.skip("it needs bitsandbytes")
    judge = toys.save_model(tmp_path / "judge", kind="AutoModelForSequenceClassification", num_labels=1)
    rows = toy / "pairs.jsonl"
    run = tmp_path / "run"
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(toys.config(toy, recipe, run) | {"device": "auto"}))
    for name, path in {"ROWS": rows, "JUDGE": judge, "MODEL": toy / "model"}.items():
        overrides = [each.replace(name, str(path)) for each in overrides]
    overrides += ["data.eval_fraction=0.3"]
    commands = [
        ["run", config, *overrides, "train.steps=1"],
        ["run", config, *overrides],
        ["eval", run],
        ["export", run, tmp_path / "export"],
    ]
    if recipe in toys.SAMPLING:
        commands += [["check", "--sample", config, *overrides]]
    if recipe != "reward":
        commands += [["generate", run, "Hello", "--max-new-tokens=3"]]
    if recipe in ("sft", "distill"):
        commands += [["generate", run, "--prompts", rows, "-n", "2", "--max-new-tokens=3"]]
    for command in commands:
        status = main(list(map(str, command)))
        said = capsys.readouterr().err
        assert status == 0, f"{command}: {said}"
        assert "fails on that path" not in said
