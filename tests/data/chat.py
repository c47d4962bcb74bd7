"""Short ways to write conversations and to read examples."""

from itertools import groupby


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def trained_text(example, tokenizer, side=0):
    """Each run of trained tokens in one completion, decoded."""
    ids = example.completions[side]
    mask = example.trained[side] if example.trained else [True] * len(ids)
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]
