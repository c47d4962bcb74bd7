"""Losses and gradient norms over several steps, against TRL's own trainers."""

import pytest
import trl
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from minirl.ops import DPO_LOSSES
from tests.parity.oracle import LABELLED, PAIRS, assert_same_curves
from tests.toy_tokenizers import TEMPLATES

PAIR_METRICS = "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"
SMOOTHING = {"robust": {"label_smoothing": 0.2}, "exo_pair": {"label_smoothing": 0.01}}
DPO = {name: ({name: 1.0}, SMOOTHING.get(name, {})) for name, loss in DPO_LOSSES.items() if loss.needs_reference} | {
    "mix": ({"sigmoid": 0.8, "bco_pair": 0.2, "sft": 0.5}, {"beta": 0.3}),
    "ld_alpha": ({"sigmoid": 1.0, "ipo": 0.1, "sft": 0.3}, {"ld_alpha": 0.4}),
    "discopop_tau": ({"discopop": 1.0}, {"discopop_tau": 0.5}),
}
# The others differ only in a formula, which tests/ops holds to its paper.
DPO_IN_CI = "sigmoid", "robust", "mix", "ld_alpha", "discopop_tau"


@pytest.mark.parametrize(
    "case", [case if case in DPO_IN_CI else pytest.param(case, marks=pytest.mark.release) for case in DPO]
)
def test_dpo(sides, case):
    weights, options = DPO[case]
    options = {"beta": 0.1} | options  # TRL's, for every loss
    ours = sides.ours("dpo", PAIRS, {"loss": weights} | options)
    losses = {"loss_type": list(weights), "loss_weights": list(weights.values())}
    theirs = sides.theirs("dpo", trl.DPOTrainer, trl.DPOConfig, PAIRS, **losses, **options)
    assert_same_curves(ours, theirs, *PAIR_METRICS)


def test_dpo_sft_term_alone(sides):
    ours = sides.ours("dpo", PAIRS, {"loss": "sft"})
    assert_same_curves(ours, sides.theirs("dpo", trl.DPOTrainer, trl.DPOConfig, PAIRS, loss_type=["sft"]))


@pytest.mark.parametrize(
    ("loss", "options", "their_options"),
    [
        ("cpo", {"label_smoothing": 0.1}, {}),
        ("simpo", {"beta": 2.0, "simpo_gamma": 0.8, "label_smoothing": 0.1}, {"loss_type": "simpo", "cpo_alpha": 0.0}),
    ],
    ids=["cpo", "simpo"],
)
def test_cpo_and_simpo(sides, loss, options, their_options):
    ours = sides.ours("dpo", PAIRS, {"loss": loss} | options)
    theirs = sides.theirs("dpo", CPOTrainer, CPOConfig, PAIRS, **options, **their_options)
    assert_same_curves(ours, theirs, "rewards/chosen", "rewards/rejected")


def test_orpo_odds_ratio(sides):
    """Without the SFT term, which TRL takes over the prompt too. Ours is the one that CPO's test compares."""

    class OddsOnly(ORPOTrainer):
        def concatenated_forward(self, model, batch):
            *rest, sft = super().concatenated_forward(model, batch)
            return *rest, 0 * sft

    ours = sides.ours("dpo", PAIRS, {"loss": {"orpo": 1, "sft": 0}, "beta": 0.5})
    theirs = sides.theirs("dpo", OddsOnly, ORPOConfig, PAIRS, beta=0.5)
    assert_same_curves(ours, theirs, "rewards/chosen", "rewards/rejected")


@pytest.mark.parametrize(
    ("loss", "options"),
    [("kto", {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.4}), ("apo_zero_unpaired", {})],
)
def test_kto(sides, monkeypatch, loss, options):
    monkeypatch.setattr("datasets.Dataset.shuffle", lambda rows, **_: rows)  # TRL has no switch for it
    ours = sides.ours("kto", LABELLED, {"loss": loss} | options)
    theirs = sides.theirs("kto", trl.KTOTrainer, trl.KTOConfig, LABELLED, loss_type=loss, **options)
    assert_same_curves(ours, theirs, *PAIR_METRICS)
    if loss == "kto":
        assert max(line["kl"] for line in ours) > 0.1  # or the baseline played no part


SFT = {
    "text": [{"text": pair["prompt"] + pair["chosen"]} for pair in PAIRS],
    "completion": [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS],
}


@pytest.mark.parametrize("layout", SFT)
def test_sft(sides, layout):
    rows = SFT[layout]
    assert_same_curves(sides.ours("sft", rows), sides.theirs("sft", trl.SFTTrainer, trl.SFTConfig, rows))


def test_sft_on_conversations(sides, tmp_path):
    """TRL is told by markers in the template which tokens are the assistant's. We find them without."""
    marked = "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}"
    turn = "{% if m.role == 'assistant' %}" + marked + "{% else %}{{ m.content + close }}{% endif %}"
    head = TEMPLATES["chatml"].partition("{% if tools %}")[0]
    template = tmp_path / "marked.jinja"
    template.write_text(head + "{% for m in messages %}{{ open(m.role) }}" + turn + "{% endfor %}")
    turns = ("user", "prompt"), ("assistant", "rejected"), ("user", "prompt"), ("assistant", "chosen")
    rows = [{"messages": [{"role": role, "content": pair[key].strip()} for role, key in turns]} for pair in PAIRS]
    options = {"assistant_only_loss": True, "chat_template_path": str(template)}
    assert_same_curves(sides.ours("sft", rows), sides.theirs("sft", trl.SFTTrainer, trl.SFTConfig, rows, **options))


@pytest.mark.parametrize(("margin", "column", "centering"), [(0, 0, 0), (0.25, 0.2, 0.05)])
def test_reward_model(sides, margin, column, centering):
    """TRL's margin comes from a column only."""

    def rows(base):
        return [pair | {"margin": base + column * n} for n, pair in enumerate(PAIRS)] if base or column else PAIRS

    ours = sides.ours("reward", rows(0), {"margin": margin, "centering": centering})
    options = {"center_rewards_coefficient": centering or None}
    theirs = sides.theirs("reward", trl.RewardTrainer, trl.RewardConfig, rows(margin), **options)
    assert_same_curves(ours, [line | {"rewards/margins": line["margin"]} for line in theirs], "rewards/margins")
