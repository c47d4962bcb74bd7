"""The process in which math-verify runs. Each line in is `[gold, text]`, and each line out is true, false or null.

An answer such as a tower of powers keeps sympy in code that no signal interrupts, so only ending the process stops it.
"""

import faulthandler
import json
import logging
import os
import re
import sys


def verdict(gold: str, text: str) -> bool | None:
    from math_verify import parse, verify

    gold = gold.rpartition("####")[2].strip()
    if re.fullmatch(r"(?i)[a-z][a-z ]{2,}|no", gold):  # a word is no product of its letters
        said = re.findall(r"\\boxed\{(?:\\\w+\{)?([^{}]*)", text)[-1:] or [text]
        return said[0].strip(" .\n").lower() == gold.lower()
    if plain := re.fullmatch(r"\$?(-?[\d.]*\d)[eE]([-+]?\d+)", gold):
        gold = rf"{plain[1]} \times 10^{{{plain[2]}}}"
    gold = re.sub(r"\A(\$?-?[\d.,]+) ([a-z]{3,})\Z", r"\1 \\text{ \2}", gold)  # a unit
    if not re.search(r"\\boxed|\\[(\[]|(?<!\\)\$.*\$", gold):
        gold = f"${gold.removeprefix('$')}$"
    if not (wanted := parse(gold, fallback_mode="no_fallback", parsing_timeout=None)):
        return None
    return verify(wanted, parse(text, parsing_timeout=None), timeout_seconds=None)


def main(seconds: float) -> None:
    results, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    verdict("1", "1")  # the imports and the parser's first use do not count against a completion
    print("ready", file=results, flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            print(json.dumps(verdict(*json.loads(line))), file=results, flush=True)
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(float(sys.argv[1]))
