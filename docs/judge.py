"""A language model as judge, over any OpenAI-compatible endpoint."""

import asyncio
import json
import os
import urllib.request

GRADE = {"type": "object", "properties": {"grade": {"enum": [1, 2, 3, 4, 5]}}, "required": ["grade"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "grade", "schema": GRADE | {"additionalProperties": False}}}


def make_judge(url: str, model: str, criterion: str, at_once: int = 8):
    limit, key = asyncio.Semaphore(at_once), os.environ.get("JUDGE_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    task = f'Grade the reply from 1 (worst) to 5 (best). {criterion} Answer as {{"grade": N}}.'

    def ask(prompt, completion) -> float | None:
        case = json.dumps({"prompt": prompt, "reply": completion}, ensure_ascii=False)
        messages = [{"role": "system", "content": task}, {"role": "user", "content": case}]
        body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 32, "response_format": FORMAT}
        request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as response:  # a failure saves the run, and stops it
            said = json.load(response)["choices"][0]["message"]["content"]
        try:
            return [1, 2, 3, 4, 5].index(json.loads(said)["grade"]) / 4
        except (ValueError, TypeError, KeyError):
            return None  # no verdict, which unrated_fraction shows

    async def grade(prompt, completion) -> float | None:
        async with limit:
            return await asyncio.to_thread(ask, prompt, completion)

    async def judge(prompts, completions) -> list[float | None]:
        return await asyncio.gather(*map(grade, prompts, completions))

    return judge
