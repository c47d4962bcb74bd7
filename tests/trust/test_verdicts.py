"""A verdict compares the same untrained rows under the same conditions, and nothing unscored improves it."""

import json
import math
from pathlib import Path

import pytest
import torch

import minirl
from minirl import ops
from tests import toys

# Rewards that know whether training has begun, and so play a model that has changed.
REWARDS = """
trained = False


def staged(before, after):
    def reward(n, trainer_state):
        global trained
        trained |= trainer_state.global_step < trainer_state.max_steps
        return [eval(after if trained else before, {"n": each}) for each in n]
    return reward


def by_step(completions, trainer_state):
    return [trainer_state.global_step + len(text) / 100 for text in completions]


def listed(values):
    return lambda completions: [values[place % len(values)] for place in range(len(completions))]


def falling(scores):
    steps = set()

    def reward(completions, trainer_state):
        if trainer_state.global_step < trainer_state.max_steps:
            steps.add(trainer_state.global_step)
            return list(map(len, completions))
        given = scores[len(steps)]
        return [given[place % len(given)] for place in range(len(completions))]
    return reward
"""


@pytest.fixture
def rated(run):
    Path("staged.py").write_text(REWARDS)
    toys.write_rows("train.jsonl", [{"prompt": f"Train {n}", "n": 0} for n in range(4)])
    toys.write_rows("held.jsonl", [{"prompt": f"Held {n}", "n": n} for n in range(40)])

    def rated(function, *overrides, recipe="grpo", **args):
        reward = {"function": f"staged.py:{function}", "args": args or None}
        data = "data.path=train.jsonl", "data.eval_path=held.jsonl"
        return run(recipe, *data, ("rewards.low", reward), *overrides)

    return rated


def table(result):
    return {r["metric"]: r for r in json.loads((result.output_dir / "evaluation.json").read_text())}


def test_a_model_that_stops_answering_is_not_better(rated):
    found = table(rated("staged", "eval.completions=2", before="float(n < 20)", after="1.0 if n < 20 else None"))
    for metric in "reward", "greedy/reward", "pass@2":
        assert [found[metric][key] for key in ("n", "before", "after", "verdict")] == [20, 1, 1, "no clear difference"]
    assert [found["unrated"][key] for key in ("n", "before", "after", "verdict")] == [40, 0, 0.5, "worse"]


def test_answering_only_when_right_is_no_gain(rated):
    """It is right on half of the rows both times, but not on the same half."""
    found = table(rated("staged", before="float(n % 2)", after="1.0 if n < 20 else None"))["reward"]
    assert (found["before"], found["after"], found["verdict"]) == (0.5, 1, "no clear difference")


def test_a_real_gain_counts_though_some_rows_go_unrated(rated):
    assert table(rated("staged", before="0.0", after="1.0 if n < 36 else None"))["reward"]["verdict"] == "better"


def test_a_penalty_that_goes_unrated_does_not_raise_the_total(rated):
    other = "rewards.other.function=staged.py:listed", "rewards.other.args={values: [1]}"
    found = table(rated("staged", *other, before="-1.0", after="-1.0 if n < 10 else None"))
    assert (found["reward"]["n"], found["reward"]["after"]) == (10, found["reward"]["before"])
    assert found["unrated/low"]["verdict"] == "worse"


def test_both_models_are_scored_under_the_same_state(rated):
    result = rated("by_step", "optimizer.lr=1e-30")
    for record in *table(result).values(), *minirl.evaluate(result.output_dir):
        assert record["before"] == record["after"]


@pytest.mark.with_report
def test_trained_rows_are_left_out_and_counted(run, command):
    respaced = [row | {"prompt": row["prompt"].replace(" ", "  ")} for row in toys.pairs(10)]
    toys.write_rows("held.jsonl", respaced + toys.pairs(15)[10:])
    result = run("dpo", "data.eval_path=held.jsonl", "eval.sets.more.path=held.jsonl")
    assert {record["n"] for record in minirl.evaluate(result.output_dir)} == {5}
    shown = [Path("runs/a", name).read_text() for name in ("report.html", "policy/README.md")]
    for text in *shown, command("eval", "runs/a")[1]:
        assert "eval: 10 rows are left out" in text and "more: 10 rows are left out" in text
    assert command("eval", "runs/a", "data.eval_path=pairs.jsonl", "eval.sets=null")[0] == 2


