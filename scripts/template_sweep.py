"""Tokenises conversations under every chat template in a folder, and checks the text, the mask and the report.

    python scripts/template_sweep.py [FOLDER]     # default: the templates of the installed TRL

Each piece of a conversation is a word of its own, so what must be trained is read off transformers' rendering
without minirl's way of finding turns. The `{% generation %}` marks of TRL's *_training.jinja are a second opinion.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise, product, takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from minirl.chat.format import ChatFormat
from minirl.config.settings import DataSettings
from minirl.data.layouts import Columns, parse_row
from minirl.data.prepare import Preparer
from minirl.data.readers import Record
from minirl.errors import InputError

CLOCK = "transformers.utils.chat_template_utils.datetime"
BOS, EOS = "<sweep_bos>", "<sweep_eos>"
SPELLING = re.compile(r"<[|\uff5c][^<>\s'\"]+>|</?[\w:\u2581]+[|\uff5c]?>|\[/?[A-Z][A-Z_]+\]|\[gMASK\]")
WORD = re.compile(r"(System|Question|Result|Manual|Begun|Reply|Aside|Thought|Argument)\d+Z")
MODELS_OWN = "Reply", "Aside", "Thought", "Argument"
REPORTS = {  # what must be said if a word is missing
    "System": "a system turn",
    "Question": "a user turn",
    "Result": "a tool turn",
    "Manual": "tools",
    "Begun": "a reply's text",
    "Reply": "a reply's text",
    "Aside": "the text beside a call",
    "Thought": "reasoning",
    "Argument": "tool calls",
}
# TRL 1.12's marks in these start in a tool's result, or end before a call's terminator. TRL 1.20 has mended them.
WRONG_MARKS = {"deepseek_r1_distill_training", "deepseekv3_training", "diffusion_gemma_training"}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Manual0Z", "parameters": PARAMETERS}}]


def ask(n: int) -> dict:
    return {"role": "user", "content": f"Question{n}Z"}


def say(n: int, thinks: str | None = None) -> dict:
    return {"role": "assistant", "content": f"Reply{n}Z"} | ({thinks: f"Thought{n}Z"} if thinks else {})


def call(*numbers: int, text: bool = False, thinks: str | None = None) -> dict:
    functions = {n: {"name": "tide", "arguments": {"port": f"Argument{n}Z"}} for n in numbers}
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in functions.items()]
    return say(numbers[0], thinks) | {"tool_calls": calls} | {"content": f"Aside{numbers[0]}Z" if text else ""}


def result(n: int) -> dict:
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{n}", "content": f"Result{n}Z"}


BEGUN = {"role": "assistant", "content": "Begun0Z: "}
CONVERSATIONS = {
    "one turn": [ask(1), say(1)],
    "three turns": [ask(1), say(1), ask(2), say(2), ask(3), say(3)],
    "call, result, reply": [ask(1), call(1), result(1), say(2)],
    "a final call": [ask(1), say(1), ask(2), call(2)],
    "parallel calls": [ask(1), call(1, 2), result(1), result(2), say(3)],
    "a call with text": [ask(1), call(1, text=True), result(1), say(2)],
    "a final call with text": [ask(1), call(1, text=True)],
    "calls in a row": [ask(1), call(1), result(1), call(2), result(2), say(3), ask(4), say(4)],
    "reasoning_content": [ask(1), say(1, "reasoning_content"), ask(2), say(2, "reasoning_content")],
    "thinking": [ask(1), say(1, "thinking"), ask(2), say(2, "thinking")],
    "a reasoned call": [ask(1), call(1, thinks="reasoning_content"), result(1), say(2, "reasoning_content")],
}
PROMPTS = {  # with their replies
    "a pair": ([ask(1), say(1), ask(2)], [say(2), say(3)]),
    "a call against a reply": ([ask(1)], [call(1), say(2)]),
    "a prefill": ([ask(1), BEGUN], [say(1)]),
    "a prefilled pair": ([ask(1), say(1), ask(2), BEGUN], [say(2), say(3)]),
    "a prompt": ([ask(1), call(1), result(1)], []),
    "a prefilled prompt": ([ask(1), BEGUN], []),
}


class Case(NamedTuple):
    name: str
    kind: Any
    row: dict
    sides: list[list[dict]]  # the whole conversations that it stands for
    context: int  # how many of their turns are the prompt


def cases() -> Iterator[Case]:
    for system, tools in product(([], [{"role": "system", "content": "System0Z"}]), ({}, {"tools": TOOLS})):
        suffix = ", system" * bool(system) + ", tools" * bool(tools)
        for name, turns in CONVERSATIONS.items():
            yield Case(name + suffix, "completions", {"messages": system + turns} | tools, [system + turns], 0)
        for name, (turns, replies) in PROMPTS.items():
            kind, columns = [("prompts", []), ("completions", ["completion"]), ("pairs", ["chosen", "rejected"])][
                len(replies)
            ]
            row = {"prompt": system + turns} | {key: [reply] for key, reply in zip(columns, replies, strict=True)}
            if turns[-1] is BEGUN and replies:
                turns, replies = turns[:-1], [r | {"content": BEGUN["content"] + r["content"]} for r in replies]
            sides = [[*system, *turns, reply] for reply in replies] or [system + turns]
            yield Case(name + suffix, kind, row | tools, sides, len(system + turns))


def with_string_arguments(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: json.dumps(v) if k == "arguments" else with_string_arguments(v) for k, v in value.items()}
    return [with_string_arguments(item) for item in value] if isinstance(value, list) else value


def common(first: str, second: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def in_parts(turns: list[dict]) -> list[dict]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]


def with_null_content(turns: list[dict]) -> list[dict]:
    return [each | {"content": each["content"] or None} for each in turns]


def with_other_reasoning_key(turns: list[dict]) -> list[dict]:
    other = {"thinking": "reasoning_content", "reasoning_content": "thinking"}
    return [{other.get(key, key): value for key, value in each.items()} for each in turns]


def byte_tokenizer(template: str, markup: str = "") -> Any:
    """One token a byte, and one for each spelling in the template and its `markup`.

    As in real vocabularies, tags that come in pairs, such as `<think>` and `</think>`, are not special.
    """
    spellings = sorted(set(SPELLING.findall(template + markup)) - {BOS, EOS})
    paired = [each for each in spellings if {each.replace("/", ""), "</" + each.lstrip("</")} <= {*spellings} - {"<s>"}]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([AddedToken(each, special=each not in paired, normalized=False) for each in spellings])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=template)


class Oracle:
    """What one template should give, from transformers alone."""

    def __init__(self, template: str, marks: bool = False) -> None:
        self.tokenizer = byte_tokenizer(template)
        samples = [self.text(case.sides[0], TOOLS) or "" for case in cases() if case.name.endswith("system, tools")]
        self.tokenizer = byte_tokenizer(template, "".join(samples) + (self.text([ask(1), say(1)], None) or ""))
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        # The tags that close every reply are a terminator together, whether they are special or not.
        _, earlier, last = re.split("Reply[12]Z", self.text([ask(1), say(1), ask(2), say(2)], None) or "")
        closes = earlier.strip().startswith(last := last.strip()) and re.fullmatch(f"({SPELLING.pattern})+", last)
        self.control = re.compile("|".join(map(re.escape, [last] * bool(closes) + special)))
        self.marks = marks and bool(re.search(r"\{%-?\s*generation", template))
        asking, asked = (self.text([ask(1)], None, add_generation_prompt=each) or "" for each in (True, False))
        self.opening = asking[len(common(asking, asked)) :]  # the generation prompt

    def apply(self, turns: list[dict], tools: Any, **options: Any) -> Any:
        with mock.patch(CLOCK, SimpleNamespace(now=lambda: datetime(2025, 1, 1))):
            return self.tokenizer.apply_chat_template(turns, tools=tools, **{"tokenize": False} | options)

    def best(self, turns: list[dict], tools: Any, **options: Any) -> tuple[str, list[dict]] | None:
        """The text and the form of the turns that shows the most words. None if transformers refuses every form."""
        found, every = [], len(WORD.findall(json.dumps([turns, tools])))
        for content, arguments, names in product(
            (list, in_parts, with_null_content), (list, with_string_arguments), (list, with_other_reasoning_key)
        ):
            form = content(arguments(names(turns)))
            with suppress(Exception):
                text = self.apply(form, tools, **options)
                if "{'port'" not in text and "{'type': 'text'" not in text:  # Python's spelling: not a form it takes
                    found.append((text, form))
                    if len(WORD.findall(text)) == every:
                        break
        return max(found, key=lambda each: len({word[0] for word in WORD.finditer(each[0])}), default=None)

    def text(self, turns: list[dict], tools: Any, **options: Any) -> str | None:
        return (self.best(turns, tools, **options) or [None])[0]

    def expected(self, case: Case, turns: list[dict]) -> str | None:
        ending = "continue_final_message" if turns[-1] == BEGUN else "add_generation_prompt"
        return self.text(turns, case.row.get("tools"), **{ending: case.kind == "prompts"})

    def header(self, text: str, before: str, turns: list[dict], tools: Any) -> range:
        """Where training may start after the word `before`: at the end of the generation prompt.

        A turn that does not start as that does has a header as far as it agrees with that, or with any plain turn.
        """
        place = text.index(before) + len(before)
        asking = (self.text(turns, tools, add_generation_prompt=True) or "").partition(before)[2]
        if text.startswith(asking, place):
            late = turns[-1]["role"] == "tool" and text.startswith(self.opening, place + len(asking))
            return range(end := place + len(asking) + len(self.opening) * late, end + 1)
        plain = [self.text([*turns, say(8), *more], tools) or "" for more in ([], [ask(9), say(9)])]
        headers = [asking, *(each.partition(before)[2].partition("Reply8Z")[0] for each in plain)]
        shared = [common(header, text[place:]) for header in headers]
        return range(place + len(re.sub(r"<[^<>]*\Z", "", min(shared, key=len))), place + max(map(len, shared)) + 1)

    def terminator(self, text: str, word: str, turns: list[dict], tools: Any) -> int | None:
        """The end of the control token that closes the turn whose last word this is, if one does."""
        place = text.index(word) + len(word)
        if word.startswith("Argument"):  # a call's markup comes first: all that it has as a last turn
            tail = (self.text(turns, tools) or "").partition(word)[2].rstrip()
            usual = (self.text([ask(1), say(1)], tools) or "").partition("Reply1Z")[2]
            if closer := self.control.search(usual):
                tail = tail.removesuffix(usual[closer.end() :].rstrip())  # what follows any last turn
            ends = [match for match in self.control.finditer(tail) if match.end() == len(tail)]
            place += len(common(tail[: ends[0].start()] if ends else tail, text[place:]))
        closer, following = self.control.search(text, place), WORD.search(text, place)
        if closer is None or (following and following.start() < closer.start()):
            return None
        opens = following and following[0].startswith(MODELS_OWN) and text[closer.end() : following.start()].strip()
        return None if opens and not self.control.search(opens) else closer.end()  # as `<start>model` does

    def marked(self, turns: list[dict], tools: Any) -> list[bool]:
        form = (self.best(turns, tools) or ("", []))[1]
        encoded = self.apply(form, tools, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return spread(self.tokenizer, encoded["input_ids"], encoded["assistant_masks"])[1]


def spread(tokenizer: Any, ids: list[int], mask: list[Any]) -> tuple[str, list[bool]]:
    """The text of the ids, and their mask for each character."""
    text = tokenizer.decode(ids)
    encoding = tokenizer.backend_tokenizer.encode(text)
    assert encoding.ids == ids, "the tokens are not those of their text"
    flags = [False] * len(text)
    for (start, stop), flag in zip(encoding.offsets, mask, strict=True):
        flags[start:stop] = [bool(flag)] * (stop - start)
    return text, flags


def words_of(value: Any) -> list[str]:
    return [word[0] for word in WORD.finditer(json.dumps(value))]


def check_side(oracle: Oracle, case: Case, turns: list[dict], text: str, flags: list[bool], counts: Counter) -> None:
    whole, tools = oracle.expected(case, turns) or "", case.row.get("tools")
    if not whole.startswith(text):
        text = text.removesuffix(EOS)
        assert whole.startswith(text), "the text differs"
        counts["sides given an end token, since the template closes no last turn"] += 1
    assert not WORD.search(whole, len(text)), "the text stops early"
    owner = {word: index for index, each in enumerate(turns) for word in words_of(each)}
    shown = [word[0] for word in WORD.finditer(whole)]
    mine = {word: word.startswith(MODELS_OWN) and owner[word] >= case.context for word in shown}

    # Runs of the words of one turn. Each run of the model's is trained from its header to its terminator.
    expected, slack = [False] * len(text), set[int]()
    runs: list[list[str]] = []
    for word in shown:
        if runs and mine[word] and mine[runs[-1][-1]] and owner[runs[-1][-1]] == owner[word]:
            runs[-1].append(word)
        else:
            runs.append([word])
    for (*_, before), run in pairwise(runs):
        if not mine[run[0]]:
            continue
        index, first = owner[run[0]], whole.index(run[0])
        if "Begun" in before:  # a template may trim the prefill's last space
            starts = range(first - 1, first + 1)
        elif owner.get(before, 0) > index:  # the turn's text follows its results
            starts = range(first, first + 1)
        else:
            starts = oracle.header(whole, before, turns[:index], tools)
        stop = oracle.terminator(whole, run[-1], turns[: index + 1], tools)
        if run is runs[-1]:
            assert (stop is None) == (len(flags) > len(text)), "an end token is missing or doubled"
            assert stop in (None, len(text)), "the text does not end at the last terminator"
        stop = stop or (len(whole.rstrip()) if run is runs[-1] else whole.index(run[-1]) + len(run[-1]))
        slack |= set(starts[:-1])
        expected[starts[-1] : stop] = [True] * (stop - starts[-1])
    wrong = [i for i, (a, b) in enumerate(zip(expected, flags, strict=False)) if a != b and i not in slack]
    hidden = sum(each["role"] == "assistant" and not {*words_of(each)} & {*shown} for each in turns[case.context :])
    odd = "".join(text[i] for i in wrong)
    closers = rf"(\s*({oracle.control.pattern})){{{hidden}}}"  # of turns that the template shows as empty
    assert all(flags[i] for i in wrong) and re.fullmatch(closers, odd), f"the mask is wrong at {odd!r:.90}"

    if oracle.marks and not case.context:
        counts["sides compared with generation marks"] += 1
        theirs = oracle.marked(turns, tools)
        if any(word[1] == "Thought" and not theirs[word.start()] for word in WORD.finditer(text)):
            counts["sides whose generation marks miss reasoning that the template shows"] += 1
            return
        differ = [i for i, (a, b) in enumerate(zip(theirs[: len(text)], flags, strict=False)) if a != b]
        assert not any(flags[i] and text[i].strip() for i in set(differ) - slack), "trained beyond the marks"
        odd = "".join(text[i] for i in differ if i not in slack).strip()
        opening = "|".join(map(re.escape, re.findall(r"<[^<>]+>|\w+", oracle.opening)))
        assert not re.sub(opening, "", odd).strip(), f"the generation marks also hold {odd!r:.90}"
        counts["sides whose generation marks hold part of the generation prompt too"] += bool(odd)


def check(oracle: Oracle, renderer: ChatFormat, case: Case, counts: Counter) -> None:
    def prepared(row: dict) -> tuple[list[Any], list[str]]:
        preparer = Preparer(DataSettings(path=""), case.kind, renderer, 100_000, 1)
        parsed = parse_row(Columns(Record(case.name, deepcopy(row)), preparer.settings), case.kind)
        return preparer.examples(preparer.adapt(parsed)), list(preparer.counts.reasons)

    texts = [oracle.expected(case, side) for side in case.sides]
    try:
        examples, notes = prepared(case.row)
    except InputError as error:
        assert None in texts, f"refused: {error}"
        counts["rows refused, as by transformers"] += 1
        return
    assert None not in texts, "taken, though transformers refuses it"
    missing = {
        word for side, text in zip(case.sides, texts, strict=True) for word in words_of([side, case.row.get("tools")])
        if word not in (text or "")
    }  # fmt: skip
    lost = {REPORTS[word.rstrip("0123456789Z")] for word in missing}
    said = {what for what in REPORTS.values() for note in notes if f"{what} that the chat template leaves out" in note}
    needed = lost - {"tools", "reasoning", "the text beside a call"}
    assert bool(examples) != bool(needed), f"it leaves out {sorted(lost)}, and the notes are {notes}"
    if not examples:
        assert all(what in notes[0] for what in needed), f"it leaves out {sorted(lost)}, and is {notes}"
        counts["rows dropped and reported, since the template leaves out a turn or a call"] += 1
        return
    assert said == lost, f"it leaves out {sorted(lost)}, and {sorted(said)} is reported"
    counts.update(f"rows reported for {what} left out" for what in lost)

    (example,) = examples
    if case.kind == "prompts":
        assert oracle.tokenizer.decode(example.prompt) == texts[0], "the prompt differs"
    for index, ids in enumerate(example.completions):
        mask = [False] * len(example.prompt) + (example.trained[index] if example.trained else [True] * len(ids))
        check_side(oracle, case, case.sides[index], *spread(oracle.tokenizer, example.prompt + ids, mask), counts)
    if (row := with_string_arguments(case.row)) != case.row:
        (other,), _ = prepared(row)
        tokens = [(each.prompt, each.completions, each.trained) for each in (example, other)]
        assert tokens[0] == tokens[1], "string arguments give other tokens"
        counts["rows with the same tokens from string arguments"] += 1
    counts["rows right"] += 1


def installed() -> Path:
    spec = find_spec("trl")
    if spec is None or spec.origin is None:
        sys.exit("TRL is not installed. Give a folder of .jinja files")
    return Path(spec.origin).parent / "chat_templates"


def sweep(paths: list[Path], only: str = "") -> tuple[Counter, list[str]]:
    """The counts and the faults, from the cases whose names match `only`."""
    counts, faults = Counter[str](), []
    for path in paths:
        wrong = path.stem in WRONG_MARKS and path.parent == installed() and version("trl").startswith("1.12.")
        oracle = Oracle(path.read_text("utf-8"), marks=path.stem.endswith("_training") and not wrong)
        renderer = ChatFormat(oracle.tokenizer)
        counts["templates"] += 1
        for case in cases():
            if re.search(only, case.name):
                counts["rows"] += 1
                try:
                    check(oracle, renderer, case, counts)
                except AssertionError as fault:
                    faults.append(f"{path.stem}: {case.name}: {fault}")
    return counts, faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the names of the rows to try")
    args = parser.parse_args()
    counts, faults = sweep(sorted((args.folder or installed()).glob("*.jinja")), args.only)
    print(
        *faults,
        *(f"{count:>7,} {what}" for what, count in sorted(counts.items())),
        f"{len(faults):>7,} faults",
        sep="\n",
    )
    sys.exit(bool(faults) or not counts)


if __name__ == "__main__":
    main()
