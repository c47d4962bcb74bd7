"""The paired intervals: against textbook values, and by how often they hold the true change."""

import numpy as np
import pytest

from minirl.eval import tables
from minirl.eval.statistics import Scores, compare, significant, t_quantile, t_tails

TRIALS = 1500  # a coverage of 95% is then measured to within 1.7 points, at three standard errors
T_TABLE = {1: 12.7062, 2: 4.3027, 3: 3.1824, 5: 2.5706, 10: 2.2281, 30: 2.0423, 999: 1.9623}


@pytest.mark.parametrize(("freedom", "quantile"), T_TABLE.items())
def test_quantiles_are_those_of_the_table(freedom, quantile):
    assert t_quantile(freedom) == pytest.approx(quantile, rel=1e-4)
    assert t_tails(quantile, freedom) == pytest.approx(0.05, rel=1e-3)


def test_students_sleep_data_gives_the_textbook_interval():
    before = Scores.of([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    after = Scores.of([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    assert compare(before, after, range(10)) == pytest.approx((0.7001, 2.4599, 0.002833), rel=1e-3)


def test_holm_steps_down_until_a_test_fails():
    assert significant([0.04, 0.012, 0.016, 0.03]) == [False, True, True, False]


def test_rows_that_all_pass_do_not_prove_that_nothing_changed():
    passed = Scores.of(np.ones(29))
    interval = compare(passed, passed, range(29))
    assert interval.low == pytest.approx(-interval.high)
    assert 0.05 < interval.high < 0.15


# Simulated evaluations. Each returns the scores before and after, the units and the true change.


def continuous(draw, n):
    rows = draw.normal(0, 3, n)
    before = rows + draw.normal(0, 1, n)
    after = rows + draw.normal(0.4, 1, n)
    return Scores.of(before), Scores.of(after), range(n), 0.4


def passes(rate_before, rate_after):
    def simulate(draw, n):
        luck = draw.random(n)
        luck_after = np.where(draw.random(n) < 0.7, luck, draw.random(n))
        before = Scores.of(luck < rate_before)
        after = Scores.of(luck_after < rate_after)
        return before, after, range(n), rate_after - rate_before

    return simulate


def shared_prompts(draw, n):
    units = np.repeat(np.arange(n), 5)
    after = draw.normal(1, 1, n)[units] + draw.normal(0, 0.3, 5 * n)
    return Scores.of(np.zeros(5 * n)), Scores.of(after), units, 1


def partly_unrated(draw, n):
    def with_gaps(scores):
        return Scores.of(np.where(draw.random(2 * n) < 0.3, np.nan, scores.sums))

    before, after, units, truth = continuous(draw, 2 * n)
    return with_gaps(before), with_gaps(after), units, truth


def mostly_unchanged(draw, n):
    rows = draw.normal(0, 30, n)
    moves = (draw.random(n) < 0.2) * draw.choice([-1, 1, 1], n)
    return Scores.of(rows), Scores.of(rows + moves), range(n), 0.2 / 3


def perplexities(draw, n):
    tokens = draw.integers(5, 200, n).astype(float)
    nats = draw.normal(3, 0.3, n)
    nats_after = nats + draw.normal(-0.2, 0.1, n)
    before = Scores(nats * tokens, tokens, logarithmic=True)
    after = Scores(nats_after * tokens, tokens, logarithmic=True)
    return before, after, range(n), np.exp(2.8) - np.exp(3)


SETTINGS = {
    "continuous": continuous,
    "even": passes(0.5, 0.5),
    "rising": passes(0.2, 0.6),
    "rare": passes(0.02, 0.08),
    "nearly all": passes(0.9, 0.99),
    "shared prompts": shared_prompts,
    "partly unrated": partly_unrated,
    "mostly unchanged": mostly_unchanged,
    "perplexity": perplexities,
}
# Each adjustment at a size where it matters, and each kind of score where it must not be too wide.
IN_CI = {
    ("continuous", 200),
    ("even", 200),
    ("rare", 30),
    ("nearly all", 10),
    ("shared prompts", 10),
    ("partly unrated", 30),
    ("mostly unchanged", 30),
    ("perplexity", 10),
}


def coverage(setting, n, trials=TRIALS):
    """Return the share of simulations of `n` rows whose interval holds the true change."""
    draw = np.random.default_rng(n)
    covered = []
    for _ in range(trials):
        before, after, units, truth = SETTINGS[setting](draw, n)
        interval = compare(before, after, units)
        if interval is not None:  # there is none if too few rows are rated on both sides
            covered.append(interval.low <= truth <= interval.high)
    return np.mean(covered)


def coverage_cases():
    for setting in SETTINGS:
        for n in 10, 30, 200:
            marks = () if (setting, n) in IN_CI else pytest.mark.release
            yield pytest.param(setting, n, marks=marks)


@pytest.mark.parametrize(("setting", "n"), list(coverage_cases()))
def test_intervals_cover(setting, n):
    share = coverage(setting, n)
    assert share >= 0.95 - 3 * (0.95 * 0.05 / TRIALS) ** 0.5
    assert n < 200 or share < 0.98  # nor is it wider than it need be


# Verdicts


def verdicts(before, after, **options):
    """Return the verdicts of a table whose metrics have the rows in `before` and in `after`."""

    def measured(lines):
        metrics = {str(index): Scores.of(rows, **options) for index, rows in enumerate(lines)}
        return {"eval": tables.Measured(range(len(lines[0])), metrics, {})}

    records = tables.records("run", measured(before), measured(after))
    return [record["verdict"] for record in records]


def verdict(before, after, **options):
    (only,) = verdicts([before], [after], **options)
    return only


def test_the_verdict_follows_the_interval_and_the_direction():
    rows, noise = np.random.default_rng(0).normal(size=(2, 50))
    assert verdict(rows, rows + 1 + noise) == "better"
    assert verdict(rows, rows - 1 + noise) == "worse"
    assert verdict(rows, rows + 1 + noise, lower_is_better=True) == "worse"
    assert verdict(rows, rows - 1 + noise, lower_is_better=True) == "better"
    assert verdict(rows, rows + noise - noise.mean() + 0.01) == "no clear difference"


def test_too_few_rated_rows_give_no_verdict():
    assert verdict([0, 0], [1, 1]) == "no clear difference"
    assert verdict([0], [9]) == "no clear difference"
    assert verdict([np.nan] * 3, [1, 2, 3]) == "no clear difference"


def test_the_same_gain_on_every_row_is_clear_however_the_rows_differ():
    rows = np.random.default_rng(0).normal(0, 100, 30)
    assert verdict(rows, rows + 5) == "better"


def test_a_gain_that_is_barely_clear_alone_is_not_among_other_lines():
    rows, *noise = np.random.default_rng(0).normal(size=(9, 30))
    unchanged = [rows + (each - each.mean()) / each.std(ddof=1) for each in noise]
    gained = unchanged[0] + 2.3 / 30**0.5  # t is 2.3, and p is 0.03
    assert verdict(rows, gained) == "better"
    assert verdicts([rows] * 8, [gained] * 8) == ["better"] * 8  # a repeated line is one test
    assert set(verdicts([rows] * 8, [gained, *unchanged[1:]])) == {"no clear difference"}


@pytest.mark.release
def test_one_table_in_twenty_of_a_model_that_has_not_changed_has_a_false_verdict():
    draw = np.random.default_rng(0)
    wrong = 0
    for _ in range(TRIALS):
        before, after = draw.normal(size=(2, 8, 30))
        wrong += set(verdicts(before, after)) != {"no clear difference"}
    assert wrong / TRIALS == pytest.approx(0.05, abs=0.017)


def test_a_record_without_figures_still_fills_its_row():
    measured = {"eval": tables.Measured(range(2), {"reward": Scores.of([np.nan] * 2)}, {})}
    (record,) = tables.records("run", measured, measured)
    assert tables.cells(record) == ["eval", "reward", "0", *["n/a"] * 4, "no clear difference"]
    assert len(tables.cells(record)) == len(tables.HEADINGS)


def test_large_figures_keep_the_digits_in_which_they_differ():
    assert [tables.number(x) for x in (1234.56, 1236.01, 2.5e9)] == ["1234.6", "1236.0", "2.5e+09"]
