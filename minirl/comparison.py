"""The same few prompts, completed with the same random numbers before and after training."""

from dataclasses import replace
from typing import Any

from minirl import console
from minirl.context import Run
from minirl.example import Example, transcript
from minirl.models.policy import Policy
from minirl.rollout import complete, completion_text, end_ids
from minirl.sampler import Sampling, uniforms

OFFLINE_TOKENS = 32


def prompts(run: Run) -> list[Example]:
    """Distinct ones, held out if possible."""
    rows, wanted = run.data if run.eval_data is None else run.eval_data, run.config.eval.samples
    if "policy" not in run.parts:
        return []
    distinct = {tuple(example.prompt): example for example in rows.take(range(min(len(rows), 8 * wanted)))}
    return list(distinct.values())[:wanted]


def completions(run: Run, examples: list[Example]) -> list[str]:
    if not examples:
        return []
    policy = run.parts["policy"]
    assert isinstance(policy, Policy)
    ends = end_ids(policy)
    how = run.samplers[0].how if run.samplers else Sampling(OFFLINE_TOKENS, 0.7, stop_token_ids=ends)
    how = replace(how, max_new_tokens=min(how.max_new_tokens, run.max_length - 1))
    ids = [example.prompt[-(run.max_length - how.max_new_tokens) :] for example in examples]
    made = complete(policy, ids, uniforms(len(ids), how.max_new_tokens, run.config.seed, 0, 5), how, run.rollout_size)
    return [completion_text(run.tokenizer, e, own, ends) for e, own in zip(examples, made.completions(), strict=True)]


def show(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        prompt = transcript(row["prompt"]).strip()
        console.show(f"\n{prompt if len(prompt) < 300 else '...' + prompt[-297:]}", "bold")
        for when, style in ("before", "dim"), ("after", ""):
            console.show(f"  {when + ':':7} " + row[when].strip().replace("\n", "\n" + " " * 10), style)
    if rows:
        console.show("")
