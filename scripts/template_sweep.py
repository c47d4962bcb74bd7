"""Tokenise conversations under every chat template in a folder, and check text, mask and report.

    python scripts/template_sweep.py [FOLDER]     # default: the templates of the installed TRL

Each piece of a conversation is a word of its own, such as `Reply1Z`. So what must be trained can be
read off transformers' rendering, without minirl's way of finding turns. The `{% generation %}`
marks of TRL's *_training.jinja are a second opinion.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from datetime import datetime
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from minirl.chat.format import ChatFormat
from minirl.config.settings import DataSettings
from minirl.data.columns import Columns
from minirl.data.layouts import parse_row
from minirl.data.prepare import Preparer
from minirl.data.readers import Record
from minirl.errors import InputError

CLOCK = "transformers.utils.chat_template_utils.datetime"
BOS = "<sweep_bos>"
EOS = "<sweep_eos>"
# What a template's source spells like a token.
SPELLING = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>"  # <|im_start|>
    r"|</?[\w:\u2581]+[|\uff5c]?>"  # </think>
    r"|\[/?[A-Z][A-Z_]+\]|\[gMASK\]"  # [INST]
)
WORD = re.compile(r"(System|Question|Result|Manual|Begun|Reply|Aside|Thought|Argument)\d+Z")
MODEL_WORDS = ("Reply", "Aside", "Thought", "Argument")  # the words that the model writes
REPORTS = {  # what minirl must report if a template leaves out a word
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
DISPENSABLE = {"tools", "reasoning", "the text beside a call"}  # a row is kept without these
# TRL 1.12's marks in these start in a tool's result, or end before a call's terminator. TRL 1.20
# has mended them.
WRONG_MARKS = {"deepseek_r1_distill_training", "deepseekv3_training", "diffusion_gemma_training"}


# The rows


PORT = {"type": "string", "description": "Where"}
PARAMETERS = {"type": "object", "properties": {"port": PORT}, "required": []}
TIDE = {"name": "tide", "description": "Manual0Z", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TIDE}]
SYSTEM = {"role": "system", "content": "System0Z"}
BEGUN = {"role": "assistant", "content": "Begun0Z: "}  # a prefill


def ask(n: int) -> dict:
    return {"role": "user", "content": f"Question{n}Z"}


def say(n: int, thinks: str | None = None) -> dict:
    """Return a reply, with reasoning under the key `thinks` if one is given."""
    message = {"role": "assistant", "content": f"Reply{n}Z"}
    if thinks:
        message[thinks] = f"Thought{n}Z"
    return message


def call(*numbers: int, text: bool = False, thinks: str | None = None) -> dict:
    """Return a turn with one call for each number."""
    calls = []
    for n in numbers:
        function = {"name": "tide", "arguments": {"port": f"Argument{n}Z"}}
        calls.append({"id": f"call0000{n}", "type": "function", "function": function})
    content = f"Aside{numbers[0]}Z" if text else ""
    return say(numbers[0], thinks) | {"content": content, "tool_calls": calls}


def result(n: int) -> dict:
    call_id = f"call0000{n}"
    return {"role": "tool", "name": "tide", "tool_call_id": call_id, "content": f"Result{n}Z"}


REASONING = "reasoning_content"
CONVERSATIONS = {
    "one turn": [ask(1), say(1)],
    "three turns": [ask(1), say(1), ask(2), say(2), ask(3), say(3)],
    "call, result, reply": [ask(1), call(1), result(1), say(2)],
    "a final call": [ask(1), say(1), ask(2), call(2)],
    "parallel calls": [ask(1), call(1, 2), result(1), result(2), say(3)],
    "a call with text": [ask(1), call(1, text=True), result(1), say(2)],
    "a final call with text": [ask(1), call(1, text=True)],
    "calls in a row": [ask(1), call(1), result(1), call(2), result(2), say(3), ask(4), say(4)],
    "reasoning_content": [ask(1), say(1, REASONING), ask(2), say(2, REASONING)],
    "thinking": [ask(1), say(1, "thinking"), ask(2), say(2, "thinking")],
    "a reasoned call": [ask(1), call(1, thinks=REASONING), result(1), say(2, REASONING)],
}
PROMPTS = {  # each with the kind of its row, and its replies by column
    "a pair": ("pairs", [ask(1), say(1), ask(2)], {"chosen": say(2), "rejected": say(3)}),
    "a call against a reply": ("pairs", [ask(1)], {"chosen": call(1), "rejected": say(2)}),
    "a prefill": ("completions", [ask(1), BEGUN], {"completion": say(1)}),
    "a prefilled pair": (
        "pairs",
        [ask(1), say(1), ask(2), BEGUN],
        {"chosen": say(2), "rejected": say(3)},
    ),
    "a prompt": ("prompts", [ask(1), call(1), result(1)], {}),
    "a prefilled prompt": ("prompts", [ask(1), BEGUN], {}),
}


class Case(NamedTuple):
    """A row of data, and what it means."""

    name: str
    kind: Any
    row: dict
    sides: list[list[dict]]  # the whole conversations that it stands for
    context: int  # how many of their turns are the prompt

    @property
    def tools(self) -> Any:
        return self.row.get("tools")


def cases() -> Iterator[Case]:
    """Yield every row with and without a system turn, and with and without tools."""
    for has_system, has_tools in product([False, True], repeat=2):
        opening = [SYSTEM] if has_system else []
        tools = {"tools": TOOLS} if has_tools else {}
        suffix = (", system" if has_system else "") + (", tools" if has_tools else "")
        for name, turns in CONVERSATIONS.items():
            messages = opening + turns
            yield Case(name + suffix, "completions", {"messages": messages} | tools, [messages], 0)
        for name, (kind, turns, replies) in PROMPTS.items():
            prompt = opening + turns
            row = {"prompt": prompt} | {column: [reply] for column, reply in replies.items()}
            sides = [continued(prompt, reply) for reply in replies.values()]
            context = len(sides[0]) - 1 if sides else len(prompt)
            yield Case(name + suffix, kind, row | tools, sides or [prompt], context)


def continued(prompt: list[dict], reply: dict) -> list[dict]:
    if prompt[-1] is BEGUN:
        return [*prompt[:-1], reply | {"content": BEGUN["content"] + reply["content"]}]
    return [*prompt, reply]


def words_of(value: Any) -> list[str]:
    return [match[0] for match in WORD.finditer(json.dumps(value))]


# The other forms in which a template may want a conversation


def with_string_arguments(value: Any) -> Any:
    if isinstance(value, list):
        return [with_string_arguments(item) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {key: with_string_arguments(item) for key, item in value.items()}
    if "arguments" in value:
        changed["arguments"] = json.dumps(value["arguments"])
    return changed


def in_parts(turns: list[dict]) -> list[dict]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]


def with_null_content(turns: list[dict]) -> list[dict]:
    return [each | {"content": each["content"] or None} for each in turns]


def with_other_reasoning_key(turns: list[dict]) -> list[dict]:
    other = {"thinking": REASONING, REASONING: "thinking"}

    def renamed(message: dict) -> dict:
        return {other.get(key, key): value for key, value in message.items()}

    return [renamed(message) for message in turns]


def forms_of(turns: list[dict]) -> Iterator[list[dict]]:
    """Yield the turns in every combination of forms, first as they are."""
    contents = [list, in_parts, with_null_content]
    arguments = [list, with_string_arguments]
    keys = [list, with_other_reasoning_key]
    for change_content, change_arguments, change_keys in product(contents, arguments, keys):
        yield change_content(change_arguments(change_keys(turns)))


# What a template should give


def byte_tokenizer(template: str, markup: str = "") -> Any:
    """Return a tokenizer with a token for each byte, and each spelling in `template` or `markup`.

    As in real vocabularies, tags that come in pairs, such as `<think>`, are not special.
    """
    spellings = set(SPELLING.findall(template + markup)) - {BOS, EOS}
    added = []
    for spelling in sorted(spellings):
        pair = {spelling.replace("/", ""), "</" + spelling.lstrip("</")}
        is_paired = pair <= spellings - {"<s>"}
        added.append(AddedToken(spelling, special=not is_paired, normalized=False))

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(added)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        eos_token=EOS,
        chat_template=template,
    )


def common(first: str, second: str) -> str:
    """Return the common prefix of two texts."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return first[:place]
    return first[: len(second)]


