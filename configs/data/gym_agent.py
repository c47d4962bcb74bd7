"""Plays tasks that reasoning-gym generates and scores. A row is `{"task": NAME, "seed": N, "settings": {...}}`."""

from typing import Any

import openai
import reasoning_gym


def solve(base_url: str, api_key: str, task: str, seed: int, settings: dict[str, Any] | None = None) -> float:
    tasks = reasoning_gym.create_dataset(task, size=1, seed=seed, **(settings or {}))
    entry = tasks[0]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        reply = client.chat.completions.create(
            model="any",
            messages=[
                {"role": "system", "content": "Give only the answer."},
                {"role": "user", "content": entry["question"]},
            ],
        )
    return tasks.score_answer((reply.choices[0].message.content or "").strip(), entry)
