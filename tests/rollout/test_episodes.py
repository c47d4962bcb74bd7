"""Episodes on a tiny random model. Where a test needs it to say something, a script speaks for it."""

import asyncio
import json
import re
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from minirl import InputError, MinirlError
from minirl.api.run import train
from minirl.cli import main
from minirl.config import load
from minirl.config.settings import RolloutSettings
from minirl.rollout.environments import Environments
from scripts import template_sweep
from tests import toys
from tests.rollout import worlds
from tests.scripted import ScriptedGenerator
from tests.toy_tokenizers import make_tokenizer

WORLDS = worlds.__name__
END = "<|im_end|>"
ROW = [{"prompt": "Guess"}]


def first_rollout(trainer):
    """Return the rollout that the trainer's first step samples."""
    (sampler,) = trainer.run.samplers
    sampler.begin(1)
    return sampler.rollout(trainer.batch(1), group_size=trainer.job.uses.group_size)


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return transformers.AutoTokenizer.from_pretrained(qwen)


@pytest.fixture
def roomy(qwen):
    """The overrides for one group of two, with room for tools."""
    lengths = "data.max_length=4096", "rollout.max_new_tokens=600", "rollout.stop_token_ids=[]"
    return f"model.name={qwen}", *lengths, "train.batch_size=1", "grpo.group_size=2", "grpo.kl_coef=0"


@pytest.fixture
def scripted(trainer_in, roomy):
    """`scripted(world, turns)` makes one rollout in which every episode says these turns."""

    def rollout(world, turns, *overrides):
        generator = ScriptedGenerator(turns, end=END)
        trainer = trainer_in(world, *roomy, *overrides, generator=generator)
        sampled = first_rollout(trainer)
        assert not generator.kept
        return sampled.metrics, trainer.run.samplers[0].samples[0]["completion"], sampled.batch.examples[0]

    return rollout


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pieces(example, tokenizer, number=0):
    """A completion's runs of trained and of untrained tokens."""
    runs = groupby(zip(example.completions[number], example.trained[number], strict=True), key=lambda pair: pair[1])
    return [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]


@pytest.mark.parametrize(
    ("family", "is_rescored"), [("llama", True), ("llama", False), ("mistral", False), ("lfm2", True), ("lfm2", False)]
)
def test_log_probs_are_the_models_own_on_the_whole_episode(trainer_in, tmp_path, monkeypatch, family, is_rescored):
    if not is_rescored:  # as on a GPU, where the sampler's own are kept
        monkeypatch.setattr("minirl.models.network.Network.is_exact", lambda self: False)
    model = toys.save_model(tmp_path / "model", family, tokenizer=make_tokenizer(template="thinking"))
    trainer = trainer_in("Hinting", f"model.name={model}", "rollout.batch_size=5")
    batch, logps, _, _, metrics = first_rollout(trainer)
    own = toys.own_logprobs(transformers.AutoModelForCausalLM.from_pretrained(model), batch, 0.8)
    torch.testing.assert_close(logps, own * batch.mask, atol=1e-4, rtol=0)
    assert metrics["turns"] > 2
    assert metrics["completion_length"] == pytest.approx(batch.lengths.float().mean().item())
    # Each episode has a hint of its own in its prompt, so the group shares only what comes before that.
    tokenizer, example = make_tokenizer(), batch.examples[0]
    assert tokenizer.decode(example.prompt).startswith("<|im_start|>user\nGuess (")
    assert re.fullmatch(r"\d*\)<\|im_end\|>\n<\|im_start\|>assistant\n", pieces(example, tokenizer)[0][1])


def test_exactly_the_sampled_tokens_are_trained_and_no_turn_is_rewritten(scripted, tokenizer):
    turns = ["<think>\nhm\n</think>\n\n1", "<think>\nah\n</think>\n\n2", "3"]
    metrics, messages, example = scripted("Counting", turns)
    between = "\n<|im_start|>user\nSeen {}<|im_end|>\n<|im_start|>assistant\n"
    expected = [turns[0] + END, between.format(1), turns[1] + END, between.format(2), turns[2] + END]
    assert pieces(example, tokenizer) == [(n % 2 == 0, text) for n, text in enumerate(expected)]
    assert [each["content"] for each in messages] == [turns[0], "Seen 1", turns[1], "Seen 2", turns[2]]
    assert (metrics["turns"], metrics["reward"], metrics["reward/environment"]) == (3, 1 + 2 + 3 + 100, 106)
    assert (metrics["episodes/out_of_turns"], metrics["cut_fraction"]) == (1, 0)


