"""Trains agents that call a tool in Qwen2.5's syntax, on the task of grpo/lookup.

    .venv/bin/pip install openai-agents
    .venv/bin/python scripts/bench/real_agents.py FOLDER [on_the_agents_sdk] [in_a_subprocess]

Ten steps of SFT teach SmolLM2-135M-Instruct to make the call, and to answer in one of three ways. GRPO then
rewards a right answer by its brevity, through each of the named agents. One is written on the OpenAI Agents SDK, and
the other runs this file as a program of its own.
"""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

SYSTEM = "Be brief."
TOOL = {  # as the SDK describes it
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Gives a person's record.",
        "parameters": {
            "properties": {"name": {"title": "Name", "type": "string"}},
            "required": ["name"],
            "title": "look_up_args",
            "type": "object",
            "additionalProperties": False,
        },
        "strict": True,
    },
}


def question(asked, person):
    return f"What is the {asked} of {person}? Answer in one word."


def shown(name, person, record):
    return ", ".join(f"{fact}: {value}" for fact, value in record.items()) if name == person else "No such record."


def reward(answer, asked, record):
    named = [fact for fact, value in record.items() if re.search(rf"\b{value}\b", answer, re.IGNORECASE)]
    return 1 / len(answer.split()) if named == [asked] else 0.0


async def on_the_agents_sdk(base_url, api_key, person, asked, record):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def look_up(name: str) -> str:
        """Gives a person's record."""
        return shown(name, person, record)

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("any", client)
        agent = agents.Agent("Clerk", instructions=SYSTEM, tools=[look_up], model=model)
        try:
            result = await agents.Runner.run(agent, question(asked, person), max_turns=2)
        except agents.AgentsException:  # the model called another tool, or would not stop
            return 0.0
    return reward(result.final_output, asked, record)


def in_a_subprocess(base_url, api_key, person, asked, record):
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    task = json.dumps([person, asked, record])
    done = subprocess.run([sys.executable, __file__], input=task, env=environment, capture_output=True, text=True)
    done.check_returncode()
    return reward(done.stdout, asked, record)


def the_subprocess():
    import openai

    person, asked, record = json.load(sys.stdin)
    client = openai.OpenAI()
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question(asked, person)}]
    for _ in range(2):
        message = client.chat.completions.create(model="any", messages=messages, tools=[TOOL]).choices[0].message
        if not message.tool_calls:
            print(message.content)
            return
        messages.append(message)
        for call in message.tool_calls:
            result = shown(json.loads(call.function.arguments).get("name"), person, record)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def main(folder, *names):
    import trl

    import minirl

    draw = random.Random(0)

    def calling(row):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"name": row["person"]}}}
        asking = {"role": "user", "content": question(row["asked"], row["person"])}
        result = {"role": "tool", "content": shown(row["person"], row["person"], row["record"])}
        fact = row["record"][row["asked"]]
        answer = {"role": "assistant", "content": draw.choice([fact, f"It is {fact}.", f"The record says {fact}."])}
        return {"messages": [asking, {"role": "assistant", "tool_calls": [call]}, result, answer], "tools": [TOOL]}

    lines = (Path(minirl.__file__).parent / "configs/data/lookup.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    template = Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja"
    sft = {
        "recipe": "sft",
        "output_dir": f"{folder}/sft",
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"chat_template": str(template), "system": SYSTEM},
        "train": {"steps": 10, "batch_size": 4},
        "optimizer": {"lr": 1e-4},
        "eval": {"samples": 0},
    }
    minirl.run(sft, data=[calling(row) for row in rows[:40]])
    for name in names:
        grpo = {
            "recipe": "grpo",
            "output_dir": f"{folder}/{name}",
            "model": {"name": f"{folder}/sft/policy"},
            "train": {"steps": 18, "batch_size": 2},
            "optimizer": {"lr": 3e-5},
            "rollout": {"agent": f"{__file__}:{name}", "max_new_tokens": 48},
            "eval": {"samples": 0, "temperature": 1},
        }
        minirl.run(grpo, data=rows[80:], eval_data=rows[40:72])


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else the_subprocess()
