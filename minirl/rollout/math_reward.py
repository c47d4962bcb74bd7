"""`math_answer`: whether a completion's answer equals the row's, by math-verify."""

import contextlib
import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from minirl import console
from minirl.chat.messages import Content, final_text
from minirl.rollout.answers import is_doubtful

if importlib.util.find_spec("math_verify") is None:
    raise ImportError("math_answer needs math-verify. Install it with `pip install math-verify`")

SECONDS = 10  # for one completion


@functools.cache
def _verifier() -> subprocess.Popen:
    """It ends when this process does, since its input then closes."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_verifier.py")), str(SECONDS)]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert worker.stdout is not None
    if not worker.stdout.readline():
        raise RuntimeError("math-verify could not be started")
    return worker


def _verdict(gold: str, text: str) -> bool | None:
    worker, line = _verifier(), b""
    assert worker.stdin is not None and worker.stdout is not None
    try:
        worker.stdin.write(json.dumps([gold, text]).encode() + b"\n")
        worker.stdin.flush()
        line = worker.stdout.readline()
    finally:
        if not line:  # after an interruption too, or the next completion would get this one's verdict
            _verifier.cache_clear()
            worker.kill()
            with contextlib.suppress(OSError):
                worker.communicate()
    if not line:
        console.warn(f"math_answer: no verdict within {SECONDS} seconds, so this counts as wrong: {text[-200:]!r}")
    return json.loads(line or "false")


def math_answer(completions: list[Content], answer: list[Any]) -> list[float | None]:
    """1 where the completion's final answer is mathematically that of the `answer` column, and else 0."""
    rewards: list[float | None] = []
    for completion, truth in zip(completions, answer, strict=True):
        verdict = None if truth is None or is_doubtful(truth) else _verdict(str(truth), final_text(completion))
        if verdict is None and truth is not None:
            _warn_of_unreadable(str(truth))
        rewards.append(None if verdict is None else float(verdict))
    return rewards


@functools.cache
def _warn_of_unreadable(gold: str) -> None:
    console.warn(f"math_answer cannot read the answer {gold!r:.100}, so its completions get no reward")