def test_trls_tools_and_environments_give_the_tokens_of_the_whole_conversation(scripted, tokenizer):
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
    whole = tokenizer.apply_chat_template(prompt + messages[:-1], tools=tools, add_generation_prompt=True)
    assert example.prompt + example.completions[0] == whole["input_ids"] + tokenizer.encode("Done" + END)
    assert [text for trained, text in pieces(example, tokenizer) if trained] == [t + END for t in turns]
    assert (metrics["reward"], metrics["episodes/tool_calls"], metrics["episodes/errors"]) == (4, 3, 0)
    assert ("rewarded", prompt, messages, 4, False) in worlds.LOG


def test_a_whole_run_logs_the_episodes_of_its_generator(episodes, roomy):
    job = load(*episodes("Counter", *roomy, "train.steps=1"))
    run = train(job, generator=ScriptedGenerator([call("step", amount=4), "Done"], end=END))
    sample = json.loads((run.output_dir / "samples.jsonl").read_text().splitlines()[0])
    assert [each["content"] for each in sample["completion"]] == ["", "4", "Done"]
    assert (sample["ended"], run.metrics["reward"], run.metrics["episodes/tool_calls"]) == ("done", 4, 1)


def test_a_true_done_ends_the_episode_at_once(scripted):
    metrics, messages, _ = scripted("Counter", [call("finish") + call("step", amount=1), "never"])
    assert (len(messages), metrics["turns"], metrics["reward"], metrics["episodes/out_of_turns"]) == (1, 1, 0, 0)


MALFORMED = "malformed_calls", "could not be parsed"
FAILING_CALLS = {
    "raises": (call("misbehave", how="raise"), "errors", "{'error': 'no such luck'}"),
    "exits": (call("misbehave", how="exit"), "errors", "{'error': '0'}"),
    "hangs": (call("misbehave", how="hang"), "timeouts", "Timed out"),
    "hangs in async": (call("later", text="hang"), "timeouts", "Timed out"),
}
BAD_CALLS = FAILING_CALLS | {
    "no JSON": ("<tool_call>\n{'name': \n</tool_call>", *MALFORMED),
    "a list of arguments": ('<tool_call>\n{"name": "add", "arguments": [1]}\n</tool_call>', *MALFORMED),
    "too deep": (call("add", a=json.loads("[" * 120 + "]" * 120)), *MALFORMED),
    "no such tool": (call("nothing"), "unknown_tools", "Tool nothing not found"),
    "lacks an argument": (call("add", a=1), "errors", "missing 1 required"),
}


@pytest.mark.parametrize(
    ("case", "parallel"), [*((case, True) for case in BAD_CALLS), *((case, False) for case in FAILING_CALLS)]
)
def test_a_bad_call_gets_an_error_and_the_episode_goes_on(scripted, case, parallel):
    said, count, answer = BAD_CALLS[case]
    tools = f"rollout.tools=[{WORLDS}:add, {WORLDS}:later, {WORLDS}:misbehave]"
    settings = f"rollout.timeout={0.5 if count == 'timeouts' else 100}", f"rollout.parallel_calls={parallel}"
    metrics, messages, _ = scripted("Counter", [said, call("step", amount=2), "Done"], tools, *settings)
    assert answer in messages[1]["content"]
    counts = {name: value for name, value in metrics.items() if name.startswith("episodes/") and value}
    assert counts | {"episodes/tool_calls": 0} == {f"episodes/{count}": 1, "episodes/tool_calls": 0}
    assert (metrics["turns"], metrics["reward"]) == (3, 2)


@pytest.mark.parametrize("how", ["long", "huge"])
def test_an_observation_that_is_too_long_cuts_the_episode_off(scripted, tokenizer, how):
    said, tools = call("misbehave", how=how), f"rollout.tools=[{WORLDS}:misbehave]"
    metrics, messages, example = scripted("Counter", [said], tools, "rollout.missing_end_penalty=7")
    assert (metrics["episodes/overlong"], metrics["cut_fraction"], metrics["reward"], len(messages)) == (1, 1, -7, 1)
    assert tokenizer.decode(example.completions[0]) == said + END


