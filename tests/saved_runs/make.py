"""Saves tiny runs in the current format, with the steps that followed them. Run it once for each new format:

.venv/bin/python -m tests.saved_runs.make
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import minirl
from minirl.outputs import checkpoints
from tests import toys

RUNS = {recipe: (recipe, []) for recipe in toys.RECIPES} | {
    "ppo-separate": ("ppo", ["ppo.critic.mode=separate", "ppo.kl_target=0.1", "ppo.kl_horizon=8", "ppo.epochs=2"]),
    "ppo-lora": ("ppo", ["ppo.critic.mode=separate", "model.lora.rank=2", "data.as_chat=true"]),
    "reward-lora": ("reward", ["model.lora.rank=2", "data.as_chat=true"]),
}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive = Path(__file__).resolve().with_name(f"format-{checkpoints.FORMAT}.tar.xz")
    toys.without_report().start()
    # Saved paths are absolute. These must hold wherever the archive is unpacked.
    mock.patch("minirl.config.job.portable", lambda value, rule: value).start()
    mock.patch("minirl.models.pretrained.ModelSource.location", property(lambda source: source.name)).start()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        toys.make_world(Path())
        toys.save_model(
            "model",
            hidden_size=8,
            intermediate_size=8,
            num_attention_heads=2,
            num_key_value_heads=1,
            num_hidden_layers=1,
            tie_word_embeddings=True,
        )
        expected = {}
        for name, (recipe, overrides) in RUNS.items():
            minirl.run(toys.config(Path(), recipe, name), [*overrides, "optimizer.lr=0.01", "data.eval_fraction=0.2"])
            shutil.copytree(name, "further")
            steps = toys.lines(minirl.run("further/config.yaml", ["train.steps=4"]))
            expected[name] = [{k: v for k, v in line.items() if "accuracies" not in k} for line in steps]
            shutil.rmtree("further")
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        with tarfile.open(archive, "x:xz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
