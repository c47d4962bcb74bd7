"""The built-in rewards, which compare a completion's final answer with the row's `answer` column.

`exact_answer` reads plain numbers with regular expressions. A policy learns whatever is rewarded,
so it is strict: the 2 in `3/2` or in `2 million` is no answer of 2. `math_answer` compares whole
expressions with math-verify, which runs in the process of math_verifier.py.
"""

import contextlib
import functools
import importlib.util
import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from minirl import console
from minirl.chat.messages import Content, final_text
from minirl.errors import InputError

VERIFY_SECONDS = 10  # that math-verify may spend on one completion


def exact_answer(completions: list[Content], answer: list[Any]) -> list[float | None]:
    """Return 1 for each completion whose final number is its row's answer, and else 0.

    The reward is None where the row has no clear answer.
    """
    rewards: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        if gold is None or _is_doubtful(gold):
            rewards.append(None)
        else:
            number = final_number(final_text(completion))
            rewards.append(float(number == _gold_number(gold)))
    return rewards


def math_answer(completions: list[Content], answer: list[Any]) -> list[float | None]:
    """Return 1 for each completion whose final answer is mathematically its row's, and else 0.

    The reward is None where the row has no answer, or one that cannot be read.
    """
    rewards: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        if gold is None:
            rewards.append(None)
            continue
        correct = None if _is_doubtful(gold) else _verify(str(gold), final_text(completion))
        if correct is None:
            _warn_of_unreadable(str(gold))
        rewards.append(None if correct is None else float(correct))
    return rewards


# By the name that `rewards.NAME.function` takes.
BUILTIN_REWARDS = {"exact_answer": exact_answer, "math_answer": math_answer}


def builtin(name: str) -> Callable[..., list[float | None]]:
    """Return the built-in reward called `name`, or raise if a package that it needs is missing."""
    if name == "math_answer" and importlib.util.find_spec("math_verify") is None:
        raise InputError("math_answer needs math-verify. Install it with `pip install math-verify`")
    return BUILTIN_REWARDS[name]


def check_answers(answers: Iterable[Any], key: str, *, plain: bool, doubtful: bool) -> None:
    """Refuse, before training, the rows' answers that the reward at `key` could not judge by.

    With `plain`, each must be a plain number. With `doubtful`, those of unclear value are allowed.
    """
    for answer in answers:
        if not doubtful and _is_doubtful(answer):
            problem = f"the answer {answer!r:.100} is no clear number"
            raise InputError(f"{key}: {problem}. Write it as 7 or -7, or as null")
        if plain and answer is not None:
            try:
                _gold_number(answer)
            except ValueError as error:
                raise InputError(f"{key}: {error}") from None


# The final number of a text

_NUMBER = re.compile(
    r"(?:(?<![a-zA-Z\d)])-)?"  # a minus sign, but not that of a subtraction such as 5-3
    r"\$?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))"  # 1,200 or 1200, or nothing, as in .5
    r"(?:\.\d+)?"
)

# What may follow a number and leave its value as it is: 3rd, 12km, 18 red eggs.
_UNIT = r"(?:st|nd|rd|th|[ckm]m|[km]g|m[lL]|mph|lbs?|oz|ft|min|hrs?|[ap]m)\b"
_UNIT_WORDS = rf"(?: (?:[a-z]{{3,}}|{_UNIT})){{0,2}}"
# What changes its value: 2 million, 5 squared.
_FACTOR = (
    r"(?i:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|pi"
    r"|and a|halves|thirds|fourths|quarters|fifths)\b"
    r"|[百千万萬亿億]"
)
# A letter or a digit. Chinese and Japanese have no spaces, so their letters do not count.
_SYMBOL = r"[a-zA-Z\u0391-\u03c9\d¼-¾²³]"
_OPERATOR = r"(?:[-+*/^_!±×÷·√x]|\*\*|[eE][-+]|or|and|to|over|times|plus|minus)"  # noqa: RUF001