def test_overrides_do_not_bring_trained_rows_into_an_evaluation(run):
    toys.write_rows("pairs.jsonl", toys.pairs(40))
    run("sft", "data.eval_fraction=0.25", "data.as_chat=true")
    for override in "seed=1", "data.system=Hello", "data.eval_fraction=0.9", "data.eval_path=pairs.jsonl":
        assert minirl.evaluate("runs/a", [override])[0]["n"] == 10, override
    toys.write_rows("pairs.jsonl", toys.pairs(50))
    with pytest.raises(minirl.InputError, match="no telling which were held out"):
        minirl.evaluate("runs/a")


def test_an_offline_run_may_reply_at_length_and_the_table_says_when_it_is_cut(run, command):
    toys.save_model("model", max_position_embeddings=2048)
    Path("long.py").write_text("def reward(completion_ids):\n    return [max(map(len, completion_ids))] * 2\n")
    toys.write_rows("sums.jsonl", [{"prompt": "1 + 1"}, {"prompt": "2 + 2"}])
    run("sft")
    overrides = "eval.sets.sums.path=sums.jsonl", "rewards.long.function=long.py:reward", "eval.temperature=0"
    assert minirl.evaluate("runs/a", overrides)[0]["before"] == 512
    assert "100% of replies before" in command("eval", "runs/a", *overrides, "rollout.max_new_tokens=2")[1]


BEST = "train.steps=4", "eval.every=1", "eval.best=eval/reward"


@pytest.mark.parametrize(
    ("best", "lora"),
    [(0, 2), (2, 0), pytest.param(0, 0, marks=pytest.mark.release), pytest.param(2, 2, marks=pytest.mark.release)],
)
def test_the_best_step_is_published(rated, command, best, lora):
    scores = [[float(step == best)] for step in range(5)]
    result = rated("falling", *BEST, "eval.patience=2", f"model.lora.rank={lora}", scores=scores)
    assert result.step == best + 2
    assert f"step {best} was chosen as the best on these rows" in Path("runs/a/policy/README.md").read_text()
    steps = f"train.steps={best or 1}", f"optimizer.lr={1e-3 if best else 0}", "output_dir=runs/b"
    shorter = rated("falling", *steps, f"model.lora.rank={lora}", scores=scores)
    torch.testing.assert_close(toys.weights(result), toys.weights(shorter), rtol=0, atol=0)
    assert "was chosen as the best" in command("eval", "runs/a")[1]


def test_the_table_is_the_best_steps(run):
    result = run("sft", "data.eval_fraction=0.3", "train.steps=3", "optimizer.lr=0.1", *BEST[1:2], "eval.best=loss")
    curve = [line["eval/perplexity"] for line in toys.lines(result, evaluations=True)]
    assert table(result)["perplexity"]["after"] == pytest.approx(min(curve), rel=1e-4)
    assert min(curve) < curve[-1]


def test_an_unrated_evaluation_makes_no_best_and_leaves_no_stale_metric(rated):
    result = rated("falling", *BEST, scores=[[None], [1, 0], [1, None], [0.2], [None]])
    assert (result.step, json.loads(Path("runs/a/run.json").read_text())["chosen"]) == (4, 1)
    assert "eval/reward" not in result.metrics and result.metrics["eval/unrated_fraction"] == 1


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_a_missing_score_is_neither_a_gain_nor_a_loss(rated, recipe):
    other = "rewards.other.function=staged.py:listed", "rewards.other.args={values: [1]}"
    results = [
        rated(
            "listed", *other, f"output_dir=runs/{n}", "train.batch_size=3", "data.limit=3", recipe=recipe, values=each
        )
        for n, each in enumerate([[-1, -2, None], [-1, -2, -1.5]])
    ]
    torch.testing.assert_close(*map(toys.weights, results))


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_nothing_is_learned_from_unrated_rollouts_and_the_run_stops(rated, recipe):
    with pytest.raises(minirl.MinirlError, match="last 10 rollouts, so there is nothing to learn"):
        rated("listed", "train.steps=12", "optimizer.weight_decay=0.1", recipe=recipe, values=[None])
    assert (
        Path("runs/a/checkpoints/step-000009/policy/model.safetensors").read_bytes()
        == Path("model/model.safetensors").read_bytes()
    )


