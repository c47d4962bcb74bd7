"""Counts of the tokens that a step feeds, and the results of the ways that feed more."""

import contextlib
import random

import pytest
import torch

from minirl.data import batch as batches
from minirl.data.batch import Batch, Example
from minirl.eval.evaluator import Evaluator
from minirl.metrics import Mean, pooled
from minirl.train.learner import Learner
from tests import toys
from tests.train.cases import for_release

TWO_EPOCHS = ["grpo.normalize=sequence", "grpo.epochs=2", "optimizer.weight_decay=0.1"]
SOMETIMES_EQUAL = """
def reward(prompts, completion_ids):
    return [sum(ids) % 7 * (int(prompt.split()[1][:-1]) in {}) for prompt, ids in zip(prompts, completion_ids)]
"""


@contextlib.contextmanager
def feeding(network):
    """For each forward pass, its tokens and whether it has gradients."""
    fed, embeddings = [], network.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, args, out: fed.append((args[0].numel(), out.requires_grad))):
        yield fed


def update_on_a_long_group(trainer, most=None):
    def loss(part):
        if most and part.tokens() > most:
            raise torch.OutOfMemoryError
        return trainer.learner.policy.logprobs(part), {}

    with feeding(trainer.learner.policy) as fed:
        metrics = trainer.learner.step(Batch([Example([1] * 400, [[n] * 64 for n in range(8)])]), loss, per="token")
    return [tokens for tokens, _ in fed], metrics