# What makes a number a part of an expression, a list or a range, where it stands before the number
# and where it stands after.
_JOINS_BEFORE = (
    rf"[\d)}}π],? *{_OPERATOR} *\(?",  # an operand and an operator
    r"(?:\b[a-z]|=) *[-+*/] *",  # a sign after a variable
    r"(?<![->=])[<>≤≥≠]=? *",  # a bound, but not an arrow
    r"[\^_/√±] *[({]?",  # a power, an index, a denominator or a root
    rf"{_SYMBOL}\(?",  # a variable, or a function's name
    r"\d[.,] ?|\d:|\d +",  # another number
    r"\\(?!boxed|text|math)[a-zA-Z]+[ {(\[]*|\}\{",  # a LaTeX command, of which it is an argument
    r"\b(?:root of|negative|minus) |[负負]",  # a root or a sign in words
)
_JOINS_AFTER = (
    rf"(?!{_UNIT}){_SYMBOL}|\(",  # a product, as in 2x or 2(a + b)
    rf" *(?:{_FACTOR})",
    r"[)}]* *(?:[\^√π×÷·]|[-+*/] *[a-z]\b)",  # an operator  # noqa: RUF001
    r"[)}]* *\\(?![,;! %$)\]]|text|end|quad)",  # a LaTeX command other than spacing or text
)
_JOINED_BEFORE = re.compile(rf"(?:{'|'.join(_JOINS_BEFORE)})\Z")
_JOINED_AFTER = re.compile("|".join(_JOINS_AFTER))
_CONTEXT = 30  # characters on each side of a number, in which those are looked for

# GSM8K's `#### 18`. Nothing but a unit may follow, or `#### 2. Add them` would be an answer.
_MARKED_ANSWER = re.compile(rf"####[ :]*\n?({_NUMBER.pattern})%?{_UNIT_WORDS}(?: *$|\.\s*\Z)", re.M)
# Markup that would look like an operator or a bound beside a number.
_MARKUP = re.compile(
    r"</?[a-z_]+>|<\|\w+\|>"  # tags and special tokens
    r"|<<[^<>]*>>"  # GSM8K's notes for a calculator
    r"|\*\*(?!\d)|(?<![\d)])\*\*"  # bold type, but not the power in 2**3
)

_BOX = "\\boxed{"
# What a box may hold besides its number: a font, a unit, and spacing, signs of a unit or `x =`.
_BOX_FONT = re.compile(r"\A\s*\\(?:text|math)(?:bf|rm)?\{([^{}]*\d[^{}]*)\}")
_BOX_UNIT = re.compile(
    r"\\(?:text|mathrm|mbox)\{"
    rf"(?![ ~]*(?:{_FACTOR}|[ei] *\}}))"  # an upright e or i is a constant
    r"[a-zA-Z /.~]*\}(?:\^\d)?"
)
_BOX_DECORATION = re.compile(r"\\[,;! %$]|\^\{?\\circ\}?|[$%°]|\A\s*[a-zA-Z] *=")


def final_number(text: str) -> Decimal | None:
    """Return the number that `text` gives as its answer, or None if that does not stand alone.

    It is in the last `\\boxed{}` or on the last line like `#### 18`, whichever comes later. Without
    either, it is the last number.
    """
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text)
    text = text.replace("{,}", ",")  # LaTeX's thousands separator
    marks = list(_MARKED_ANSWER.finditer(text))
    box = text.rfind(_BOX)
    if marks and marks[-1].start() > box:
        return _standalone_number(text, *marks[-1].span(1))
    if box >= 0:
        return _boxed_number(text[box + len(_BOX) :])

    text = _MARKUP.sub("\n", text.replace("\\$", "$"))
    numbers = list(_NUMBER.finditer(text))
    return _standalone_number(text, *numbers[-1].span()) if numbers else None


def _boxed_number(text: str) -> Decimal | None:
    """Return the number in a box that holds only that and its unit. `text` follows `\\boxed{`."""
    text = _BOX_FONT.sub(r"\1", text)
    text = _BOX_UNIT.sub("", text)
    text = _BOX_DECORATION.sub("", text)
    inside, closing_brace, _ = text.partition("}")
    inside = inside.strip()
    number = _NUMBER.match(inside)
    if not closing_brace or not number:
        return None
    if not re.fullmatch(rf"{_UNIT_WORDS}\.?", inside[number.end() :]):
        return None
    return _standalone_number(inside, *number.span())