class Oracle:
    """What one template should give, from transformers alone. `marks` trusts its own marks."""

    def __init__(self, template: str, marks: bool = False) -> None:
        self.marks = marks and bool(re.search(r"\{%-?\s*generation", template))
        self._renderings: dict[str, tuple[str | None, list[dict]]] = {}

        # Some templates build spellings from pieces, so their output is searched as well.
        self.tokenizer = byte_tokenizer(template)
        samples = [case.sides[0] for case in cases() if case.name.endswith("system, tools")]
        markup = "".join(self.text(turns, TOOLS) or "" for turns in samples)
        markup += self.text([ask(1), say(1)], None) or ""
        self.tokenizer = byte_tokenizer(template, markup)
        self.control = self._control_pattern()

        with_prompt = self.text([ask(1)], None, add_generation_prompt=True) or ""
        without = self.text([ask(1)], None, add_generation_prompt=False) or ""
        self.generation_prompt = with_prompt[len(common(with_prompt, without)) :]

    def _control_pattern(self) -> re.Pattern:
        added = self.tokenizer.added_tokens_decoder.values()
        spellings = [token.content for token in added if token.special]
        # The tags that close every reply are a terminator together, special or not.
        text = self.text([ask(1), say(1), ask(2), say(2)], None) or ""
        _, after_earlier, after_last = re.split("Reply[12]Z", text)
        closing = after_last.strip()
        only_tags = re.fullmatch(f"({SPELLING.pattern})+", closing)
        if only_tags and after_earlier.strip().startswith(closing):
            spellings.insert(0, closing)
        return re.compile("|".join(re.escape(spelling) for spelling in spellings))

    def text(self, turns: list[dict], tools: Any, **options: Any) -> str | None:
        """Return the text of a conversation, or None if transformers refuses every form of it."""
        return self._best_rendering(turns, tools, **options)[0]

    def expected(self, case: Case, turns: list[dict]) -> str | None:
        """Return the text of one of a case's sides."""
        flag = "continue_final_message" if turns[-1] == BEGUN else "add_generation_prompt"
        return self.text(turns, case.tools, **{flag: case.kind == "prompts"})

    def generation_marks(self, turns: list[dict], tools: Any) -> list[bool]:
        """Return for each character whether the template's own marks hold it."""
        _, form = self._best_rendering(turns, tools)
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = self._apply(form, tools, **options)
        return by_character(self.tokenizer, encoded["input_ids"], encoded["assistant_masks"])[1]

    def turn_starts(self, text: str, previous_word: str, turns: list[dict], tools: Any) -> range:
        """Return where training may start in the reply to `turns`: after the generation prompt.

        A turn that does not start with that prompt has a header as far as it agrees with the
        prompt, or with any plain turn.
        """
        place = text.index(previous_word) + len(previous_word)
        prompt = self.text(turns, tools, add_generation_prompt=True) or ""
        prompt = prompt.partition(previous_word)[2]
        if text.startswith(prompt, place):
            start = place + len(prompt)
            if turns[-1]["role"] == "tool" and text.startswith(self.generation_prompt, start):
                start += len(self.generation_prompt)
            return range(start, start + 1)

        headers = [prompt]
        for later in ([], [ask(9), say(9)]):
            plain = self.text([*turns, say(8), *later], tools) or ""
            headers.append(plain.partition(previous_word)[2].partition("Reply8Z")[0])
        shared = [common(header, text[place:]) for header in headers]
        shortest = re.sub(r"<[^<>]*\Z", "", min(shared, key=len))  # without half a tag
        longest = max(shared, key=len)
        return range(place + len(shortest), place + len(longest) + 1)

    def turn_stop(self, text: str, last_word: str, turns: list[dict], tools: Any) -> int | None:
        """Return the end of the control token that closes the last of `turns`, if one does."""
        place = text.index(last_word) + len(last_word)
        if last_word.startswith("Argument"):
            place += len(common(self._rest_of_call(last_word, turns, tools), text[place:]))
        closer = self.control.search(text, place)
        if closer is None:
            return None
        next_word = WORD.search(text, place)
        if next_word is None:
            return closer.end()
        if next_word.start() < closer.start():
            return None
        # A token may open the model's next turn instead, as `<start>model` does.
        between = text[closer.end() : next_word.start()].strip()
        if next_word[0].startswith(MODEL_WORDS) and between and not self.control.search(between):
            return None
        return closer.end()

    def _rest_of_call(self, last_word: str, turns: list[dict], tools: Any) -> str:
        """Return the markup between a call's last word and its terminator, in a last turn."""
        rest = (self.text(turns, tools) or "").partition(last_word)[2].rstrip()
        after_reply = (self.text([ask(1), say(1)], tools) or "").partition("Reply1Z")[2]
        closer = self.control.search(after_reply)
        if closer:  # take off what follows the terminator of any last turn
            rest = rest.removesuffix(after_reply[closer.end() :].rstrip())
        for match in self.control.finditer(rest):
            if match.end() == len(rest):
                return rest[: match.start()]
        return rest

    def _best_rendering(self, turns: list[dict], tools: Any, **options: Any) -> tuple[Any, list]:
        """Return the text and the form of the turns that shows the most words."""
        key = json.dumps([turns, tools, options])
        if key in self._renderings:
            return self._renderings[key]
        word_count = len(words_of([turns, tools]))
        found = []
        for form in forms_of(turns):
            try:
                text = self._apply(form, tools, tokenize=False, **options)
            except Exception:
                continue
            if "{'port'" in text or "{'type': 'text'" in text:
                continue  # Python's spelling, so this is not a form that the template takes
            found.append((text, form))
            if len(WORD.findall(text)) == word_count:
                break
        best = max(found, key=lambda each: len(set(words_of(each[0]))), default=(None, []))
        self._renderings[key] = best
        return best

    def _apply(self, turns: list[dict], tools: Any, **options: Any) -> Any:
        with mock.patch(CLOCK, SimpleNamespace(now=lambda: datetime(2025, 1, 1))):
            return self.tokenizer.apply_chat_template(turns, tools=tools, **options)