def test_a_group_stays_whole_under_auto_while_memory_allows(assemble):
    fed, whole = update_on_a_long_group(assemble("grpo"))
    assert fed == [400 + 8 * 63]
    for cut_fed, cut in (
        update_on_a_long_group(assemble("grpo"), most=600),
        update_on_a_long_group(assemble("grpo", "train.micro_batch_tokens=600")),
    ):
        assert max(cut_fed) <= 600
        assert cut == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize(
    ("varying", "more"),
    [(range(0, 10, 2), []), (range(0), TWO_EPOCHS), *for_release((range(0, 10, 2), TWO_EPOCHS), (range(0), []))],
)
def test_groups_with_equal_rewards_are_not_fed_and_the_update_is_the_same(
    assemble, tmp_path, monkeypatch, varying, more
):
    (tmp_path / "equal.py").write_text(SOMETIMES_EQUAL.format(varying))

    def two_steps():
        trainer = assemble("grpo", f"rewards.low.function={tmp_path}/equal.py:reward", "grpo.kl_coef=0", *more)
        with feeding(trainer.learner.policy) as fed:
            lines = [trainer.step() for _ in range(2)]
        return lines, trainer.learner.policy.model.state_dict(), sum(tokens for tokens, trains in fed if trains)

    lines, weights, tokens = two_steps()
    step, entropies = Learner.step, []

    def unskipping(*args, per, skip):
        entropies.append((metrics := step(*args, per=per))["entropy"])
        return metrics

    monkeypatch.setattr(Learner, "step", unskipping)
    all_lines, all_weights, all_tokens = two_steps()
    assert tokens < (0.7 if varying else 0.2) * all_tokens  # with none to learn from, one completion is still fed
    torch.testing.assert_close(weights, all_weights, rtol=0, atol=2e-5)
    for line, other, entropy in zip(lines, all_lines, entropies[:: len(entropies) // 2], strict=True):
        expected = other["loss"], other["grad_norm"], entropy
        assert (line["loss"], line["grad_norm"], line["entropy"]) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_separate_critic_is_fed_once(assemble):
    trainer = assemble("ppo", "ppo.critic.mode=separate")
    with feeding(trainer.recipe.critic) as fed:
        trainer.step()
    assert [trains for _, trains in fed] == [True]


@pytest.mark.parametrize("cause", ["memory", "overflow", "in_backward"])
def test_the_critics_gradient_is_there_however_the_update_is_made(assemble, cause):
    def step(*overrides, fails=False):
        trainer = assemble("ppo", "ppo.critic.mode=separate", "optimizer.max_grad_norm=null", *overrides)
        passes = []

        def fail_once(module, args, out):
            passes.append(out.requires_grad)
            if fails and out.requires_grad and sum(passes) == 1:
                if cause == "memory":
                    raise torch.OutOfMemoryError
                out.register_hook(lambda grad: grad * torch.inf)

        trainer.learner.policy.model.get_input_embeddings().register_forward_hook(fail_once)
        return trainer.step()["grad_norm"], trainer.recipe.critic.head.named_parameters()

    common = ["model.precision=fp16-mixed"] * (cause == "overflow")
    other = step("optimizer.in_backward=true") if cause == "in_backward" else step(*common, fails=True)
    torch.testing.assert_close(other, step(*common), rtol=1e-2 if common else 1e-4, atol=1e-5)


def test_the_reference_reads_a_prompt_once_for_its_own_and_a_mismatched_completion(assemble, fresh_cache):
    trainer = assemble("kto", "train.steps=1")
    own = trainer.batch(1)
    others = trainer.recipe.mismatched(own)
    with feeding(trainer.learner.policy) as fed:
        trainer.score_references()
    assert sum(tokens for tokens, _ in fed) == own.tokens() + sum(len(e.completions[0]) for e in others.examples) - 8
    for batch in own, others:
        expected = toys.own_logprobs(toys.make_model(), batch)
        torch.testing.assert_close(trainer.run.references[0].logprobs(batch), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipe", ["sft", "kto", "grpo", *for_release("dpo", "bco", "reward", "ppo", "distill")])
def test_an_evaluation_in_chunks_equals_one_in_a_single_batch(assemble, toy, monkeypatch, recipe):
    def evaluation(rows):
        monkeypatch.setattr(f"minirl.recipes.{recipe}.EVAL_ROWS", rows)
        trainer, sizes = assemble(recipe, f"data.eval_path={toy}/pairs.jsonl", "optimizer.lr=0.01"), []
        trainer.score_references()
        trainer.step()
        evaluate = trainer.recipe.evaluate
        monkeypatch.setattr(trainer.recipe, "evaluate", lambda batch: sizes.append(len(batch)) or evaluate(batch))
        return Evaluator(trainer).evaluate().metrics, sizes

    (whole, (total,)), (chunked, sizes) = evaluation(1000), evaluation(7)
    assert (max(sizes), sum(sizes)) == (7, total)
    if recipe == "kto":  # its baseline is estimated within each batch
        whole, chunked = ({k: v for k, v in m.items() if "logps" in k or "margin" in k} for m in (whole, chunked))
    assert whole
    assert chunked == pytest.approx(whole, rel=1e-4, abs=1e-4)


def test_pooling_weighs_a_mean_by_its_count_and_a_plain_number_by_its_rows():
    chunks = [
        (3, {"token": Mean(1.0, 10), "plain": 2.0, "rare": Mean(5.0, 1)}),
        (1, {"token": Mean(4.0, 20), "plain": 6.0}),
    ]
    assert pooled(chunks) == {"token": 3.0, "plain": 3.0, "rare": 5.0}


@pytest.mark.parametrize("seed", range(5))
def test_packing_is_first_fit_and_measures_each_row_twice(seed, monkeypatch):
    draw, seen, cost = random.Random(seed), [], batches._cost
    sizes, expected = [draw.randint(2, 120) for _ in range(300)], []
    for size in sorted(sizes, reverse=True):
        roomy = [part for part in expected if sum(part) + size <= 100]
        roomy[0].append(size) if roomy else expected.append([size])
    monkeypatch.setattr(batches, "_cost", lambda examples, padded: seen.append(len(examples)) or cost(examples, padded))
    parts = Batch([Example([1] * (size - 1), [[2]]) for size in sizes]).split(100, whole_rows=True, padded=False)
    assert [[len(e.prompt) + 1 for e in part.examples] for part in parts] == expected
    assert sum(seen) == 2 * len(sizes)