def test_ppo_leaves_an_unrated_completion_out_of_its_update(rated):
    """Its prompt then makes no difference."""
    results = []
    for name in "One", "Another":
        toys.write_rows("train.jsonl", [{"prompt": prompt} for prompt in ("A", "B", "C", name)])
        results.append(
            rated("listed", "data.shuffle=false", f"output_dir={name}", recipe="ppo", values=[1, 2, 0, None])
        )
    torch.testing.assert_close(*map(toys.weights, results), atol=1e-5, rtol=0)


@pytest.mark.parametrize("values", [[-1e30, 1, 2], [1e9 + 1, 1e9 + 2, 1e9]])
def test_rewards_that_float32_cannot_compare_are_refused_by_name(rated, values):
    with pytest.raises(minirl.MinirlError, match=r"rewards\.low g"):
        rated("listed", values=values)


def test_advantages_of_huge_rewards():
    rewards = torch.tensor([[-1e30, 1, 2, 3], [3e38, -3e38, 0, math.nan]])
    for row, found in zip(rewards.double(), ops.group_advantages(rewards), strict=True):
        given = row[~row.isnan()]
        torch.testing.assert_close(found, ((row - given.mean()) / given.std()).nan_to_num().float())


UNCLEAR = ["(7)", "7-", "$(1,200.50)", "#### (7)", "- 7", math.nan]


@pytest.mark.parametrize(
    ("function", "answer"),
    [
        pytest.param(function, answer, marks=pytest.mark.release if (row + column) % 2 else ())
        for row, function in enumerate(["exact_answer", "math_answer"])
        for column, answer in enumerate(UNCLEAR)
    ],
)
def test_an_answer_with_no_clear_value_is_refused(run, function, answer):
    toys.write_rows("pairs.jsonl", [{"prompt": "Sum", "answer": answer}])
    with pytest.raises(minirl.InputError, match="is no clear number"):
        run("grpo", f"rewards.low.function={function}")


def test_a_point_is_no_number_in_brackets(run):
    toys.write_rows("pairs.jsonl", [{"prompt": "Where", "answer": answer} for answer in ("(12,102)", "f(7)")])
    assert run("grpo", "rewards.low.function=math_answer").step == 2
    with pytest.raises(minirl.InputError, match="no plain number"):
        run("grpo", "rewards.low.function=exact_answer", "data.limit=1", out="b")


@pytest.mark.parametrize("function", ["exact_answer", "math_answer"])
def test_an_answer_inside_an_unfinished_thought_earns_nothing(project, function):
    """This model says 7 and nothing else."""
    tokenizer = toys.make_tokenizer()
    model = toys.make_model("phi")
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids("7")] = 100
    model.save_pretrained("model")
    opening = tokenizer.chat_template + "{% if add_generation_prompt %}<think>\n{% endif %}"
    Path("thinking.jinja").write_text(opening)
    asked = {"role": "user", "content": "Reason in <think> tags."}
    prefilled = [asked, {"role": "assistant", "content": "<think>It could well be, if I am right about this, "}]

    def reward(prompt, *overrides):
        toys.write_rows("held.jsonl", [{"prompt": prompt, "answer": 7}])
        toys.write_rows("train.jsonl", [{"prompt": [asked | {"content": "Other"}], "answer": 7}])
        settings = "data.path=train.jsonl", "data.eval_path=held.jsonl", "rollout.max_new_tokens=1"
        config = toys.config(project, "grpo", "unused")
        return minirl.evaluate(config, [*settings, f"rewards.low.function={function}", *overrides])[0]["before"]

    assert reward([asked]) == reward("<think>Hm</think>") == 1
    assert reward([asked], "data.chat_template=thinking.jinja") == reward(prefilled) == reward("Sum: <think>\n") == 0
