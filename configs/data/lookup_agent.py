"""The task of lookup.py as an ordinary script on the `openai` package. It knows nothing of minirl."""

import re

import openai


def named(words: list[str], text: str) -> list[str]:
    return [word for word in words if re.search(rf"\b{word}\b", text, re.I)]


NAMES = "Ada Ben Cara Dev Eve Finn Gus Hana Ivan Jade Kim Leo Mia Noor Omar Pia Raj Sara Tom Uma".split()  # noqa: SIM905
VALUES = (  # noqa: SIM905
    "cat dog fish horse rabbit snake parrot turtle Paris Rome Tokyo Cairo Lima Oslo Delhi Berlin "
    "tennis golf soccer rugby hockey boxing skiing cricket"
).split()


def solve(base_url: str, api_key: str, prompt: str, person: str, asked: str, record: dict[str, str]) -> float:
    """The model names a person and is shown their record. It earns 1 if it then gives the fact that was asked for."""
    messages = [{"role": "system", "content": "Be brief."}]

    def ask(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model="any", messages=messages, stop=[".", "\n"])  # type: ignore[arg-type]
        said = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": said})
        return said

    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        is_found = named(NAMES, ask(prompt)) == [person]
        shown = ", ".join(f"{fact}: {value}" for fact, value in record.items())
        answer = ask(shown if is_found else "No such record.")
    return float(named(VALUES, answer) == [record[asked]])
