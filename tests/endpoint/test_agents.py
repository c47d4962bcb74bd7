"""Training through the endpoint: which tokens are trained, what faults lead to, and resuming."""

import asyncio
import json
import math
import signal
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

import minirl
from minirl import InputError, MinirlError
from minirl.cli import main
from minirl.config import load
from minirl.engine.paged_decoder import PagedDecoder
from minirl.recipe import Batch, Example
from minirl.train.setup import Setup
from minirl.train.trainer import Trainer
from tests import toys
from tests.endpoint import agents
from tests.endpoint.agents import Client, assistant, user
from tests.scripted import ScriptedGenerator


class Recording:
    """A generator that notes each context and what was sampled after it."""

    def __init__(self, generator):
        self.generator = generator
        self.turns = []

    def __getattr__(self, name):
        return getattr(self.generator, name)

    async def generate(self, tokens, *args, **options):
        sample = await self.generator.generate(tokens, *args, **options)
        self.turns.append((tokens, sample.tokens))
        return sample


def recorded(trainer):
    sampler = trainer.run.samplers[0]
    recording = Recording(sampler.collector.generator)
    sampler.collector = replace(sampler.collector, generator=recording)
    return sampler, recording


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_exactly_the_sampled_tokens_are_trained_each_in_the_context_that_it_had(trainer_with, tmp_path, family):
    folder = toys.save_model(tmp_path / "model", family, max_position_embeddings=1024)
    trainer = trainer_with(agents.tangled, model__name=str(folder))
    sampler, recording = recorded(trainer)
    rollout = sampler.rollout(trainer.batch(1), group_size=2)
    assert rollout.metrics["turns"] == 5
    assert rollout.metrics["fork_fraction"] == 3 / 4
    assert rollout.batch.ends.sum(1).tolist() == [4] * 4

    policy = trainer.learner.policy
    policy.logprobs(rollout.batch).sum().backward()
    model = toys.make_model(family, max_position_embeddings=1024)
    plain = [Example(context, [tokens]) for context, tokens in recording.turns]
    expected = toys.own_logprobs(model, Batch(plain), 0.8)
    expected.sum().backward()
    ours = rollout.logps[rollout.batch.mask].sort().values
    torch.testing.assert_close(ours, expected[expected != 0].sort().values.detach(), rtol=0, atol=1e-4)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(policy.model.get_parameter(name).grad, weight.grad, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("aside", [False, True])
def test_a_long_conversation_feeds_each_token_once(trainer_with, monkeypatch, aside):
    def chatty(base_url, api_key):
        client = Client(base_url, api_key)
        history = []
        for turn in range(30):
            if aside:
                client.ask([user(f"Is {turn} safe?")])
            history.append(user(f"Turn {turn}"))
            history.append(assistant(client.ask(history)))
        return 1

    trainer = trainer_with(chatty, rollout__max_turns=60, rollout__batch_size=1)
    prefilled = []
    extend = PagedDecoder.extend

    def counting(self, rows, tokens):
        prefilled.extend(map(len, tokens))
        return extend(self, rows, tokens)

    monkeypatch.setattr(PagedDecoder, "extend", counting)
    sampler, recording = recorded(trainer)
    rollout = sampler.rollout(trainer.batch(1).rows([0]))
    whole = sum(map(len, recording.turns[-1]))
    whole += sum(len(context + tokens) for context, tokens in recording.turns[::2]) * aside
    assert rollout.metrics["episodes/forks"] == 30 * aside
    assert sum(prefilled) <= whole - rollout.batch.lengths.sum() + 29  # each turn's last token is fed with the next
    assert whole * 0.8 < rollout.batch.tokens() <= whole


def test_under_ppo_each_segment_gets_the_episodes_reward(trainer_with):
    trainer = trainer_with(agents.tangled, recipe="ppo", ppo__lam=1, ppo__gamma=0.5)
    recipe = trainer.recipe
    rollout = recipe.sampler.rollout(trainer.batch(1))
    rewards = recipe.token_rewards(rollout, torch.zeros_like(rollout.logps))
    _, returns = recipe.gae(rewards, torch.randn_like(rewards), rollout.batch)
    for number, example in enumerate(rollout.batch.examples):
        starts = [fork.start for fork in example.forks[0]]
        for part, mask in zip(
            returns[number].tensor_split(starts), rollout.batch.mask[number].tensor_split(starts), strict=True
        ):
            expected = rollout.rewards[number] * 0.5 ** torch.arange(mask.sum()).flip(0)
            torch.testing.assert_close(part[mask], expected)


@pytest.mark.parametrize(
    "recipe", ["grpo", pytest.param("ppo", marks=pytest.mark.slow), pytest.param("distill", marks=pytest.mark.slow)]
)
def test_a_resume_is_exact_however_the_requests_arrive(settings, qwen, recipe):
    own = {"distill__teacher": str(qwen)} if recipe == "distill" else {}
    whole = minirl.run(*settings(agents.tangled, recipe, "whole", **own))
    minirl.run(*settings(agents.tangled, recipe, train__steps=1, **own))
    resumed = minirl.run(*settings(agents.tangled, recipe, rollout__batch_size=1, **own))
    toys.assert_same_run(whole, resumed)
    line = toys.lines(whole)[-1]
    assert line["reward/agent"] == pytest.approx(line["reward/first"] + line["reward/second"])
    assert recipe == "distill" or line["grad_norm"] > 0


def test_agents_that_wait_for_each_other_do_not_wait_for_a_cache(trainer_with):
    lock = threading.Lock()

    def polite(base_url, api_key):
        for turn in range(3):
            with lock:
                Client(base_url, api_key).ask([user(f"Anew {turn}")])
        return 1

    assert trainer_with(polite, rollout__batch_size=1, rollout__timeout=20).step()["turns"] == 3


@pytest.mark.parametrize("agent", [agents.asynchronous, pytest.param(agents.in_a_subprocess, marks=pytest.mark.slow)])
def test_other_kinds_of_agent_train(trainer_with, agent):
    metrics = trainer_with(agent, train__batch_size=1).step()
    assert metrics["episodes/failed"] == 0
    assert metrics["grad_norm"] > 0


@pytest.mark.slow
def test_an_agent_on_smolagents_runs_unchanged(played, qwen, tmp_path):
    import smolagents

    @smolagents.tool
    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: Another.
        """
        return a + b

    def solve(base_url, api_key, question):
        model = smolagents.OpenAIModel("any", api_base=base_url, api_key=api_key)
        return float(smolagents.ToolCallingAgent([add], model, verbosity_level=-1).run(question) == "3")

    def script(context, _):
        if "Observation:\n3" in context:
            return 'final_answer", "arguments": {"answer": "3"}}\n</tool_call>'
        return 'add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'

    long = toys.save_model(
        tmp_path / "long", tokenizer=AutoTokenizer.from_pretrained(qwen), max_position_embeddings=16384
    )
    trajectory = played(solve, script, model__name=str(long))
    assert (trajectory.reward, trajectory.counts["tool_calls"]) == (1, 2)


def asks_then(action):
    def agent(base_url, api_key):
        Client(base_url, api_key).ask([user("Hi")])
        return action()

    return agent


async def hangs(base_url, api_key):
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("agent", "count", "warning"),
    [
        (asks_then(lambda: 1 / 0), "errors", "ZeroDivisionError"),
        (asks_then(sys.exit), "errors", "SystemExit"),
        (asks_then(lambda: "1"), "errors", "must return a finite number"),
        (asks_then(lambda: {"a": math.nan}), "errors", "must return a finite number"),
        (asks_then(lambda: time.sleep(5)), "timeouts", "rollout.timeout=1"),
        (hangs, "timeouts", "rollout.timeout=1"),
        (lambda base_url, api_key: 1, "no_requests", "without a reply"),
    ],
)
def test_a_faulty_agent_fails_its_episode_which_gets_no_reward(played, capsys, agent, count, warning):
    trajectory = played(agent, ["Hi"], rollout__timeout=1)
    assert (trajectory.ended, trajectory.counts[count], trajectory.counts["failed"]) == ("failed", 1, 1)
    assert math.isnan(trajectory.reward)
    assert warning in capsys.readouterr().err


class Slow(ScriptedGenerator):
    """Its first reply takes long."""

    draws = ()

    async def generate(self, tokens, params, draws, *args, **options):
        self.draws += (draws.tolist(),)
        await asyncio.sleep(1.5 * (len(self.draws) == 1))
        return await super().generate(tokens, params, draws, *args, **options)


def test_waiting_for_the_model_does_not_count_towards_the_timeout(played):
    assert played(asks_then(lambda: 1), Slow(["Hi"]), rollout__timeout=1).reward == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_given_up_is_not_trained_and_its_retry_has_the_same_draws(played, stream):
    def impatient(base_url, api_key):
        list(Client(base_url, api_key, timeout=0.5).create([user("Hi")], stream=stream))
        return 1

    trajectory = played(impatient, generator := Slow(["Hi"]), rollout__max_turns=1)
    assert (trajectory.counts["disconnects"], trajectory.counts["turns"], trajectory.reward) == (1, 1, 1)
    assert generator.draws[0] == generator.draws[1]


def test_a_request_that_is_asked_again_is_sampled_anew_and_both_are_trained(trainer_with):
    def again(base_url, api_key):
        return len({Client(base_url, api_key).ask([user("Hi")]) for _ in range(2)})

    metrics = trainer_with(again).step()
    assert [metrics[name] for name in ("reward", "turns", "episodes/repeated_requests")] == [2, 2, 1]


@pytest.mark.parametrize(("growth", "ending"), [(1, "out_of_turns"), (900, "overlong")])
def test_an_agent_that_raises_at_a_limit_gets_the_lowest_reward(trainer_with, growth, ending):
    def endless(base_url, api_key, number):
        client = Client(base_url, api_key)
        history = [user("Hi"), assistant(client.ask([user("Hi")]))]
        while number:
            history.append(user("x" * growth))
            history.append(assistant(client.ask(history)))
        return -3

    trainer = trainer_with(endless)
    collector = trainer.run.samplers[0].collector
    (ends,), (goes_on,) = collector.collect(trainer.run.data.take([0, 1]), 1, np.random.RandomState(0))
    assert (ends.reward, goes_on.reward, goes_on.ended) == (-3, -3, ending)
    ((alone,),) = collector.collect(trainer.run.data.take([1]), 1, np.random.RandomState(0))
    assert alone.reward == 0


def test_an_agent_can_trim_its_history_when_it_is_told_that_the_context_is_full(played):
    def trimming(base_url, api_key):
        client = Client(base_url, api_key)
        with pytest.raises(openai.BadRequestError) as refused:
            client.ask([user("x" * 3000)])
        client.ask([user("x")])
        return refused.value.code == "context_length_exceeded"

    trajectory = played(trimming, ["Hi"], rollout__missing_end_penalty=0.5)
    assert (trajectory.reward, trajectory.ended) == (1, "done")


def test_a_fault_of_the_generator_ends_the_run_and_is_not_blamed_on_the_agent(played):
    def script(context, turn):
        raise MinirlError("no logits")

    with pytest.raises(MinirlError, match="no logits"):
        played(asks_then(lambda: 1), script)


def test_rewards_score_what_the_agent_leaves_to_them(settings, capsys):
    seen = []

    def judge(prompts, completions, number):
        seen.append((prompts[0], completions[0]))
        return [agents.score(each[-1]["content"]) for each in completions]

    options = {"rewards__judge__function": judge, "data__eval_fraction": 0.4}
    run = minirl.run(*settings(asks_then(lambda: None), **options))
    assert seen[0][0] == [user("Hi")]
    assert [turn["role"] for turn in seen[0][1]] == ["assistant"]
    assert "reward/agent" not in toys.lines(run)[0]
    assert not [
        each for each in json.loads((run.output_dir / "evaluation.json").read_text()) if "agent" in each["metric"]
    ]


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (lambda base_url, api_key, task: 1, {}, "needs `task`.* api_key, base_url, number, question"),
        (lambda base_url, api_key, prompt: 1, {}, "needs `prompt`"),
        (lambda question: 1, {}, "must take the arguments `base_url` and `api_key`"),
        (agents.tangled, {"rollout__tools": ["a.py:b"]}, "has its own tools"),
        (agents.tangled, {"recipe": "sft"}, "not apply to the sft recipe"),
    ],
)
def test_a_config_that_cannot_work_is_refused(trainer_with, agent, options, message):
    with pytest.raises(InputError, match=message):
        trainer_with(agent, **options)


@pytest.mark.slow
def test_the_commands_play_the_agent(settings, tmp_path, capsys):
    run = str(minirl.run(*settings(f"{agents.__file__}:tangled", data__eval_fraction=0.4)).output_dir)
    assert main(["check", f"{run}/config.yaml", "--sample"]) == 0
    assert "user: So?" in capsys.readouterr().out
    assert main(["eval", run, "--json"]) == 0
    assert "reward" in {record["metric"] for record in json.loads(capsys.readouterr().out)}
    assert main(["generate", run, "--prompts", str(tmp_path / "rows.jsonl"), "--tools"]) == 0
    assert [len(json.loads(line)["completion"]) for line in capsys.readouterr().out.splitlines()] == [8] * 6
    assert main(["generate", run, "Hi"]) == 0
    assert "minirl serve" in capsys.readouterr().err


def test_an_error_is_the_models_fault_only_right_after_a_limit_and_is_shown_even_then(played, capsys):
    def agent(turns):
        def play(base_url, api_key):
            for turn in range(turns):
                Client(base_url, api_key).ask([user("long" if turn == 0 else "short")])
            raise OSError("the sandbox is down")

        return played(play, lambda context, _: "x" * 300 * ("long" in context))

    assert (agent(1).counts["gave_up"], agent(1).reward) == (1, 0)
    assert "the sandbox is down" in capsys.readouterr().err
    assert agent(2).ended == "failed"


def test_episodes_that_a_signal_may_have_spoilt_are_played_again_on_the_resume(settings):
    calls = []

    def agent(base_url, api_key, question):
        reply = Client(base_url, api_key).ask([user(question)])
        calls.append(question)
        if len(calls) == 20:  # in the second step of the second run
            signal.raise_signal(signal.SIGINT)
            return 0  # as one does whose subprocess has died
        return agents.score(reply)

    whole = minirl.run(*settings(agent, out="whole"))
    with pytest.raises(MinirlError, match="after step 1"):
        minirl.run(*settings(agent))
    toys.assert_same_run(whole, minirl.run(*settings(agent)))


def test_an_agents_rows_are_passed_on_whatever_they_hold(trainer_with, tmp_path):
    rows = [{"prompt": "x" * 9000, "system": "linux", "tools": ["search"]}, {"system": "mac", "tools": []}]
    seen = []

    def agent(base_url, api_key, **row):
        seen.append(row)
        return len(Client(base_url, api_key).ask([user("Hi")]))

    trainer_with(agent, data__path=str(toys.write_rows(tmp_path / "tasks.jsonl", rows))).step()
    assert all(({"prompt": ""} | row) in seen for row in rows)


def test_the_lookup_agent_is_trained_on_the_same_tokens_as_the_lookup_environment(toy, tmp_path):
    def first_batch(name):
        overrides = [f"model.name={toy}/model", f"output_dir={tmp_path}", "data.limit=10", "train.batch_size=3"]
        job = load(name, [*overrides, "data.eval_fraction=0", "rollout.max_new_tokens=100"])
        trainer = Trainer(Setup(job, generator=ScriptedGenerator(["Mia. Then", "Lima\n"])))
        rollout = trainer.recipe.sampler.rollout(Batch(trainer.run.data.take([0, 1])), group_size=2)
        return [(row.prompt, row.completions, row.trained) for row in rollout.batch.examples], rollout.rewards.tolist()

    assert first_batch("grpo/lookup-agent") == first_batch("grpo/lookup")
    assert first_batch("grpo/lookup")[1] == [1, 1, 0, 0]
