"""Episodes on a tiny random model. Where a test needs it to say something, its sampled tokens are replaced."""

import json
import re
import sys
import threading
import time
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from minirl import InputError, MinirlError, calls
from minirl.cli import main
from minirl.engine import sampling
from minirl.engine.scheduler import Scheduler
from minirl.rollout.environments import _is_step_form
from minirl.rollout.sampler import Sampler
from scripts import template_sweep
from tests import toys
from tests.rollout import worlds
from tests.toy_tokenizers import make_tokenizer

WORLDS = worlds.__name__
END = "<|im_end|>"


@pytest.fixture(autouse=True)
def _fresh_log():
    worlds.LOG.clear()


@pytest.fixture
def rollouts(monkeypatch):
    seen, rollout = [], Sampler.rollout
    monkeypatch.setattr(Sampler, "rollout", lambda *args, **options: seen.append(rollout(*args, **options)) or seen[-1])
    return seen


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Under Qwen3's template, whose tool tags are added tokens that are not special."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (template_sweep.installed() / "qwen3.jinja").read_text()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return toys.save_model(tmp_path_factory.mktemp("qwen"), tokenizer=tokenizer, max_position_embeddings=4096)


@pytest.fixture
def play(train, tmp_path):
    def run(world, *overrides, recipe="grpo", rows=None, out="run"):
        rows = rows or [{"prompt": "Guess", "secret": n} for n in range(6)]
        common = [f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.as_chat=true"]
        common += [f"rollout.environment={WORLDS}:{world}"] * bool(world) + ["rollout.max_new_tokens=90"]
        common += ["rewards.low=null", "rollout.max_turns=3", "data.max_length=256"]
        return train(recipe, *common, *overrides, out=out)

    return run


@pytest.fixture
def scripted(play, qwen, monkeypatch, rollouts):
    """`scripted(world, turns)` takes one step in which every episode says these turns."""
    draw, tokenizer = Scheduler.draw, transformers.AutoTokenizer.from_pretrained(qwen)

    def run(world, turns, *overrides, **options):
        def forced(self, requests, output, draws):
            drawn = draw(self, requests, output, draws)
            for row, request in enumerate(requests):
                number = sum(key for key, _ in groupby(request.sampled[: request.turn]))
                drawn[0][row] = tokenizer.encode(turns[number] + END)[len(request.tokens) - request.turn]
            return drawn

        monkeypatch.setattr(Scheduler, "draw", forced)
        common = f"model.name={qwen}", "data.max_length=4096", "rollout.max_new_tokens=600", "train.steps=1"
        common += "rollout.stop_token_ids=[]", "train.batch_size=1", "grpo.group_size=2", "grpo.kl_coef=0"
        result = play(world, *common, *overrides, **options)
        sample = json.loads((result.output_dir / "samples.jsonl").read_text().splitlines()[0])
        return result.metrics, sample["completion"], rollouts[-1].batch.examples[0]

    run.tokenizer = tokenizer
    return run


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pieces(example, tokenizer, number=0):
    """A completion's runs of trained and of untrained tokens."""
    runs = groupby(zip(example.completions[number], example.trained[number], strict=True), key=lambda pair: pair[1])
    return [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]


@pytest.mark.parametrize("exact", [True, False], ids=["rescored", "the sampler's"])
@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2"])
def test_log_probs_are_the_models_own_on_the_whole_episode(play, tmp_path, rollouts, monkeypatch, family, exact):
    if not exact:
        monkeypatch.setattr("minirl.models.network.Network.is_exact", lambda self: False)
    model = toys.save_model(tmp_path / "model", family, tokenizer=make_tokenizer(template="thinking"))
    run = play("Hinting", f"model.name={model}", "train.steps=1", "rollout.batch_size=5")
    batch, logps = rollouts[0].batch, rollouts[0].logps
    own = toys.own_logprobs(transformers.AutoModelForCausalLM.from_pretrained(model), batch, 0.8)
    torch.testing.assert_close(logps, own * batch.mask, atol=1e-4, rtol=0)
    assert run.metrics["turns"] > 2
    assert run.metrics["completion_length"] == pytest.approx(batch.lengths.float().mean().item())
    # Each episode has a hint of its own in its prompt, so the group shares only what comes before that.
    tokenizer, example = make_tokenizer(), batch.examples[0]
    assert tokenizer.decode(example.prompt).startswith("<|im_start|>user\nGuess (")
    assert re.fullmatch(r"\d*\)<\|im_end\|>\n<\|im_start\|>assistant\n", pieces(example, tokenizer)[0][1])


def test_exactly_the_sampled_tokens_are_trained_and_no_turn_is_rewritten(scripted):
    turns = ["<think>\nhm\n</think>\n\n1", "<think>\nah\n</think>\n\n2", "3"]
    metrics, messages, example = scripted("Counting", turns)
    between = "\n<|im_start|>user\nSeen {}<|im_end|>\n<|im_start|>assistant\n"
    expected = [turns[0] + END, between.format(1), turns[1] + END, between.format(2), turns[2] + END]
    assert pieces(example, scripted.tokenizer) == [(n % 2 == 0, text) for n, text in enumerate(expected)]
    assert [each["content"] for each in messages] == [turns[0], "Seen 1", turns[1], "Seen 2", turns[2]]
    assert (metrics["turns"], metrics["reward"], metrics["reward/environment"]) == (3, 1 + 2 + 3 + 100, 106)
    assert (metrics["episodes/out_of_turns"], metrics["cut_fraction"]) == (1, 0)


def test_trls_tools_and_environments_give_the_tokens_of_the_whole_conversation(scripted):
    turns = [call("add", a=2, b=3) + "\n" + call("later", text="x"), call("step", amount=4), "Done"]
    tools = f"rollout.tools=[{WORLDS}:add, {WORLDS}:later]"
    rewards = f"rewards.seen.function={WORLDS}:inspecting"
    metrics, messages, example = scripted("Counter", turns, tools, rewards, "rewards.seen.weight=0")
    assert [(each["role"], each["content"]) for each in messages] == [
        *[("assistant", ""), ("tool", "5"), ("tool", "x!")],
        *[("assistant", ""), ("tool", "4"), ("assistant", "Done")],
    ]
    world, prompt = worlds.Counter(), [{"role": "user", "content": "Guess. Count."}]
    tools = [worlds.add, worlds.later, world.finish, world.step]
    whole = scripted.tokenizer.apply_chat_template(prompt + messages[:-1], tools=tools, add_generation_prompt=True)
    assert example.prompt + example.completions[0] == whole["input_ids"] + scripted.tokenizer.encode("Done" + END)
    assert [text for trained, text in pieces(example, scripted.tokenizer) if trained] == [t + END for t in turns]
    assert (metrics["reward"], metrics["episodes/tool_calls"], metrics["episodes/errors"]) == (4, 3, 0)
    assert ("rewarded", prompt, messages, 4, False) in worlds.LOG


def test_a_true_done_ends_the_episode_at_once(scripted):
    metrics, messages, _ = scripted("Counter", [call("finish") + call("step", amount=1), "never"])
    assert (len(messages), metrics["turns"], metrics["reward"], metrics["episodes/out_of_turns"]) == (1, 1, 0, 0)


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("said", "count", "answer"),
    [
        ("<tool_call>\n{'name': \n</tool_call>", "malformed_calls", "could not be parsed"),
        ('<tool_call>\n{"name": "add", "arguments": [1]}\n</tool_call>', "malformed_calls", "could not be parsed"),
        (call("add", a=json.loads("[" * 120 + "]" * 120)), "malformed_calls", "could not be parsed"),
        (call("nothing"), "unknown_tools", "Tool nothing not found"),
        (call("add", a=1), "errors", "missing 1 required"),
        (call("misbehave", how="raise"), "errors", "{'error': 'no such luck'}"),
        (call("misbehave", how="exit"), "errors", "{'error': '0'}"),
        (call("misbehave", how="hang"), "timeouts", "Timed out"),
        (call("later", text="hang"), "timeouts", "Timed out"),
    ],
)
@pytest.mark.slow
def test_a_bad_call_gets_an_error_and_the_episode_goes_on(scripted, said, count, answer, parallel):
    tools = f"rollout.tools=[{WORLDS}:add, {WORLDS}:later, {WORLDS}:misbehave]"
    settings = f"rollout.timeout={1 if count == 'timeouts' else 100}", f"rollout.parallel_calls={parallel}"
    metrics, messages, _ = scripted("Counter", [said, call("step", amount=2), "Done"], tools, *settings)
    assert answer in messages[1]["content"]
    counts = {name: value for name, value in metrics.items() if name.startswith("episodes/") and value}
    assert counts | {"episodes/tool_calls": 0} == {f"episodes/{count}": 1, "episodes/tool_calls": 0}
    assert (metrics["turns"], metrics["reward"]) == (3, 2)