def test_an_observation_brings_no_control_token(scripted, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tools = f"rollout.tools=[{WORLDS}:misbehave]"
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


@pytest.mark.parametrize("parallel", [True, False])
def test_a_tool_and_a_reward_may_run_event_loops_of_their_own(scripted, parallel):
    code = f"rollout.tools=[{WORLDS}:looping]", f"rewards.loop.function={WORLDS}:looping_reward"
    settings = f"rollout.parallel_calls={parallel}", "rollout.timeout=100"
    metrics, messages, _ = scripted("Counter", [call("looping"), "Done"], *code, *settings)
    assert (messages[1]["content"], metrics["episodes/errors"], metrics["reward/loop"]) == ("looped", 0, 3)


@pytest.mark.parametrize("parallel", [True, False])
def test_episodes_run_inside_a_notebooks_event_loop(trainer_in, parallel):
    trainer = trainer_in("Counting", f"rollout.parallel_calls={parallel}", "train.batch_size=1")

    async def cell():
        return first_rollout(trainer)

    inside = asyncio.run(cell())
    assert inside.metrics["reward"] > 100
    assert inside.batch.examples[0].completions == first_rollout(trainer).batch.examples[0].completions


def test_a_tool_that_asks_for_the_threads_event_loop_gets_the_main_thread(scripted, capsys):
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        _, messages, _ = scripted("Counter", [call("old_looping"), "Done"], f"rollout.tools=[{WORLDS}:old_looping]")
    finally:
        asyncio.set_event_loop(None)
        loop.close()
    assert messages[1]["content"] == "looped"
    assert capsys.readouterr().err.count("needs the main thread") == 1


@pytest.mark.parametrize("world", ["Alarming", "Database"])
def test_episodes_that_need_the_main_thread_are_played_again_there_to_the_same_result(play, world):
    rewards = f"rewards.rows.function={WORLDS}:counting_rows", "eval.samples=1", "train.batch_size=1"
    serial = play(world, *rewards, "rollout.parallel_calls=false", out="serial")
    toys.assert_same_run(serial, play(world, *rewards))
    assert 1 < serial.metrics["reward/rows"] <= serial.metrics["turns"]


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
def test_a_method_named_step_may_be_a_tool(monkeypatch, signature, doc, is_form):
    head, _, returns = signature.partition(")")
    names = {}
    exec(f"class World:\n def reset(self): pass\n def step(self, {head}){returns}: {doc!r}", names)
    # A tool's description is not the matter here, and most of these would be refused for theirs.
    monkeypatch.setattr("transformers.utils.get_json_schema", lambda tool: {"function": {"name": tool.__name__}})
    spec = Environments(RolloutSettings(), None, 100, truncates=False).spec(names["World"]())
    assert (spec.has_step, spec.methods) == (is_form, [] if is_form else ["step"])


def test_the_tokenizers_own_response_template_is_used(scripted, qwen, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    transform = {"type": "function", "function": {"name": "step", "arguments": {"amount": "{content}"}}}
    calls = {"open": "[[", "close": "]]", "content": "int", "repeats": True, "transform": transform}
    fields = {"tool_calls": calls, "content": {"close": END}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model = toys.save_model(tmp_path / "own", tokenizer=tokenizer, max_position_embeddings=4096)
    assert scripted("Counter", ["[[6]]", "Done"], f"model.name={model}")[0]["reward"] == 6


@pytest.mark.parametrize(
    ("where", "recipe"),
    [
        *[("reset", recipe) for recipe in toys.SAMPLING],  # such an episode has no tokens
        *[("step", recipe) for recipe in toys.SAMPLING],
        ("shape", "ppo"),
        ("nan", "grpo"),
        ("hang", "ppo"),
        ("get_reward", "distill"),
        ("close", "grpo"),
    ],
)
def test_a_failing_environment_costs_only_its_own_episodes_and_is_closed(trainer_in, capsys, recipe, where):
    rows = [{"prompt": "Guess", "fails": where if n == 0 else "never"} for n in range(4)]
    settings = "data.shuffle=false", f"rollout.timeout={1 if where == 'hang' else 100}"
    trainer = trainer_in("Failing", *settings, recipe=recipe, rows=rows)
    unrated = first_rollout(trainer).rewards.view(4, -1).isnan().all(1)
    assert unrated.tolist() == [where != "close", False, False, False]
    metrics = trainer.step()
    assert metrics["episodes/timeouts" if where == "hang" else "episodes/errors"] == 0.25
    assert "skipped" not in metrics and metrics["grad_norm"] > 0
    assert worlds.LOG.count("made") == worlds.LOG.count("closed") > 4
    assert capsys.readouterr().err.count("The run goes on") == 1


def test_environments_are_closed_when_a_reward_ends_the_run(play):
    with pytest.raises(MinirlError, match="ZeroDivisionError"):
        play("Failing", f"rewards.bad.function={WORLDS}:dividing")
    assert worlds.LOG.count("made") == worlds.LOG.count("closed") == 1 + 4 * 3


def test_a_slow_call_does_not_hold_up_the_other_episodes(trainer_in):
    """The first episode's step returns only when all the others have taken all their turns."""
    rows = [{"prompt": "Guess", "slow": n == 0} for n in range(6)]
    settings = "train.batch_size=6", "rollout.batch_size=2", "data.shuffle=false"
    every_token_stops = f"rollout.stop_token_ids={list(range(toys.VOCABULARY))}"
    metrics = first_rollout(trainer_in("Waiting", *settings, every_token_stops, recipe="ppo", rows=rows)).metrics
    assert (metrics["turns"], metrics["episodes/errors"]) == (3, 0)


def test_without_parallel_calls_their_order_is_the_same_every_time_and_all_are_on_the_main_thread(trainer_in):
    settings = "rollout.parallel_calls=false", "rollout.batch_size=3", "train.batch_size=3"
    trainer = trainer_in("Recording", *settings)
    orders = []
    usual = sys.getswitchinterval()
    try:
        for interval in usual, 1e-6, 1e-4:  # how soon one thread makes way for the other
            sys.setswitchinterval(interval)
            worlds.LOG.clear()
            first_rollout(trainer)
            orders.append(list(worlds.LOG))
    finally:
        sys.setswitchinterval(usual)
    assert orders[0] == orders[1] == orders[2]
    assert {thread for _, _, thread in orders[0]} == {"MainThread"}
    stepping = [name for method, name, _ in orders[0] if method == "step"]
    assert len(list(groupby(stepping))) > len(set(stepping)) > 3  # the episodes do interleave


@pytest.mark.parametrize(
    "recipe",
    ["grpo", pytest.param("ppo", marks=pytest.mark.release), pytest.param("distill", marks=pytest.mark.release)],
)
@pytest.mark.slow
def test_results_are_the_same_bit_for_bit_whatever_returns_first_and_after_a_resume(play, recipe):
    common = "train.steps=2", "optimizer.lr=0.01", "data.eval_fraction=0.3", "rollout.batch_size=4"
    common += "train.batch_size=2", "rollout.max_new_tokens=60"
    common += ("grpo.resample=1", "grpo.epochs=2") if recipe == "grpo" else ()
    serial = play("Hinting", *common, "rollout.parallel_calls=false", recipe=recipe, out="serial")
    play("Hinting", *common, "train.steps=1", recipe=recipe)
    resumed = play("Hinting", *common, "rollout.batch_size=7", recipe=recipe)
    toys.assert_same_run(serial, resumed)
    assert serial.metrics["turns"] > 1
    assert toys.lines(serial, evaluations=True)[-1] == toys.lines(resumed, evaluations=True)[-1]


def test_episodes_are_sampled_with_the_noise_that_rounding_cannot_sway(trainer_in, assemble):
    """The engine's tests show what that noise does."""
    in_episodes = trainer_in("Counting").run.samplers[0].collector
    in_one_turn = assemble("grpo").run.samplers[0].collector
    assert (in_episodes.params(7).noise_seed, in_one_turn.params(7).noise_seed) == (7, None)


@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_ppos_critic_reaches_across_turns(trainer_in, mode):
    """Values start at 0, so a token's return is the score discounted over the sampled tokens after it."""
    settings = "train.steps=1", "ppo.kl_coef=0", "ppo.gamma=0.9", "ppo.lam=1", f"ppo.critic.mode={mode}"
    trainer = trainer_in("Counting", *settings, recipe="ppo")
    batch, _, _, scores, _ = first_rollout(trainer)
    metrics = trainer.step()
    returns = torch.cat([score * 0.9 ** torch.arange(n) for score, n in zip(scores, batch.lengths, strict=True)])
    assert metrics["value_loss"] == pytest.approx(0.5 * returns.square().mean().item(), rel=1e-4)
    assert not all(batch.mask[row, : batch.lengths[row]].all() for row in range(len(batch)))


@pytest.mark.parametrize("recipe", ["ppo", pytest.param("grpo", marks=pytest.mark.release)])
@pytest.mark.slow
def test_it_learns_in_an_environment(play, recipe):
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
def test_what_cannot_work_is_refused_before_the_weights_load(play, monkeypatch, world, overrides, message):
    monkeypatch.setattr("minirl.models.source.ModelSource.weights", lambda *_, **__: sys.exit("loaded"))
    with pytest.raises(InputError, match=message):
        play(world, *overrides)


def test_check_shows_an_episodes_prompt_and_another_environment_cannot_resume(play, capsys):
    run = play("Hinting", "train.steps=1", rows=ROW)
    assert main(["check", str(run.output_dir), "--sample"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"An episode's prompt.*Guess \(\d+\)", shown, re.S)
    assert "groups (100%) would give a signal" in shown
    with pytest.raises(InputError, match=r"rollout\.environment: not what it was"):
        play("Counting", rows=ROW)