def by_character(tokenizer: Any, ids: list[int], mask: list[Any]) -> tuple[str, list[bool]]:
    """Return the text of the ids, and their mask spread over its characters."""
    text = tokenizer.decode(ids)
    encoding = tokenizer.backend_tokenizer.encode(text)
    assert encoding.ids == ids, "the tokens are not those of their text"
    flags = [False] * len(text)
    for (start, stop), flag in zip(encoding.offsets, mask, strict=True):
        flags[start:stop] = [bool(flag)] * (stop - start)
    return text, flags


# The checks. Each raises AssertionError, and counts what it has seen.


def check(oracle: Oracle, chat: ChatFormat, case: Case, counts: Counter) -> None:
    """Check one row under one template."""
    texts = [oracle.expected(case, side) for side in case.sides]
    try:
        examples, notes = prepare(chat, case.kind, case.row)
    except InputError as error:
        assert None in texts, f"refused: {error}"
        counts["rows refused, as by transformers"] += 1
        return
    assert None not in texts, "taken, though transformers refuses it"

    check_report(case, texts, notes, bool(examples), counts)
    if not examples:
        return
    (example,) = examples
    if case.kind == "prompts":
        assert oracle.tokenizer.decode(example.prompt) == texts[0], "the prompt differs"
    for index, ids in enumerate(example.completions):
        mask = example.trained[index] if example.trained else [True] * len(ids)
        mask = [False] * len(example.prompt) + mask
        text, trained = by_character(oracle.tokenizer, example.prompt + ids, mask)
        check_side(oracle, case, case.sides[index], text, trained, counts)

    row = with_string_arguments(case.row)
    if row != case.row:
        (other,), _ = prepare(chat, case.kind, row)
        tokens = [(each.prompt, each.completions, each.trained) for each in (example, other)]
        assert tokens[0] == tokens[1], "string arguments give other tokens"
        counts["rows with the same tokens from string arguments"] += 1
    counts["rows right"] += 1


