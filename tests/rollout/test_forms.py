"""The other forms that environments and rows come in: messages, Gymnasium's, and a row's own tools."""

import json

import gymnasium
import numpy as np
import pytest

from minirl import InputError
from tests.rollout import worlds
from tests.scripted import ScriptedGenerator

TOOLS = f"rollout.tools=[{worlds.__name__}:add,{worlds.__name__}:later]"
ADD = {"type": "function", "function": {"name": "add", "description": "As the data says it.", "parameters": {}}}


@pytest.fixture
def groups(trainer_in, qwen):
    def groups(world, turns, *overrides, rows=None, n=1):
        roomy = f"model.name={qwen}", "data.max_length=4096", "rollout.max_new_tokens=600", "rollout.stop_token_ids=[]"
        generator = ScriptedGenerator(turns, end="<|im_end|>")
        trainer = trainer_in(world, *roomy, *overrides, generator=generator, rows=rows)
        groups.decode = trainer.setup.chat.tokenizer.decode
        return trainer.run.samplers[0].collector.collect(list(trainer.run.data), n, np.random.RandomState(0))

    return groups


@pytest.mark.parametrize(("prompt", "asked"), [("Guess", ["Guess", "Begin"]), ("", ["Begin"])])
def test_messages_from_reset_and_step_are_turns(groups, prompt, asked):
    ((trajectory,),) = groups("Talking", ["Hi", "Done"], "data.system=Default", rows=[{"prompt": prompt}])
    turns = "".join(f"<|im_start|>user\n{text}<|im_end|>\n" for text in asked)
    assert groups.decode(trajectory.prompt + trajectory.tokens) == (
        f"<|im_start|>system\nRules<|im_end|>\n{turns}<|im_start|>assistant\nHi<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nSeen\n</tool_response><|im_end|>\n<|im_start|>user\nMore<|im_end|>\n"
        "<|im_start|>assistant\nDone<|im_end|>"
    )
    assert trajectory.reward == 2


class Dice(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = options["turns"]
        return int(self.np_random.integers(10**9)), {}

    def step(self, action):
        """Rolls.

        Args:
            action: Anything.
        """
        self.turns -= 1
        return f"{self.turns} left", 0.5, False, not self.turns, {}


def test_a_gymnasium_environment_gives_a_group_one_task_and_repeats_it(groups, monkeypatch):
    monkeypatch.setattr(worlds, "Dice", Dice, raising=False)
    rows = [{"prompt": "Roll ", "turns": 2}] * 2
    first, again = (groups("Dice", ["Go"], rows=rows, n=2) for _ in range(2))
    prompts = [each.source[0]["content"] for group in first for each in group]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    assert [each.source for each in first[0]] == [each.source for each in again[0]]
    assert (first[0][0].reward, first[0][0].turns[1]["content"], first[0][0].ended) == (1, "1 left", "done")


def test_a_row_chooses_its_tools_and_the_model_sees_the_rows_schemas(groups):
    rows = [{"prompt": "Go", "tools": tools} for tools in ([ADD], [], None)]
    call = '<tool_call>\n{"name": "later", "arguments": {"text": "Hi"}}\n</tool_call>'
    (chosen,), (none,), (every,) = groups("Counting", [call], TOOLS, "rollout.max_turns=2", rows=rows)
    assert chosen.prompt == chosen.row.prompt  # which is how SFT renders the row
    assert json.dumps(ADD) in groups.decode(chosen.prompt)
    assert "<tools>" not in groups.decode(none.prompt)
    assert [each.counts["unknown_tools"] for each in (chosen, none, every)] == [2, 2, 0]
    assert every.turns[1]["content"] == "Hi!"


def test_a_row_with_a_tool_that_is_not_there_is_refused_at_the_start(trainer_in, qwen):
    missing = {"type": "function", "function": {"name": "subtract"}}
    rows = [{"prompt": "Go", "tools": [ADD]}] * 20 + [{"prompt": "Go", "tools": [missing]}]
    with pytest.raises(InputError, match="has 'subtract', and there are add, later"):
        trainer_in("Counting", TOOLS, f"model.name={qwen}", "data.max_length=4096", rows=rows)
