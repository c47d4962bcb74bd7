"""`minirl eval`, and the table at the end of a run, against transformers' own forward pass and decoding."""

import json
import math
import shutil
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minirl
from minirl import InputError, files
from minirl.cli import main
from tests import toys
from tests.train.cases import for_release

HELD_OUT = "data.eval_fraction=0.4"
TEXTS = ["the film was a good play", "this was dull", "a great fine film was this the play"]


def by_metric(records, name="eval"):
    return {record["metric"]: record for record in records if record["set"] == name}


def logps(folder, prompts, replies):
    """Each reply with its end token: its log-prob and its length."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    found = []
    for prompt, reply in zip(prompts, replies, strict=True):
        ids, start = [*tokenizer(prompt + reply).input_ids, tokenizer.eos_token_id], len(tokenizer(prompt).input_ids)
        with torch.no_grad():
            every = model(torch.tensor([ids])).logits[0].log_softmax(1)
        found.append((sum(every[at - 1, ids[at]].item() for at in range(start, len(ids))), len(ids) - start))
    return torch.tensor(found, dtype=torch.float64).T


@pytest.fixture(scope="module")
def plain_run(toy, tmp_path_factory):
    return minirl.run(toys.config(toy, "sft", tmp_path_factory.mktemp("plain") / "run")).output_dir


@pytest.fixture
def other_rows(tmp_path):
    """An override to train on rows that leave the usual ones held out."""
    return f"data.path={toys.write_rows(tmp_path / 'other.jsonl', toys.pairs(20)[10:])}"


@pytest.mark.parametrize("recipe", ["dpo", "grpo", *for_release("sft", "kto")])
def test_pairs_give_the_figures_of_a_plain_forward_pass(train, toy, recipe, other_rows):
    run, rows = train(recipe, other_rows).output_dir, toys.pairs()
    found = by_metric(minirl.evaluate(run, [f"eval.sets.pairs.path={toy}/pairs.jsonl"]), "pairs")
    for when, folder in ("before", toy / "model"), ("after", run / "policy"):
        prompts = [row["prompt"] for row in rows]
        (chosen, tokens), (rejected, _) = (logps(folder, prompts, [r[s] for r in rows]) for s in ("chosen", "rejected"))
        assert found["accuracy"][when] == pytest.approx((chosen > rejected).double().mean().item())
        assert found["margin"][when] == pytest.approx((chosen - rejected).mean().item(), abs=1e-4)
        assert found["perplexity"][when] == pytest.approx(math.exp(-chosen.sum() / tokens.sum()), rel=1e-5)
    assert {record["n"] for record in found.values()} == {10}
    assert found["perplexity"]["before"] != found["perplexity"]["after"]


SOME_RUNS = [("sft", 0), ("kto", 2), ("reward", 0), ("reward", 2), ("ppo", 2), ("distill", 0)]
OTHER_RUNS = [case for case in product(toys.RECIPES, [0, 2]) if case not in SOME_RUNS]


@pytest.mark.parametrize(("recipe", "lora"), [*SOME_RUNS, *for_release(*OTHER_RUNS)])
def test_eval_repeats_the_runs_own_table_and_touches_nothing(train, recipe, lora):
    run = train(recipe, HELD_OUT, f"model.lora.rank={lora}").output_dir

    def contents():
        return {path: files.digest_file(path) for path in run.rglob("*") if path.is_file()}

    before, table = contents(), json.loads((run / "evaluation.json").read_text())
    records = minirl.evaluate(run)
    assert contents() == before
    assert table == records
    assert all(each["low"] <= each["after"] - each["before"] <= each["high"] for each in records)
    expected = {"sft": "perplexity", "grpo": "greedy/reward", "ppo": "greedy/reward", "distill": "teacher_kl"}
    assert expected.get(recipe, "accuracy") in by_metric(records)


@pytest.mark.parametrize("recipe", ["grpo", *for_release("dpo")])
def test_a_resumed_run_ends_with_the_same_table(train, recipe):
    whole = train(recipe, HELD_OUT, "train.steps=3", out="whole").output_dir
    train(recipe, HELD_OUT, "train.steps=1")
    parts = train(recipe, HELD_OUT, "train.steps=3").output_dir
    one, other = (
        [r | {"run": ""} for r in json.loads((run / "evaluation.json").read_text())] for run in (whole, parts)
    )
    assert one == other


def test_the_table_takes_over_the_samples_of_the_first_and_last_evaluation(toy, tmp_path):
    sizes = []

    def reward(completion_ids):
        sizes.append(len(completion_ids))
        return [ids[0] % 3 for ids in completion_ids]

    run = minirl.run(
        toys.config(toy, "grpo", tmp_path / "run"), [HELD_OUT, ("rewards.low.function", reward)]
    ).output_dir
    assert sizes == [4, 4, 12, 6, 4, 4]  # sampled and greedy, two steps, and the same again
    record, curve = by_metric(minirl.evaluate(run))["reward"], toys.lines(run, evaluations=True)
    assert [record["before"], record["after"]] == [line["eval/reward"] for line in curve]


def test_greedy_rewards_are_those_of_the_likeliest_tokens(train, toy, other_rows):
    own = [other_rows, f"data.eval_path={toy}/pairs.jsonl", "rollout.stop_token_ids=[]"]
    run = train("grpo", *own, "eval.temperature=0").output_dir
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run / "policy"),
        AutoTokenizer.from_pretrained(toy / "model"),
    )
    shares = []
    for row in toys.pairs():
        ids = torch.tensor([tokenizer(row["prompt"]).input_ids])
        shares.append((model.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :] < 128).double().mean())
    expected = pytest.approx(torch.stack(shares).mean().item())
    assert toys.lines(run, evaluations=True)[-1]["eval/reward"] == expected
    assert {name: each["after"] for name, each in by_metric(minirl.evaluate(run)).items()} == {
        "reward": expected,
        "reward/low": expected,
    }
    assert by_metric(minirl.evaluate(run, ["eval.temperature=null"]))["greedy/reward"]["after"] == expected


def test_another_temperature_leaves_training_and_the_starting_kl_as_they_are(train):
    usual, hot = (train("grpo", HELD_OUT, f"eval.temperature={t}", out=str(t)).output_dir for t in ("null", 0.05))
    toys.assert_same_curve(usual, hot)
    first, other = (toys.lines(run, evaluations=True)[0] for run in (usual, hot))
    assert other["eval/kl"] == pytest.approx(0, abs=1e-5)
    assert other["eval/reward"] != first["eval/reward"]


def test_pass_at_k_counts_the_prompts_with_a_completion_that_earns_every_reward(toy, tmp_path):
    calls = []

    def third(completion_ids):
        calls.append(completion_ids)
        return [float(ids[0] % 3 == 0) for ids in completion_ids]

    rewards = {"third": third, "even": lambda completion_ids: [ids[0] % 2 == 0 for ids in completion_ids]}
    changes = {"rewards": rewards, "eval.completions": 4, "data.eval_path": toy / "pairs.jsonl"}
    found = by_metric(minirl.evaluate(toys.config(toy, "grpo", tmp_path / "run"), changes))
    firsts = torch.tensor([ids[0] for ids in calls[0]]).view(10, 4)
    for metric, divisor in ("pass@4", 6), ("pass@4/third", 3), ("pass@4/even", 2):
        assert found[metric]["after"] == pytest.approx((firsts % divisor == 0).any(1).double().mean().item())
    assert found["reward/third"]["after"] == pytest.approx((firsts % 3 == 0).double().mean().item())
    assert all(each["before"] == each["after"] and each["n"] == 10 for each in found.values())
    assert not (tmp_path / "run").exists()


def test_forgetting_shows_on_running_text_and_sets_do_not_change_training(train, toy, tmp_path, capsys):
    rows = [{"text": f"{text} {n}"} for n in range(10) for text in ["zq xj kv"]]
    toys.write_rows(tmp_path / "text.jsonl", rows)
    steps = "train.steps=12", "optimizer.lr=1e-2"
    run = train("sft", *steps, HELD_OUT, f"eval.sets.other.path={tmp_path}/text.jsonl").output_dir
    table = json.loads((run / "evaluation.json").read_text())
    assert [(each["set"], each["verdict"]) for each in table] == [("eval", "better"), ("other", "worse")]
    assert capsys.readouterr().out.split()[:3] == ["set", "metric", "n"]
    toys.assert_same_run(run, train("sft", *steps, HELD_OUT, out="without").output_dir)
    train("sft", "train.steps=13", steps[1], HELD_OUT)  # and a resume may do without them


def test_an_offline_run_is_rewarded_on_a_set_of_prompts(train, toy, tmp_path):
    toys.write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in TEXTS])
    given = f"eval.sets.asked.path={tmp_path}/prompts.jsonl", "rollout.temperature=0.5", "rollout.max_new_tokens=4"
    run = train("dpo", *given, f"rewards.low.function={toy}/rewards.py:low_ids").output_dir
    assert by_metric(minirl.evaluate(run), "asked").keys() >= {"reward", "greedy/reward"}
    toys.assert_same_run(run, train("dpo", out="without").output_dir)
    with pytest.raises(InputError, match=r"eval\.sets\.asked holds prompts.*Give a reward"):
        train("dpo", given[0], out="unrewarded")


def test_a_set_is_given_the_rewards_whose_columns_it_has(toy, tmp_path, capsys):
    toys.write_rows(tmp_path / "train.jsonl", [{"question": text, "answer": "1"} for text in TEXTS])
    toys.write_rows(tmp_path / "same.jsonl", [{"question": f"{text}?", "answer": "2"} for text in TEXTS])
    toys.write_rows(tmp_path / "bare.jsonl", [{"prompt": text} for text in TEXTS])
    changes = {
        "data": {"path": tmp_path / "train.jsonl", "columns": {"prompt": "question"}},
        "rewards.known": lambda answer: list(map(float, answer)),
        "eval.sets": {name: {"path": tmp_path / f"{name}.jsonl"} for name in ("same", "bare")},
    }
    records = minirl.evaluate(toys.config(toy, "grpo", tmp_path / "run"), changes)
    assert by_metric(records, "same")["reward/known"]["after"] == 2
    assert "reward/low" in by_metric(records, "bare")
    assert "reward/known" not in by_metric(records, "bare")
    said = capsys.readouterr().err
    assert "bare has no column `answer`" in said


def test_runs_are_ranked_and_compared_with_the_first(train, capsys):
    rates = {"slow": 1e-4, "fast": 1e-2, "middle": 2e-3}
    runs = [
        str(train("sft", HELD_OUT, "train.steps=6", f"optimizer.lr={lr}", out=n).output_dir) for n, lr in rates.items()
    ]
    other = str(train("sft", HELD_OUT, "seed=1", out="other").output_dir)
    capsys.readouterr()
    assert main(["eval", *runs, other]) == 0
    said = capsys.readouterr()
    rows = [line.split() for line in said.out.splitlines()[1:]]
    assert [(row[2], row[3]) for row in rows] == [("1", runs[1]), ("2", runs[2]), ("3", runs[0]), ("-", other)]
    assert rows[2][-2:] == ["better", "worse"]
    assert "differ in their rows, and only those that agree are ranked. Another seed" in said.err
    assert main(["eval", runs[0], "--json", runs[1], "data.eval_limit=2"]) == 0
    assert [(each["run"], each["n"]) for each in json.loads(capsys.readouterr().out)] == [(run, 2) for run in runs[:2]]


def test_a_ranked_run_that_got_worse_on_any_metric_is_marked_on_every_line(train, capsys, tmp_path):
    held_out = f"data.eval_path={toys.write_rows(tmp_path / 'more.jsonl', toys.pairs(60)[10:])}"
    start = f"model.name={train('sft', 'train.steps=20', 'optimizer.lr=0.01', out='sft').output_dir}/policy"
    wild = str(
        train("dpo", start, held_out, "train.steps=20", "optimizer.lr=0.05", "dpo.beta=0.01", out="wild").output_dir
    )
    still = str(train("dpo", start, held_out, "optimizer.lr=0", out="still").output_dir)
    capsys.readouterr()
    assert main(["eval", wild, still]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[3] for row in rows if row[1:3] == ["margin", "1"]] == [wild]
    assert [row[-1] for row in rows if wild in row] == ["perplexity"] * 3
    assert not any(row[-1] == "perplexity" for row in rows if still in row)


def test_a_checkpoint_and_a_run_without_checkpoints_can_be_evaluated(train):
    run = train("sft", HELD_OUT, "checkpoint.every=1").output_dir
    first, last = (minirl.evaluate(each)[0]["after"] for each in sorted((run / "checkpoints").iterdir()))
    shutil.rmtree(run / "checkpoints")
    assert first != last == minirl.evaluate(run)[0]["after"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=0", "has no held-out rows"),
        ("model.lora.rank=2", "model.lora.rank cannot change"),
        ("eval.sets.eval.path=a.jsonl", "the run's own held-out rows"),
        ("eval.sets.gone.path=gone.jsonl", "eval.sets.gone: "),
        ("eval={temperature: 0, completions: 2}", "would all be the same"),
    ],
)
def test_refusals(plain_run, override, message):
    with pytest.raises(InputError, match=message):
        minirl.evaluate(plain_run, [override])


def test_a_starting_model_that_has_changed_is_refused(train, tmp_path):
    run = train("sft", HELD_OUT, f"model.name={toys.save_model(tmp_path / 'start')}").output_dir
    toys.save_model(tmp_path / "start", seed=5)
    with pytest.raises(InputError, match="no longer the model"):
        minirl.evaluate(run)


def test_runs_that_sample_differently_are_not_ranked_together(train, toy, capsys, other_rows):
    held_out = f"data.eval_path={toy}/pairs.jsonl"
    runs = [
        str(train("grpo", other_rows, held_out, f"rollout.max_new_tokens={n}", out=f"run{n}").output_dir)
        for n in (4, 6)
    ]
    for flags in [], ["--json"]:
        assert main(["eval", *runs, *flags]) == 0
        assert "differ in their sampling settings" in capsys.readouterr().err
    assert main(["eval", *runs, "rollout.max_new_tokens=5", "eval.completions=2"]) == 0
    assert "differ in" not in capsys.readouterr().err


def test_a_runs_model_stands_for_the_run_and_a_list_is_refused(train):
    run = train("sft", HELD_OUT).output_dir
    assert minirl.evaluate(run / "policy")[0] | {"run": str(run)} == minirl.evaluate(run)[0]
    with pytest.raises(InputError, match="takes one run"):
        minirl.evaluate([run, run])
