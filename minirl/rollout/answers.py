"""The built-in rewards by name, and `exact_answer`, which compares plain numbers."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from minirl.chat.messages import Content, final_text
from minirl.errors import InputError

BUILTIN_REWARDS = {  # by the name that `rewards.NAME.function` takes
    "exact_answer": f"{__name__}:exact_answer",
    "math_answer": "minirl.rollout.math_reward:math_answer",
}

_NUMBER = re.compile(r"(?:(?<![a-zA-Z\d)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?")
_SYMBOL = r"[a-zA-Z\u0391-\u03c9\d¼-¾²³]"  # Chinese and Japanese have no spaces, so their letters are none
_UNIT = r"(?:st|nd|rd|th|[ckm]m|[km]g|m[lL]|mph|lbs?|oz|ft|min|hrs?|[ap]m)\b"
_FACTOR = (
    r"(?i:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|pi|and a|halves|thirds|fourths|quarters|fifths)\b"
    r"|[百千万萬亿億]"
)
# What makes a number a part of an expression, a list or a range, where it stands before it and where it stands after.
_BEFORE = (
    r"[\d)}π],? *(?:[-+*/^_!±×÷·√x]|\*\*|[eE][-+]|or|and|to|over|times|plus|minus) *\(?",  # noqa: RUF001
    r"(?:\b[a-z]|=) *[-+*/] *|(?<![->=])[<>≤≥≠]=? *",  # a sign after a variable, or a bound
    rf"[\^_/√±] *[({{]?|{_SYMBOL}\(?",  # a power, a root, or a function's name
    r"\d[.,] ?|\d:|\d +",  # another number
    r"\\(?!boxed|text|math)[a-zA-Z]+[ {(\[]*|\}\{",  # a LaTeX command's argument
    r"\b(?:root of|negative|minus) |[负負]",
)
_AFTER = (
    rf"(?!{_UNIT}){_SYMBOL}|\(| *(?:{_FACTOR})",
    r"[)}]* *(?:[\^√π×÷·]|[-+*/] *[a-z]\b)",  # noqa: RUF001
    r"[)}]* *\\(?![,;! %$)\]]|text|end|quad)",
)
_WORDS = rf"(?: (?:[a-z]{{3,}}|{_UNIT})){{0,2}}"  # that say what is counted
_MARKED = re.compile(rf"####[ :]*\n?({_NUMBER.pattern})%?{_WORDS}(?: *$|\.\s*\Z)", re.M)
_UNIT_IN_LATEX = re.compile(rf"\\(?:text|mathrm|mbox)\{{(?![ ~]*(?:{_FACTOR}|[ei] *\}}))[a-zA-Z /.~]*\}}(?:\^\d)?")
_DRESS = re.compile(r"\\[,;! %$]|\^\{?\\circ\}?|[$%°]|\A\s*[a-zA-Z] *=")
# A number in brackets, or with a dash where a minus sign does not go. Accounts write negative numbers so.
_UNCLEAR_SIGN = re.compile(
    r"\((?!-?\d+,\d+\))[^\w(,]*[\d.,]*\d[^\w),]*\)|[$€£]\([\d,]+\)"  # but not a point, such as (12,102)
    r"|\d[%$€£ ]*[-\u2010-\u2015\u2212]\s*\Z"
    r"|\A\W*?(?:[-\u2013\u2212] |[\u2010-\u2012\u2014\u2015\uff0d\u25b2\u25b3]|-[€£¥])\W*\d"
)


def is_doubtful(answer: Any) -> bool:
    """Whether a row's answer is NaN, or a number whose sign can be read in two ways."""
    if isinstance(answer, float):
        return not math.isfinite(answer)
    text = str(answer).rpartition("####")[2].strip()
    return len(_NUMBER.findall(text)) == 1 and not re.search(r"[a-zA-Z\\]\(", text) and bool(_UNCLEAR_SIGN.search(text))


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def _alone(text: str, start: int, stop: int) -> Decimal | None:
    before, after = text[max(0, start - 30) : start], text[stop : stop + 30]
    joined = re.search(rf"(?:{'|'.join(_BEFORE)})\Z", before) or re.match("|".join(_AFTER), after)
    return None if joined else _value(text[start:stop])


def _boxed(rest: str) -> Decimal | None:
    """`rest` follows `\\boxed{`."""
    inner = re.sub(r"\A\s*\\(?:text|math)(?:bf|rm)?\{([^{}]*\d[^{}]*)\}", r"\1", rest)
    inner, closed, _ = _DRESS.sub("", _UNIT_IN_LATEX.sub("", inner)).partition("}")
    number = _NUMBER.match(inner := inner.strip())
    units = number and re.fullmatch(rf"{_WORDS}\.?", inner[number.end() :])
    return _alone(inner, *number.span()) if closed and number and units else None


def final_number(text: str) -> Decimal | None:
    """The number in the last `\\boxed{}` or on a line `#### 18`, or else the last. None if it does not stand alone."""
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text).replace("{,}", ",")
    marks, box = list(_MARKED.finditer(text)), text.rfind("\\boxed{")
    if marks and marks[-1].start() > box:
        return _alone(text, *marks[-1].span(1))
    if box >= 0:
        return _boxed(text[box + len("\\boxed{") :])
    text = re.sub(
        r"</?[a-z_]+>|<<[^<>]*>>|<\|\w+\|>|\*\*(?!\d)|(?<![\d)])\*\*", "\n", text.replace("\\$", "$")
    )  # tags and bold type
    numbers = list(_NUMBER.finditer(text))
    return _alone(text, *numbers[-1].span()) if numbers else None


def _gold(answer: Any) -> Decimal:
    text = str(answer)
    if type(answer) in (int, float):
        return Decimal(text)
    single = "####" in text or "\\boxed{" in text or len(_NUMBER.findall(text.replace("{,}", ","))) == 1
    if not single or re.fullmatch(r"\([-\d,]+,\d+\)", text.strip()) or (number := final_number(text)) is None:
        raise ValueError(f"the answer {answer!r:.100} is no plain number. math_answer compares expressions")
    return number


def check_answers(answers: Iterable[Any], key: str, *, plain: bool, doubtful: bool) -> None:
    """Refuse answers that are not `plain` numbers if they have to be, and `doubtful` ones unless those are allowed."""
    for answer in answers:
        if not doubtful and is_doubtful(answer):
            raise InputError(f"{key}: the answer {answer!r:.100} is no clear number. Write it as 7 or -7, or as null")
        try:
            if plain and answer is not None:
                _gold(answer)
        except ValueError as error:
            raise InputError(f"{key}: {error}") from None


def exact_answer(completions: list[Content], answer: list[Any]) -> list[float | None]:
    """1 where the completion's final number is that of the `answer` column, and else 0."""
    return [
        None if gold is None or is_doubtful(gold) else float(final_number(final_text(completion)) == _gold(gold))
        for completion, gold in zip(completions, answer, strict=True)
    ]
