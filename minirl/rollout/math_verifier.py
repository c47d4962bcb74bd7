"""The script in whose process math-verify runs, for `math_answer`.

Each line in is `[gold, text]` in JSON, and each line out is true, false or null. An answer such as
a tower of powers keeps sympy in code that no signal interrupts, so only ending the process stops
it. That is why this is a process, and it imports nothing of minirl so as to start again quickly.
"""

import faulthandler
import json
import logging
import os
import re
import sys


def verdict(gold: str, text: str) -> bool | None:
    """Return whether `text` gives the answer `gold`, or None if `gold` cannot be parsed."""
    from math_verify import parse, verify

    gold = gold.rpartition("####")[2].strip()  # GSM8K's answers have their working first
    # math-verify would take a word for the product of its letters, and "sey" for "yes".
    if re.fullmatch(r"(?i)[a-z][a-z ]{2,}|no", gold):
        return _final_words(text).lower() == gold.lower()

    # math-verify's own timeouts rest on signals, so they are off. `main` keeps the time.
    expected = parse(_as_latex(gold), fallback_mode="no_fallback", parsing_timeout=None)
    if not expected:
        return None
    given = parse(text, parsing_timeout=None)
    return verify(expected, given, timeout_seconds=None)


def _final_words(text: str) -> str:
    """Return what the last `\\boxed{}` holds, inside any `\\text{}`, or else the whole text."""
    boxes = re.findall(r"\\boxed\{(?:\\\w+\{)?([^{}]*)", text)
    words = boxes[-1] if boxes else text
    return words.strip(" .\n")


def _as_latex(gold: str) -> str:
    """Return a row's answer as delimited LaTeX, in which math-verify reads all of it."""
    scientific = re.fullmatch(r"\$?(-?[\d.]*\d)[eE]([-+]?\d+)", gold)
    if scientific:  # the e of 1e-5 would be Euler's number
        mantissa, exponent = scientific.groups()
        gold = rf"{mantissa} \times 10^{{{exponent}}}"
    # The letters of a unit, as in "18 dollars", would be variables.
    gold = re.sub(r"\A(\$?-?[\d.,]+) ([a-z]{3,})\Z", r"\1 \\text{ \2}", gold)
    is_delimited = re.search(r"\\boxed|\\[(\[]|(?<!\\)\$.*\$", gold)
    return gold if is_delimited else f"${gold.removeprefix('$')}$"


def main(seconds: float) -> None:
    """Answer each line of the input, and exit if one takes longer than `seconds`."""
    replies = sys.stdout
    sys.stdout = sys.stderr  # so that nothing that a library prints is taken for a reply
    logging.disable()
    verdict("1", "1")  # the imports and the parser's first use do not count against a completion
    print("ready", file=replies, flush=True)

    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            # faulthandler's watchdog is a C thread, which needs neither a signal nor the GIL.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            gold, text = json.loads(line)
            print(json.dumps(verdict(gold, text)), file=replies, flush=True)
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(float(sys.argv[1]))