def prepare(chat: ChatFormat, kind: Any, row: dict) -> tuple[list[Any], list[str]]:
    """Return the examples that minirl makes of a row, and its notes on the row."""
    preparer = Preparer(DataSettings(path=""), kind, chat, 100_000, 1)
    columns = Columns(Record("the row", deepcopy(row)), preparer.settings)
    examples = preparer.examples(preparer.adapt(parse_row(columns, kind)))
    return examples, list(preparer.counts.reasons)


def check_report(case: Case, texts: list, notes: list[str], kept: bool, counts: Counter) -> None:
    """Check that what the template leaves out is reported, and drops a row that needs it."""
    lost = set()
    for side, text in zip(case.sides, texts, strict=True):
        for word in words_of([side, case.tools]):
            if word not in text:
                lost.add(REPORTS[word.rstrip("0123456789Z")])
    needed = lost - DISPENSABLE
    fault = f"it leaves out {sorted(lost)}, and the notes are {notes}"
    assert kept != bool(needed), fault
    if not kept:
        assert all(what in notes[0] for what in needed), fault
        counts["rows dropped and reported, since the template leaves out a turn or a call"] += 1
        return
    report = "\n".join(notes)
    said = {what for what in REPORTS.values() if f"{what} that the chat template leaves out" in report}
    assert said == lost, fault
    counts.update(f"rows reported for {what} left out" for what in lost)


