"""An environment in which the answer is known only after asking for it. Running this file writes its rows."""

import json
import random
import re
from pathlib import Path

NAMES = "Ada Ben Cara Dev Eve Finn Gus Hana Ivan Jade Kim Leo Mia Noor Omar Pia Raj Sara Tom Uma".split()  # noqa: SIM905
FACTS = {
    "pet": ["cat", "dog", "fish", "horse", "rabbit", "snake", "parrot", "turtle"],
    "city": ["Paris", "Rome", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi", "Berlin"],
    "sport": ["tennis", "golf", "soccer", "rugby", "hockey", "boxing", "skiing", "cricket"],
}


def named(words: list[str], text: str) -> list[str]:
    return [word for word in words if re.search(rf"\b{word}\b", text, re.I)]


class Lookup:
    """The model names a person and is shown their record. It then has one turn to give the fact that was asked for."""

    def reset(self, person: str, asked: str, record: dict[str, str]) -> None:
        self.person, self.asked, self.record, self.looked = person, asked, record, False

    def step(self, text: str) -> tuple[str, float, bool]:
        if self.looked:
            every = [value for values in FACTS.values() for value in values]
            return "", float(named(every, text) == [self.record[self.asked]]), True
        self.looked = True
        return self.show() if named(NAMES, text) == [self.person] else "No such record.", 0.0, False

    def show(self) -> str:
        return ", ".join(f"{fact}: {value}" for fact, value in self.record.items())


class Withheld(Lookup):
    """Shows a record of the same form that was drawn at random, so a model can be right only by chance: 1 in 8."""

    def show(self) -> str:
        return ", ".join(f"{fact}: {random.choice(FACTS[fact])}" for fact in self.record)


def row(draw: random.Random) -> dict:
    person, asked = draw.choice(NAMES), draw.choice(list(FACTS))
    record = {fact: draw.choice(FACTS[fact]) for fact in draw.sample(list(FACTS), len(FACTS))}
    prompt = f"Find the {asked} of {person}. First say whose record you need. Then answer in one word."
    return {"prompt": prompt, "person": person, "asked": asked, "record": record}


if __name__ == "__main__":
    generator = random.Random(0)
    Path(__file__).with_suffix(".jsonl").write_text("".join(json.dumps(row(generator)) + "\n" for _ in range(480)))