def _standalone_number(text: str, start: int, stop: int) -> Decimal | None:
    """Return the value of text[start:stop], or None if it is a part of something larger."""
    before = text[max(0, start - _CONTEXT) : start]
    after = text[stop : stop + _CONTEXT]
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after):
        return None
    return Decimal(re.sub("[$,]", "", text[start:stop]))


# The rows' own answers

# Accounts write a negative number in brackets, or with a dash where a minus sign does not go.
_UNCLEAR_SIGN = re.compile(
    r"\((?!-?\d+,\d+\))[^\w(,]*[\d.,]*\d[^\w),]*\)"  # (7), but not a point such as (12,102)
    r"|[$€£]\([\d,]+\)"  # $(1,200)
    r"|\d[%$€£ ]*[-\u2010-\u2015\u2212]\s*\Z"  # 7-
    # A leading dash that is detached, of an unusual kind, a triangle, or before a currency sign.
    r"|\A\W*?(?:[-\u2013\u2212] |[\u2010-\u2012\u2014\u2015\uff0d\u25b2\u25b3]|-[€£¥])\W*\d"
)


def _is_doubtful(answer: Any) -> bool:
    """Return whether a row's answer is not finite, or a number whose sign is ambiguous."""
    if isinstance(answer, float):
        return not math.isfinite(answer)
    text = str(answer).rpartition("####")[2].strip()
    is_one_number = len(_NUMBER.findall(text)) == 1
    is_formula = re.search(r"[a-zA-Z\\]\(", text)  # the brackets of f(7) or \(7\) are no sign
    return is_one_number and not is_formula and bool(_UNCLEAR_SIGN.search(text))


def _gold_number(answer: Any) -> Decimal:
    """Return the value of a row's answer, and raise ValueError if that is no plain number."""
    text = str(answer)
    if type(answer) in (int, float):  # not `isinstance`, by which True is an int
        return Decimal(text)
    is_marked = "####" in text or _BOX in text
    is_one_number = len(_NUMBER.findall(text.replace("{,}", ","))) == 1
    is_point = re.fullmatch(r"\([-\d,]+,\d+\)", text.strip())  # (12,102) is not 12102
    number = final_number(text) if (is_marked or is_one_number) and not is_point else None
    if number is None:
        problem = f"the answer {answer!r:.100} is no plain number"
        raise ValueError(f"{problem}. math_answer compares expressions")
    return number


# math-verify's process


@functools.cache
def _verifier() -> subprocess.Popen:
    """Return the process of math_verifier.py, once it is ready.

    It ends when this process does, since its input then closes. It has a session of its own, so
    that Ctrl-C in the terminal does not end it in the middle of a step.
    """
    script = Path(__file__).with_name("math_verifier.py")
    # With -P, the script's neighbours cannot shadow the modules that math-verify imports.
    command = [sys.executable, "-P", str(script), str(VERIFY_SECONDS)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    assert process.stdout is not None
    if not process.stdout.readline():
        raise RuntimeError("math-verify could not be started")
    return process


def _verify(gold: str, text: str) -> bool | None:
    """Return whether `text` gives the answer `gold`, or None if `gold` cannot be read."""
    process = _verifier()
    assert process.stdin is not None and process.stdout is not None
    reply = b""
    try:
        process.stdin.write(json.dumps([gold, text]).encode() + b"\n")
        process.stdin.flush()
        reply = process.stdout.readline()
    finally:
        # No reply means that the process ran out of time and ended itself, or that we were
        # interrupted. Then too it must go, or the next completion would get this one's verdict.
        if not reply:
            _verifier.cache_clear()
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()
    if not reply:
        problem = f"no verdict within {VERIFY_SECONDS} seconds"
        console.warn(f"math_answer: {problem}, so this counts as wrong: {text[-200:]!r}")
        return False
    return json.loads(reply)


@functools.cache  # so that each answer is warned of once
def _warn_of_unreadable(gold: str) -> None:
    problem = f"math_answer cannot read the answer {gold!r:.100}"
    console.warn(f"{problem}, so its completions get no reward")
