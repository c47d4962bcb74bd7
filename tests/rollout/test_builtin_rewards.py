"""`exact_answer` and `math_answer`: what they take for a right answer, and what they refuse."""

import random
import sys
from decimal import Decimal

import pytest

from minirl import InputError
from minirl.rollout import answers
from minirl.rollout.answers import exact_answer, final_number, math_answer
from tests import toys


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,234,567", "1234567"),
        ("#### -10\nQuestion 2", "-10"),
        ("#### 18 dollars\nQuestion 2", "18"),
        ("so she makes $1,000.50.", "1000.5"),
        ("it is 18.", "18"),
        ("16 - 3 = 13", "13"),
        ("x = -4", "-4"),
        ("a loss of -$5", "-5"),
        ("about .5", "0.5"),
        ("That is **42** eggs", "42"),
        ("<answer>42</answer>", "42"),
        ("so \\(42\\).", "42"),
        ("it takes 12km (or so)", "12"),
        ("Answer:\n- 7", "7"),
        ("\\boxed{12{,}000} after 3 days", "12000"),
        ("\\boxed{\\$18}", "18"),
        ("\\boxed{18 \\text{ eggs}}", "18"),
        ("\\boxed{\\text{18}}", "18"),
        ("\\boxed{x = 25\\%}", "25"),
        ("答案是18个", "18"),
        ("Step 3: 18", "18"),
        ("\N{EN DASH}5", "-5"),
        ("so -> 5", "5"),
        ("#### 3.\nThe answer is 10.", "10"),
        ("#### Step 2:\nThe answer is 10.", "10"),
        ("#### 2. Add them\nThe answer is 10.", "10"),
        ("\\boxed{10}\n#### Step 3: Check", "10"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == Decimal(number)


EXPRESSIONS = [
    *("x = - A", "> A", "A Million", "A万", "A, or B"),
    *("A/B", "A / B", "A-B", "A + B", "A*B", "A**B", "A^B", "A^{B}", "A \\times B", "\\pm A"),
    *("A:B", "A,B,A", "A, B", "A or B", "A to B", "(A, B)"),
    *("\\frac{A}{B}", "\\dfrac AB", "A\\sqrt{B}", "\\sqrt{A}", "\\sqrt A", "sqrt(A)", "√A"),
    *("A\\pi", "Aπ", "A pi", "A²", "A½", "A million", "Ak", "Ae-B"),
    *("Ax", "x + A", "A + x", "x > A", "x^A"),
]


@pytest.mark.parametrize("form", EXPRESSIONS)
def test_no_part_of_an_expression_is_rewarded(form):
    draw = random.Random(form)
    for _ in range(5):
        a, b = draw.sample(range(2, 99), 2)
        expression = form.replace("A", str(a)).replace("B", str(b))
        for frame in "{}", "So it is {}.", "so ${}$", "\\boxed{{{}}}", "#### {}":
            text = frame.format(expression)
            assert exact_answer([text] * 3, [a, b, -b]) == [0, 0, 0], text
        with pytest.raises(ValueError, match="math_answer"):
            exact_answer(["1"], [expression])


NO_UNITS = ["\\text{ and a half}", "\\text{ squared}", "\\mathrm{i}", " xy", "\\text{ million}"]


@pytest.mark.parametrize("inner", NO_UNITS)
def test_a_box_holds_only_a_number_and_its_unit(inner):
    assert final_number(f"\\boxed{{5{inner}}}") is None


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("18.0", "2 x 9\n#### 18", 1),
        ([{"role": "assistant", "content": "180"}], "18", 0),
        ("no idea", "0", 0),
        ("7", 7, 1),
        ("<think>4</think>7", "It is 7.", 1),
        ("1", None, None),
        ("7", "(7)", None),
    ],
)
def test_exact_answer(completion, answer, reward):
    assert exact_answer([completion], [answer]) == [reward]


def test_an_answer_that_is_no_plain_number_is_refused_before_training(train, tmp_path):
    rows = [{"prompt": f"Q{n}", "answer": "3"} for n in range(1600)]
    rows[1500]["answer"] = "\\frac{1}{2}"  # beyond the rows from which the columns are learned
    path = toys.write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(InputError, match=r"rewards\.low\.function: .*frac.*math_answer"):
        train("grpo", "rewards.low.function=exact_answer", f"data.path={path}")
    assert not (tmp_path / "run").exists()


def test_math_answer(capsys):
    cases = [
        ("\\frac{1}{2}", "\\boxed{2}", 0),
        ("\\frac{1}{2}", "\\boxed{\\frac{1}{2}}", 1),
        ("2", "\\boxed{2\\sqrt{3}}", 0),
        ("1/2", "so 3/2", 0),
        ("1/2", [{"role": "assistant", "content": "<think>\\boxed{9}</think>The answer is 0.5"}], 1),
        ("2 x 9 = 18\n#### 1,800", "She makes $1800.", 1),
        ("Thus $x = \\boxed{x^2 + 2x + 1}$.", "\\boxed{(x+1)^2}", 1),
        (10, "#### Step 2:\nThe answer is 10.", 1),
        (1e-5, "\\boxed{10^{-5}}", 1),
        ("$18", "18", 1),
        ("18 dollars", "18", 1),
        ("1e-5", "\\boxed{0.00001}", 1),
        ("yes", "\\boxed{sey}", 0),
        ("yes", "So \\boxed{\\text{Yes}}.", 1),
        ("3", "no idea", 0),
        (None, "3", None),
        ("}{", "3", None),
    ]
    golds, completions, rewards = zip(*cases, strict=True)
    assert math_answer(completions, golds) == list(rewards)
    assert "cannot read the answer '}{'" in capsys.readouterr().err


def test_math_answer_in_a_run(train, tmp_path):
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "solution": "\\sqrt{7}"}])
    data = f"data.path={rows}", "data.columns.answer=solution"
    run = train("grpo", "rewards.low.function=math_answer", "train.steps=1", *data)
    assert run.metrics["reward/low"] == 0


def test_math_answer_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match=r"rewards\.low\.function: .*pip install math-verify"):
        train("grpo", "rewards.low.function=math_answer")


@pytest.fixture
def impatient_verifier(monkeypatch):
    """A process is given its time limit as it starts, so one that is running must be forgotten."""
    monkeypatch.setattr(answers, "VERIFY_SECONDS", 2)
    answers._verifier.cache_clear()
    yield
    answers._verifier.cache_clear()


def test_an_answer_that_never_ends_is_wrong_and_the_next_is_judged(impatient_verifier, capsys):
    assert math_answer(["\\boxed{9^{9^{9^{9^9}}} + 1}", "\\boxed{4}"], ["4", "4"]) == [0, 1]
    assert "no verdict within 2 seconds" in capsys.readouterr().err
