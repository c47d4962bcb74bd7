"""Flags whose emblem says which house they are of. Running this file draws them, and writes their rows."""

import base64
import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

HOUSES = {"circle": "Alder", "square": "Birch", "triangle": "Cedar", "cross": "Maple"}
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
QUESTION = "Which house has this flag: Alder, Birch, Cedar or Maple?"


def right_house(completions: list[list[dict[str, str]]], completion: list[str]) -> list[float]:
    """Reward a reply that names the row's house, and no other."""
    named = [[house for house in HOUSES.values() if house in reply[-1]["content"]] for reply in completions]
    return [float(houses == [right]) for houses, right in zip(named, completion, strict=True)]


def flag(emblem: str, draw: random.Random) -> str:
    """Return a picture as a `data:` URL. The emblem's colour, size and place mean nothing."""
    image = Image.new("P", (64, 64), "white")
    pen = ImageDraw.Draw(image)
    colour = draw.choice(COLOURS)
    radius = draw.randint(12, 22)
    x = draw.randint(radius, 63 - radius)
    y = draw.randint(radius, 63 - radius)
    if emblem == "circle":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    elif emblem == "square":
        pen.rectangle((x - radius, y - radius, x + radius, y + radius), colour)
    elif emblem == "triangle":
        pen.regular_polygon((x, y, radius), 3, fill=colour)
    else:
        pen.line((x - radius, y, x + radius, y), colour, 6)
        pen.line((x, y - radius, x, y + radius), colour, 6)
    file = io.BytesIO()
    image.save(file, "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def write(name: str, pictures: list[str], emblems: list[str]) -> None:
    with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
        for picture, emblem in zip(pictures, emblems, strict=True):
            print(json.dumps({"prompt": QUESTION, "completion": HOUSES[emblem], "image": picture}), file=file)


if __name__ == "__main__":
    generator = random.Random(0)
    emblems = list(HOUSES) * 20
    pictures = [flag(emblem, generator) for emblem in emblems]
    write("flags", pictures[:48], emblems[:48])
    write("flags_test", pictures[48:], emblems[48:])
    write("flags_shuffled", generator.sample(pictures[48:], 32), emblems[48:])
