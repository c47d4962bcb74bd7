import random
from decimal import Decimal

import pytest

from minirl import InputError
from minirl.rollout import math_reward
from minirl.rollout.answers import exact_answer, final_number
from minirl.rollout.math_reward import math_answer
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
    *("A/B", "A / B", "A-B", "A + B", "A*B", "A**B", "A^B", "A^{B}", "A:B", "A,B,A", "A, B", "A or B", "A to B"),
    *("\\frac{A}{B}", "\\dfrac AB", "A\\sqrt{B}", "\\sqrt{A}", "\\sqrt A", "sqrt(A)", "√A", "A\\pi", "Aπ", "A pi"),
    *("Ax", "x + A", "A + x", "x > A", "x^A", "A²", "A½", "A million", "Ak", "Ae-B", "(A, B)", "\\pm A", "A \\times B"),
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


@pytest.mark.parametrize("inner", ["\\text{ and a half}", "\\text{ squared}", "\\mathrm{i}", " xy", "\\text{ million}"])
def test_a_box_holds_only_a_number_and_its_unit(inner):
    assert final_number(f"\\boxed{{5{inner}}}") is None


def test_exact_answer():
    completions = ["18.0", [{"role": "assistant", "content": "180"}], "no idea", "7", "1", "<think>4</think>7"]
    assert exact_answer(completions, ["2 x 9\n#### 18", "18", "0", 7, None, "It is 7."]) == [1, 0, 0, 1, None, 1]


def test_an_answer_that_is_no_plain_number_is_refused_before_training(train, tmp_path):
    rows = [{"prompt": f"Q{n}", "answer": "\\frac{1}{2}" if n == 1500 else "3"} for n in range(1600)]
    with pytest.raises(InputError, match=r"rewards\.low\.function: .*frac.*math_answer"):
        train("grpo", "rewards.low.function=exact_answer", f"data.path={toys.write_rows(tmp_path / 'r.jsonl', rows)}")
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
    answers, completions, rewards = zip(*cases, strict=True)
    assert math_answer(completions, answers) == list(rewards)
    assert "cannot read the answer '}{'" in capsys.readouterr().err


def test_an_answer_that_never_ends_is_wrong_and_the_next_is_judged(monkeypatch, capsys):
    monkeypatch.setattr(math_reward, "SECONDS", 2)
    math_reward._verifier.cache_clear()
    assert math_answer(["\\boxed{9^{9^{9^{9^9}}} + 1}", "\\boxed{4}"], ["4", "4"]) == [0, 1]
    assert "no verdict within 2 seconds" in capsys.readouterr().err
    math_reward._verifier.cache_clear()


def test_math_answer_in_a_run(train, tmp_path):
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "solution": "\\sqrt{7}"}])
    run = train("grpo", "rewards.low.function=math_answer", f"data.path={rows}", "data.columns.answer=solution")
    assert run.metrics["reward/low"] == 0
