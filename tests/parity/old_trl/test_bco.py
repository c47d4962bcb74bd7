from types import SimpleNamespace

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from trl.experimental.bco import BCOConfig, BCOTrainer

from minirl import ops
from minirl.recipe import Batch, Example
from minirl.recipes import bco
from tests.parity.oracle import LABELLED, assert_close, assert_same_curves


@pytest.fixture
def embeddings():
    """Desirable and undesirable prompts: unequal in number, and overlapping."""
    drawn = torch.randn(100, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return drawn[:30] + 0.6, drawn[30:]


def fitted(positive, negative):
    """Ours and scikit-learn's. By default that one stops short of the optimum."""
    ours = bco.logistic_regression(*(torch.nn.functional.pad(x, (0, 1), value=1.0) for x in (positive, negative)))
    theirs = LogisticRegression(class_weight="balanced", tol=1e-10, max_iter=1000)
    return ours, theirs.fit(torch.cat([positive, negative]).numpy(), [1] * len(positive) + [0] * len(negative))


@pytest.mark.parametrize("gap", [0, 5], ids=["overlapping", "separable"])
def test_logistic_regression(embeddings, gap):
    ours, theirs = fitted(embeddings[0] + gap, embeddings[1])
    assert_close(ours.tolist(), [*theirs.coef_[0].tolist(), theirs.intercept_.item()])


def test_curves_once_the_baseline_moves_after_the_step(sides):
    class MovesAfter(BCOTrainer):
        def bco_loss(self, *args, do_train):
            self.running.mean = float(self.running.mean)  # it starts as an integer
            result = super().bco_loss(*args, do_train=False)
            self.running.update(torch.cat(result[1:3]).detach())
            return result

    ours = sides.ours("bco", LABELLED, {"beta": 0.3})
    theirs = sides.theirs("bco", MovesAfter, BCOConfig, LABELLED, beta=0.3)
    assert_same_curves(ours, [line | {"baseline": line["delta"]} for line in theirs], "baseline")
    assert abs(ours[-1]["baseline"]) > 0.01


def test_losses_with_distribution_matching(sides, embeddings):
    (coefficients, classifier), prompts = fitted(*embeddings), torch.cat(embeddings)
    bounds = {"min_density_ratio": 0.3, "max_density_ratio": 2.0}
    labels = torch.arange(len(prompts)) % 3 == 0
    logps, reference = -20 * torch.rand(2, len(prompts), generator=torch.Generator().manual_seed(1))

    recipe = bco.Recipe.__new__(bco.Recipe)
    recipe.settings = bco.Settings(embedding_model="given", **bounds)
    recipe.run = SimpleNamespace(state={"prompt_classifier": coefficients.tolist()})
    recipe.embedder = lambda examples: prompts[[int(example.source) for example in examples]]
    examples = [Example([0], [[0]], label=label, source=str(n)) for n, label in enumerate(labels.tolist())]
    weights = recipe.weights(Batch(examples))
    assert_close(weights[~labels].aminmax()[:], torch.tensor([0.3, 2.0]).unbind())
    ours = ops.bco_loss(logps, reference, labels, baseline=0.4, undesirable_weights=weights)

    trainer = sides.trainer("bco", BCOTrainer, BCOConfig, LABELLED, **bounds)
    trainer.clf, trainer.running.mean = classifier, 0.4
    trainer.embedding_func, trainer.embedding_tokenizer = recipe.embedder, trainer.processing_class
    split = [x[rows] for x in (logps, reference, prompts.float()) for rows in (labels, ~labels)]
    assert_close(torch.cat([ours[labels], ours[~labels]]), trainer.bco_loss(*split, do_train=False)[0])