def check_side(oracle: Oracle, case: Case, turns: list[dict], text: str, trained: list[bool], counts: Counter) -> None:
    """Check the text of one side, and which of its characters are `trained`."""
    whole = oracle.expected(case, turns) or ""
    has_added_end = not whole.startswith(text)
    if has_added_end:
        text = text.removesuffix(EOS)
        assert whole.startswith(text), "the text differs"
        counts["sides given an end token, since the template closes no last turn"] += 1
    assert not WORD.search(whole, len(text)), "the text stops early"

    expected, either = expected_mask(oracle, case, turns, len(text), has_added_end)
    wrong = differences(expected, trained, either)
    # A reply that the template shows as empty has no word, and its terminator is trained.
    empty_replies = 0
    for message in turns[case.context :]:
        if message["role"] == "assistant" and not any(word in whole for word in words_of(message)):
            empty_replies += 1
    terminators = rf"(\s*({oracle.control.pattern})){{{empty_replies}}}"
    wrong_text = "".join(text[place] for place in wrong)
    fault = f"the mask is wrong at {wrong_text!r:.90}"
    assert all(trained[place] for place in wrong), fault
    assert re.fullmatch(terminators, wrong_text), fault

    if oracle.marks and not case.context:
        marks = oracle.generation_marks(turns, case.tools)
        check_marks(oracle, marks, text, trained, either, counts)


