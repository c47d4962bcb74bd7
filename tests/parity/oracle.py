"""Runs minirl and the published TRL on the same model and rows. tests/conftest.py has turned telemetry off."""

import datasets
import torch
import transformers
from accelerate.state import AcceleratorState

import minirl
from tests import toys

STEPS, BATCH, LR = 6, 4, 1e-3
# At Adam's usual 1e-8, a gradient that is only rounding noise moves its weight by the full rate, and the sides drift
# apart by an amount that depends on the processor.
EPSILON = 1e-6
PAIRS = toys.pairs(8)  # three epochs, so that the rows come back to a model that has learnt from them
PROMPTS, STOPS = [{"prompt": pair["prompt"]} for pair in PAIRS], list(range(200, 250))
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if label else "rejected"], "label": label}
    for pair, label in zip(PAIRS, [True, False, True, True, False, True, False, True], strict=True)
]


class Sides:
    def __init__(self, models, folder):
        self.models, self.folder = models, folder

    def model(self, recipe):
        return str(self.models / ("classifier" if recipe == "reward" else "model"))

    def ours(self, recipe, rows, settings=None, **sections):
        """The step lines. Each step takes several micro-batches."""
        tree = {
            "recipe": recipe,
            "output_dir": str(self.folder / "ours"),
            "device": "cpu",
            "model": {"name": self.model(recipe)},
            "data": {"path": str(toys.write_rows(self.folder / "rows.jsonl", rows)), "shuffle": False},
            "train": {"steps": STEPS, "batch_size": BATCH, "micro_batch_tokens": 100},
            "optimizer": {"lr": LR, "args": {"eps": EPSILON}},
            "eval": {"samples": 0},
        }
        return toys.lines(minirl.run(tree | ({recipe: settings} if settings else {}) | sections))

    def trainer(self, recipe, trainer, config, rows, *, parts=None, **options):
        AcceleratorState._reset_state(reset_partial_state=True)
        shared = {
            "output_dir": str(self.folder / "theirs"),
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "max_steps": STEPS,
            "per_device_train_batch_size": BATCH,
            "train_sampling_strategy": "sequential",
            "learning_rate": LR,
            "adam_epsilon": EPSILON,
            "lr_scheduler_type": "constant",
            "logging_steps": 1,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        kind = "AutoModelForSequenceClassification" if recipe == "reward" else "AutoModelForCausalLM"
        parts = parts or {}
        if "model" not in parts:
            parts = parts | {
                "model": getattr(transformers, kind).from_pretrained(self.model(recipe), dtype=torch.float32),
                "train_dataset": datasets.Dataset.from_list(rows),
                "processing_class": transformers.AutoTokenizer.from_pretrained(self.model(recipe)),
            }
        return trainer(args=config(**shared | options), **parts)

    def theirs(self, *args, **options):
        trainer = self.trainer(*args, **options)
        trainer.train()
        return [line for line in trainer.state.log_history if "grad_norm" in line]


def replaying(trainer, rollouts):
    """The two samplers draw different tokens, so TRL is given the completions that we drew."""

    class Replaying(trainer):
        def _generate_single_turn(self, *args, **options):
            self.eos_token_ids = [*STOPS, self.processing_class.eos_token_id]
            return (rollouts.pop(0), None, None) if trainer.__name__ == "GRPOTrainer" else rollouts.pop(0)

    return Replaying


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def assert_same_curves(ours, theirs, *metrics):
    names = "loss", "grad_norm", *metrics
    assert len(ours) == len(theirs) >= 3
    assert_close(*({name: [float(line[name]) for line in side] for name in names} for side in (ours, theirs)))
    # The same rows an epoch later. If the model had not moved, this would only have compared forward passes.
    assert max(abs(ours[2][name] / ours[0][name] - 1) for name in ("loss", "grad_norm") if ours[0][name]) > 0.01