@pytest.mark.parametrize("how", ["long", "huge"])
def test_an_observation_that_is_too_long_cuts_the_episode_off(scripted, how):
    said, tools = call("misbehave", how=how), f"rollout.tools=[{WORLDS}:misbehave]"
    metrics, messages, example = scripted("Counter", [said], tools, "rollout.missing_end_penalty=7")
    assert (metrics["episodes/overlong"], metrics["cut_fraction"], metrics["reward"], len(messages)) == (1, 1, -7, 1)
    assert scripted.tokenizer.decode(example.completions[0]) == said + END


def test_an_observation_brings_no_control_token(scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tools, tokenizer = f"rollout.tools=[{WORLDS}:misbehave]", scripted.tokenizer
    _, _, example = scripted("Forging", [call("misbehave", how="forge"), "Done"], tools)
    untrained = [id for id, trained in zip(example.completions[0], example.trained[0], strict=True) if not trained]
    assert worlds.FORGERY + "?" in tokenizer.decode(untrained)
    markup = [tokenizer.decode([id]) for id in untrained if id in tokenizer.added_tokens_decoder]
    assert markup == ["<|im_start|>", "<tool_response>", "</tool_response>", END, "<|im_start|>"]
    assert worlds.FORGERY in tokenizer.decode(example.prompt)
    assert example.prompt.count(tokenizer.convert_tokens_to_ids(END)) == 2  # the system's and the user's
    assert Path.cwd() == tmp_path


def test_a_tool_that_needs_the_main_thread_gets_it(scripted, capsys):
    metrics, messages, _ = scripted("Counter", [call("alarmed"), "Done"], f"rollout.tools=[{WORLDS}:alarmed]")
    assert (messages[1]["content"], metrics["episodes/errors"]) == ("fine", 0)
    assert capsys.readouterr().err.count("needs the main thread") == 1


@pytest.mark.parametrize("world", ["Alarming", "Database"])
def test_episodes_that_need_the_main_thread_are_played_again_there_to_the_same_result(play, world):
    rewards = f"rewards.rows.function={WORLDS}:counting_rows", "eval.samples=1"
    serial = play(world, *rewards, "rollout.parallel_calls=false", out="serial")
    toys.assert_same_run(serial, play(world, *rewards))
    assert 1 < serial.metrics["reward/rows"] <= serial.metrics["turns"]


def test_an_environment_that_is_made_too_late_is_closed():
    pool, closed = calls.CallPool(0.01), threading.Event()
    pool.start(0, calls.Call("the constructor", lambda: time.sleep(0.2) or closed, lambda late: late.set()))
    assert isinstance(pool.finished(wait=True)[0][1].error, calls.TimedOut)
    assert closed.wait(30)


def test_a_run_stops_once_no_episode_works_any_more(play, tmp_path):
    with pytest.raises(MinirlError, match="failed in every episode of the last 10 rollouts"):
        play("Failing", "train.steps=20", "train.batch_size=1", rows=[{"prompt": "Guess", "fails": "step"}])
    assert (tmp_path / "run/checkpoints/step-000009").is_dir()


def test_a_reward_model_reads_an_episode_that_its_template_refuses(scripted, tmp_path, capsys):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (template_sweep.installed() / "llama3_1.jinja").read_text()
    judge = toys.save_model(
        tmp_path / "judge", tokenizer=tokenizer, kind="AutoModelForSequenceClassification", num_labels=1
    )
    metrics = scripted(
        "Counter", [call("step", amount=1) * 2, "Done"], f"rewards.judge.model={judge}", "data.overlong=truncate"
    )[0]
    assert "reward/judge" in metrics
    assert capsys.readouterr().err.count("as one reply that holds all turns") == 1


@pytest.mark.parametrize(
    ("signature", "doc", "is_form"),
    [
        ("text", "", True),
        ("action: str, extra=1", "", True),
        ("text: str", "Args:", True),
        ("action: str) -> tuple[str, float, bool]", "Args:", True),
        ("action: str) -> 'typing.Tuple'", "", True),
        ("action: str", "Args:", False),
        ("text: str) -> str | None", "", False),
        ("x, y", "", False),
        ("", "", False),
    ],
)
def test_a_method_named_step_may_be_a_tool(signature, doc, is_form):
    head, _, returns = signature.partition(")")
    exec(f"def step({head}){returns}: {doc!r}", names := {})
    assert _is_step_form(names["step"]) == is_form


def test_the_tokenizers_own_response_template_is_used(scripted, qwen, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    transform = {"type": "function", "function": {"name": "step", "arguments": {"amount": "{content}"}}}
    calls = {"open": "[[", "close": "]]", "content": "int", "repeats": True, "transform": transform}
    fields = {"tool_calls": calls, "content": {"close": END}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model = toys.save_model(tmp_path / "own", tokenizer=tokenizer, max_position_embeddings=4096)
    assert scripted("Counter", ["[[6]]", "Done"], f"model.name={model}")[0]["reward"] == 6


@pytest.mark.parametrize("recipe", toys.SAMPLING)
@pytest.mark.parametrize("where", ["reset", "step", "shape", "nan", "hang", "get_reward", "close"])
@pytest.mark.slow
def test_a_failing_environment_costs_only_its_own_episodes_and_is_closed(play, rollouts, capsys, recipe, where):
    rows = [{"prompt": "Guess", "fails": where if n == 0 else "never"} for n in range(4)]
    settings = "train.steps=1", "data.shuffle=false", f"rollout.timeout={2 if where == 'hang' else 100}"
    metrics = play("Failing", *settings, recipe=recipe, rows=rows).metrics
    assert metrics["episodes/timeouts" if where == "hang" else "episodes/errors"] == 0.25
    assert rollouts[0].rewards.view(4, -1).isnan().all(1).tolist() == [where != "close", False, False, False]
    assert "skipped" not in metrics and metrics["grad_norm"] > 0
    assert worlds.LOG.count("made") == worlds.LOG.count("closed") > 4
    assert capsys.readouterr().err.count("The run goes on") == 1


def test_environments_are_closed_when_a_reward_ends_the_run(play):
    with pytest.raises(MinirlError, match="ZeroDivisionError"):
        play("Failing", f"rewards.bad.function={WORLDS}:dividing")
    assert worlds.LOG.count("made") == worlds.LOG.count("closed") == 1 + 4 * 3


def test_a_slow_call_does_not_hold_up_the_other_episodes(play):
    """The first episode's step returns only when all the others have taken all their turns."""
    rows = [{"prompt": "Guess", "slow": n == 0} for n in range(6)]
    settings = "train.steps=1", "train.batch_size=6", "rollout.batch_size=2", "data.shuffle=false"
    metrics = play(
        "Waiting", *settings, "rollout.stop_token_ids=" + str(list(range(384))), recipe="ppo", rows=rows
    ).metrics
    assert (metrics["turns"], metrics["episodes/errors"]) == (3, 0)


@pytest.mark.parametrize("recipe", toys.SAMPLING)
@pytest.mark.slow
def test_results_are_the_same_bit_for_bit_whatever_returns_first_and_after_a_resume(play, recipe):
    common = "train.steps=3", "optimizer.lr=0.01", "data.eval_fraction=0.3", "rollout.batch_size=4"
    common += ("grpo.resample=1", "grpo.epochs=2") if recipe == "grpo" else ()
    serial = play("Hinting", *common, "rollout.parallel_calls=false", recipe=recipe, out="serial")
    play("Hinting", *common, "train.steps=1", recipe=recipe)
    resumed = play("Hinting", *common, "rollout.batch_size=7", recipe=recipe)
    toys.assert_same_run(serial, resumed)
    assert toys.lines(serial, evaluations=True)[-1] == toys.lines(resumed, evaluations=True)[-1]


def test_rounding_in_the_batch_cannot_change_a_token(play, rollouts, monkeypatch):
    """With far more rounding than is real, and a margin to match. Without the margin, the tokens do change."""
    draw = Scheduler.draw

    def rounding(self, requests, output, draws):
        output.logits.add_(torch.rand_like(output.logits) * size)
        return draw(self, requests, output, draws)

    monkeypatch.setattr(Scheduler, "draw", rounding)
    for size, margin in (0, 0.02), (0.2, 0.02), (0.2, 0):
        monkeypatch.setattr(sampling, "_CLOSE", margin)
        play("Counting", "train.steps=1", out=f"run{size}-{margin}")
    plain, guarded, unguarded = ([e.completions for e in rollout.batch.examples] for rollout in rollouts)
    assert plain == guarded != unguarded


@pytest.mark.parametrize("top_k", [None, 3])
def test_gumbel_max_draws_from_the_models_distribution(top_k):
    logits, count = torch.tensor([2.0, 1.0, 0.5, -1.0, -torch.inf]), 40_000
    params = sampling.SamplingParams(1, 0.7, top_k, noise=sampling.gumbel_noise(0, toys.make_model()))
    tokens = sampling.sample_tokens(logits.expand(count, -1), sampling.uniforms(count, 1, 0)[:, 0], params)[0]
    wanted = np.pad((logits[:top_k] / 0.7).softmax(0), (0, 5 - (top_k or 5)))
    assert np.abs(np.bincount(tokens, minlength=5) / count - wanted).max() < 4 * 0.5 / count**0.5


@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_ppos_critic_reaches_across_turns(play, rollouts, mode):
    """Values start at 0, so a token's return is the score discounted over the sampled tokens after it."""
    settings = "train.steps=1", "ppo.kl_coef=0", "ppo.gamma=0.9", "ppo.lam=1", f"ppo.critic.mode={mode}"
    metrics, (batch, _, _, scores, _) = play("Counting", *settings, recipe="ppo").metrics, rollouts[0]
    returns = torch.cat([score * 0.9 ** torch.arange(n) for score, n in zip(scores, batch.lengths, strict=True)])
    assert metrics["value_loss"] == pytest.approx(0.5 * returns.square().mean().item(), rel=1e-4)
    assert not all(batch.mask[row, : batch.lengths[row]].all() for row in range(len(batch)))


@pytest.mark.parametrize("recipe", toys.ONLINE)
@pytest.mark.slow
def test_it_learns_in_an_environment(play, toy, recipe):
    settings = "train.steps=15", "train.batch_size=6", "optimizer.lr=1e-2", f"{recipe}.kl_coef=0"
    steps = [line["reward"] / line["turns"] for line in toys.lines(play("Hinting", *settings, recipe=recipe))]
    assert np.mean(steps[-3:]) > np.mean(steps[:3]) + 0.1


def test_several_environments_a_reward_model_and_the_samples_before_and_after(play, tmp_path, capsys):
    judge = toys.save_model(tmp_path / "judge", kind="AutoModelForSequenceClassification", num_labels=1)
    rows = [{"prompt": "Guess", "environment": name} for name in ("hinting", "counting")]
    run = play("SEVERAL", f"rewards.judge.model={judge}", "eval.samples=2", "rewards.judge.weight=0", rows=rows)
    assert 50 < run.metrics["reward"] < 60
    assert "user: Seen 1" in json.loads((run.output_dir / "comparison.json").read_text())[1]["after"]
    with pytest.raises(InputError, match="has hinting, counting, and a row's `environment` is 'other'"):
        play("SEVERAL", rows=[*rows, {"prompt": "Guess", "environment": "other"}], out="other")


@pytest.mark.parametrize(
    ("world", "overrides", "message"),
    [
        ("Counting", ["data.as_chat=false"], "need conversations"),
        ("NoReset", [], "has no method `reset`"),
        ("Undocumented", [], "helper.*starts with _ is no tool"),
        ("Unrewarding", [], "the environment has no `step` or `get_reward`"),
        ("NeverOpens", [], r"reset raised OSError: no server \(.*worlds\.py, line"),
        ("Counter", [], "writes a tool call as '<call>"),
        ("Counting", [f"rollout.tools=[{WORLDS}:add, {WORLDS}:add]"], "two tools are named add"),
        ("Counting", [f"rewards.environment.function={WORLDS}:dividing"], "that name is taken"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(play, tmp_path, monkeypatch, world, overrides, message):
    monkeypatch.setattr("minirl.models.source.ModelSource.weights", lambda *_, **__: sys.exit("loaded"))
    with pytest.raises(InputError, match=message):
        play(world, *overrides)


def test_check_shows_an_episodes_prompt_and_another_environment_cannot_resume(play, capsys):
    run = play("Hinting", "train.steps=1")
    assert main(["check", str(run.output_dir)]) == 0
    assert re.search(r"An episode's prompt.*Guess \(\d+\)", capsys.readouterr().out, re.S)
    with pytest.raises(InputError, match=r"rollout\.environment: not what it was"):
        play("Counting")
