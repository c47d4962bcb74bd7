"""Each GPU config at its models' real shapes, on its worst rows, against its card."""

import gc
import json
import re

import pytest
import torch

from minirl import config
from minirl.cli import main, tune, tune_worker
from minirl.data.batch import Batch
from minirl.errors import OutOfMemory
from minirl.runtime import Runtime
from minirl.train.memory import Estimator
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from tests import real_shapes, toys
from tests.cuda.selection import cases
from tests.stand_in.card import card, counting

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")
USABLE = 0.9  # of a card. The rest is for CUDA's context, kernels' workspaces and fragmentation
# FLOP and bytes per second, assumed for a slow card of each size. They give `tune` a clock made of counts.
RATES = {24e9: (60e12, 0.8e12), 80e9: (200e12, 1.6e12)}


@pytest.fixture
def tuning_here(monkeypatch, tmp_path):
    def in_this_process(setup, request):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        try:
            yield from tune_worker.measure(json.loads(json.dumps(request | {"config": setup.job.tree()})), tmp_path)
        except (OutOfMemory, torch.OutOfMemoryError):
            yield {"end": "out of memory"}

    monkeypatch.setattr(tune, "_run_worker", in_this_process)


def place(completions):
    return list(range(len(completions)))


def at_real_shape(name, folder, shape=None, **changes):
    """Overrides that give a config zeros in its models' shapes, and rows that fill `data.max_length`."""
    job = config.load(name)
    room = job.config.data.max_length - job.online * job.config.rollout.max_new_tokens
    text = "\N{SNOWMAN}" * (room // 3)  # three tokens each
    row = {"prompt": text, "answer": "1"} if job.online else {"prompt": "", "chosen": text, "rejected": f"No{text}"}
    if job.name == "sft":
        row = {"prompt": "", "completion": text}
    rows = [
        row | {"prompt": f"{row['prompt']}{n}", "question": f"{text}{n}"} for n in range(job.config.train.batch_size)
    ]
    model = real_shapes.save_zeros(folder / "model", shape or job.config.model.name, **changes)
    overrides = [f"model.name={model}", f"data.path={toys.write_rows(folder / 'rows.jsonl', rows)}"]
    overrides += ["data.subset=null", "data.eval_split=null", "data.eval_limit=null", "data.overlong=truncate"]
    overrides.append("data.eval_fraction=0")
    for key, reward in job.config.rewards.items():
        if reward.model:
            judge = real_shapes.save_zeros(
                folder / key, reward.model, "AutoModelForSequenceClassification", num_labels=1, **changes
            )
            overrides.append(f"rewards.{key}.model={judge}")
    if name.startswith("grpo"):  # a group of equal rewards would be left out of the update
        overrides.append(f"rewards.place.function={__name__}:place")
    card.memory = int(re.search(r"(\d+)gb", name)[1]) * 1e9
    return overrides


def peak_of_two_steps(name, overrides):
    job = config.load(name, overrides)
    setup = Setup(job)
    trainer = Trainer(setup)
    rows = setup.data.train
    batch = Batch(rows.take(range(job.config.train.batch_size)), "cuda")
    assert rows.lengths.min() >= 0.98 * (setup.max_length - job.online * job.config.rollout.max_new_tokens)
    batches = [Batch(batch.examples[:2], "cuda"), batch]  # the first only brings the optimizer's state
    for reference in trainer.run.references:
        reference.prepare(batches, 2)
    for batch in batches:
        metrics = trainer.step(batch, 1.0)
    estimate = Estimator(job, setup.start, "cuda", trainer.runtime.precision).footprint().total
    assert estimate == pytest.approx(tune_worker.held_bytes(trainer), rel=0.04)
    assert metrics.get("cut_fraction", 1) == 1
    assert "skipped" not in metrics
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("name", cases(toys.FOR_GPUS, in_ci=["grpo/1.5b-24gb"]))
def test_a_gpu_config_fits_its_card(name, tmp_path, weightless, capsys, refused):
    peak = peak_of_two_steps(name, at_real_shape(name, tmp_path))
    assert peak < USABLE * card.memory
    assert "out of memory" not in capsys.readouterr().err
    assert [reason for reason in refused if "sinks" not in reason or "20b" not in name] == []
    print(f"{name}: a peak of {peak / 1e9:.1f} GB")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("grpo/1.5b-24gb", {"num_hidden_layers": 2}, id="two layers"),
        pytest.param("dpo/7b-qlora-24gb", {}, id="offline", marks=pytest.mark.release),
        pytest.param("ppo/1.5b-lora-24gb", {}, id="online", marks=pytest.mark.release),
    ],
)
def test_tune_chooses_sizes_in_a_few_minutes(name, changes, tmp_path, weightless, tuning_here, monkeypatch, capsys):
    overrides = at_real_shape(name, tmp_path, **changes)

    products, traffic = RATES[card.memory]
    with counting() as counts:

        def clock(runtime=None):
            return counts.flops / products + counts.traffic.total() / traffic + counts.launches.total() * 1e-5

        monkeypatch.setattr(Runtime, "clock", clock)
        assert main(["tune", name, *overrides]) == 0
    said = capsys.readouterr().out
    assert config.load(name, said.splitlines()[-1].split())
    print(f"{name}: tune's work comes to {clock():.0f} s:\n{said}")
    assert clock() < 180  # which leaves two minutes for loading and compiling


@pytest.mark.release
@pytest.mark.parametrize(("name", "shape"), [("grpo/1.5b-24gb", "Qwen2.5-0.5B"), ("kto/7b-80gb", "Llama-3.1-8B")])
def test_other_sizes_fit_without_compiling(name, shape, tmp_path, weightless, capsys):
    overrides = [*at_real_shape(name, tmp_path, shape), "model.compile=false", "train.batch_size=12"]
    assert peak_of_two_steps(name, overrides) < USABLE * card.memory
    assert "out of memory" not in capsys.readouterr().err


def long_row_on_a_small_card(folder):
    name = "sft/8b-80k-qlora-24gb"
    overrides = at_real_shape(name, folder, num_hidden_layers=12)
    card.memory = 15e9
    return name, [*overrides, "model.activation_offloading=false", "train.batch_size=1"]


def test_a_long_row_that_does_not_fit_gets_tiles_and_then_offloading(tmp_path, weightless, capsys):
    peak_of_two_steps(*long_row_on_a_small_card(tmp_path))
    said = capsys.readouterr().err
    assert 0 < said.index("the MLPs in tiles") < said.index("activations in the host's memory")


@pytest.mark.release
def test_tune_finds_that_a_long_row_needs_offloading(tmp_path, weightless, tuning_here, capsys):
    name, overrides = long_row_on_a_small_card(tmp_path)
    assert main(["tune", name, *overrides, "--memory-limit=15GB"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("model.activation_offloading=true ")