def expected_mask(
    oracle: Oracle, case: Case, turns: list[dict], length: int, has_added_end: bool
) -> tuple[list[bool], set[int]]:
    """Return which of a side's first `length` characters must be trained, and those that may be.

    Each run of the model's words in one turn is trained from its header to its terminator.
    """
    whole = oracle.expected(case, turns) or ""
    turn_of = {}
    for index, message in enumerate(turns):
        turn_of |= dict.fromkeys(words_of(message), index)

    def is_trained(word: str) -> bool:
        return word.startswith(MODEL_WORDS) and turn_of[word] >= case.context

    runs: list[list[str]] = []
    for word in words_of(whole):
        last = runs[-1][-1] if runs else ""
        if is_trained(word) and is_trained(last) and turn_of[last] == turn_of[word]:
            runs[-1].append(word)
        else:
            runs.append([word])

    expected = [False] * length
    either: set[int] = set()
    for previous_run, run in pairwise(runs):
        if not is_trained(run[0]):
            continue
        previous_word = previous_run[-1]
        index = turn_of[run[0]]
        first = whole.index(run[0])
        if "Begun" in previous_word:  # a template may trim the prefill's last space
            starts = range(first - 1, first + 1)
        elif turn_of.get(previous_word, 0) > index:  # the turn's text follows its results
            starts = range(first, first + 1)
        else:
            starts = oracle.turn_starts(whole, previous_word, turns[:index], case.tools)

        stop = oracle.turn_stop(whole, run[-1], turns[: index + 1], case.tools)
        if run is runs[-1]:
            assert (stop is None) == has_added_end, "an end token is missing or doubled"
            assert stop in (None, length), "the text does not end at the last terminator"
            stop = stop or len(whole.rstrip())
        else:
            stop = stop or whole.index(run[-1]) + len(run[-1])
        either.update(starts[:-1])
        expected[starts[-1] : stop] = [True] * (stop - starts[-1])
    return expected, either


def check_marks(
    oracle: Oracle,
    marks: list[bool],
    text: str,
    trained: list[bool],
    either: set[int],
    counts: Counter,
) -> None:
    """Check the mask against the template's marks, which may hold the generation prompt too."""
    counts["sides compared with generation marks"] += 1
    if any(word[1] == "Thought" and not marks[word.start()] for word in WORD.finditer(text)):
        counts["sides whose generation marks miss reasoning that the template shows"] += 1
        return
    places = differences(marks[: len(text)], trained, either)
    beyond = [place for place in places if trained[place] and text[place].strip()]
    assert not beyond, "trained beyond the marks"
    extra = "".join(text[place] for place in places).strip()
    pieces = re.findall(r"<[^<>]+>|\w+", oracle.generation_prompt)
    unexplained = re.sub("|".join(re.escape(piece) for piece in pieces), "", extra)
    assert not unexplained.strip(), f"the generation marks also hold {extra!r:.90}"
    counts["sides whose generation marks hold part of the generation prompt too"] += bool(extra)


def differences(first: list[bool], second: list[bool], ignored: set[int]) -> list[int]:
    places = range(min(len(first), len(second)))
    return [place for place in places if first[place] != second[place] and place not in ignored]


# The sweep


def installed() -> Path:
    """Return the folder of the installed TRL's templates."""
    spec = find_spec("trl")
    if spec is None or spec.origin is None:
        sys.exit("TRL is not installed. Give a folder of .jinja files")
    return Path(spec.origin).parent / "chat_templates"


def has_right_marks(path: Path) -> bool:
    if path.stem in WRONG_MARKS and path.parent == installed():
        return not version("trl").startswith("1.12.")
    return path.stem.endswith("_training")


def sweep(paths: list[Path], only: str = "") -> tuple[Counter, list[str]]:
    """Return the counts and the faults of the cases whose names match the pattern `only`."""
    chosen = [case for case in cases() if re.search(only, case.name)]
    counts: Counter[str] = Counter()
    faults = []
    for path in paths:
        oracle = Oracle(path.read_text("utf-8"), marks=has_right_marks(path))
        chat = ChatFormat(oracle.tokenizer)
        counts["templates"] += 1
        for case in chosen:
            counts["rows"] += 1
            try:
                check(oracle, chat, case, counts)
            except AssertionError as fault:
                faults.append(f"{path.stem}: {case.name}: {fault}")
    return counts, faults


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the names of the rows to try")
    args = parser.parse_args()

    folder = args.folder or installed()
    counts, faults = sweep(sorted(folder.glob("*.jinja")), args.only)
    for fault in faults:
        print(fault)
    for what, count in sorted(counts.items()):
        print(f"{count:>7,} {what}")
    print(f"{len(faults):>7,} faults")
    sys.exit(bool(faults) or not counts)


if __name__ == "__main__":
    main()
