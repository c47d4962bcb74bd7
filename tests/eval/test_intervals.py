"""The paired intervals: against textbook values, and by how often they hold the true change."""

import numpy as np
import pytest

from minirl.eval import tables
from minirl.eval.statistics import Scores, compare, significant, t_quantile, t_tails

TRIALS = 1500  # a coverage of 95% is then measured to within 1.7 points, at three standard errors


@pytest.mark.parametrize(
    ("freedom", "table"),
    [(1, 12.7062), (2, 4.3027), (3, 3.1824), (5, 2.5706), (10, 2.2281), (30, 2.0423), (999, 1.9623)],
)
def test_quantiles_are_those_of_the_table(freedom, table):
    assert t_quantile(freedom) == pytest.approx(table, rel=1e-4)
    assert t_tails(table, freedom) == pytest.approx(0.05, rel=1e-3)


def test_students_sleep_data_gives_the_textbook_interval():
    before = Scores.of([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    after = Scores.of([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    assert compare(before, after, range(10)) == pytest.approx((0.7001, 2.4599, 0.002833), rel=1e-3)


def continuous(draw, n):
    rows = draw.normal(0, 3, n)
    return Scores.of(rows + draw.normal(0, 1, n)), Scores.of(rows + draw.normal(0.4, 1, n)), range(n), 0.4


def passes(first, second):
    def simulate(draw, n):
        luck = draw.random(n)
        again = np.where(draw.random(n) < 0.7, luck, draw.random(n))
        return Scores.of(luck < first), Scores.of(again < second), range(n), second - first

    return simulate


def shared_prompts(draw, n):
    units = np.repeat(np.arange(n), 5)
    return Scores.of(np.zeros(5 * n)), Scores.of(draw.normal(1, 1, n)[units] + draw.normal(0, 0.3, 5 * n)), units, 1


def partly_unrated(draw, n):
    before, after, units, truth = continuous(draw, 2 * n)
    before, after = (Scores.of(np.where(draw.random(2 * n) < 0.3, np.nan, each.sums)) for each in (before, after))
    return before, after, units, truth


def mostly_unchanged(draw, n):
    rows = draw.normal(0, 30, n)
    return Scores.of(rows), Scores.of(rows + (draw.random(n) < 0.2) * draw.choice([-1, 1, 1], n)), range(n), 0.2 / 3


def perplexities(draw, n):
    tokens, rate = draw.integers(5, 200, n).astype(float), draw.normal(3, 0.3, n)
    before, after = (Scores(x * tokens, tokens, logarithmic=True) for x in (rate, rate + draw.normal(-0.2, 0.1, n)))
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


def coverage(setting, n, trials=TRIALS):
    draw, covered = np.random.default_rng(n), []
    for _ in range(trials):
        before, after, units, truth = SETTINGS[setting](draw, n)
        if interval := compare(before, after, units):  # there is none if too few rows are rated on both sides
            covered.append(interval[0] <= truth <= interval[1])
    return np.mean(covered)


@pytest.mark.parametrize("n", [10, 30, 200])
@pytest.mark.parametrize("setting", SETTINGS)
def test_intervals_cover(setting, n):
    share = coverage(setting, n)
    assert share >= 0.95 - 3 * (0.95 * 0.05 / TRIALS) ** 0.5
    assert n < 200 or share < 0.98  # nor is it wider than it need be


def test_rows_that_all_pass_do_not_prove_that_nothing_changed():
    low, high, _ = compare(Scores.of(np.ones(29)), Scores.of(np.ones(29)), range(29))
    assert low == pytest.approx(-high)
    assert 0.05 < high < 0.15


def verdict(before, after, **options):
    measured = [
        {"eval": tables.Measured(range(len(before)), {"m": Scores.of(each, **options)}, {})} for each in (before, after)
    ]
    (record,) = tables.records("run", *measured)
    assert len(tables.cells(record)) == len(tables.HEADINGS)
    return record["verdict"]


def test_the_verdict_follows_the_interval_and_the_direction():
    rows, noise = np.random.default_rng(0).normal(size=(2, 50))
    assert verdict(rows, rows + 1 + noise) == "better"
    assert verdict(rows, rows - 1 + noise) == "worse"
    assert verdict(rows, rows + 1 + noise, lower_is_better=True) == "worse"
    assert verdict(rows, rows + noise - noise.mean() + 0.01) == "no clear difference"
    assert verdict([0, 0], [1, 1]) == verdict([0.0], [9.0]) == verdict([np.nan] * 3, [1, 2, 3]) == "no clear difference"


def test_holm_steps_down_until_a_test_fails():
    assert significant([0.04, 0.012, 0.016, 0.03]) == [False, True, True, False]


def test_one_table_in_twenty_of_a_model_that_has_not_changed_has_a_false_verdict():
    draw, wrong = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        sides = [{str(line): Scores.of(draw.normal(size=30)) for line in range(8)} for _ in range(2)]
        found = tables.records("run", *({"eval": tables.Measured(range(30), side, {})} for side in sides))
        wrong += any(record["verdict"] != "no clear difference" for record in found)
    assert wrong / TRIALS == pytest.approx(0.05, abs=0.017)


def test_the_same_gain_on_every_row_is_clear_however_the_rows_differ():
    rows = np.random.default_rng(0).normal(0, 100, 30)
    assert verdict(rows, rows + 5) == "better"


def test_large_figures_keep_the_digits_in_which_they_differ():
    assert [tables.number(x) for x in (1234.56, 1236.01, 2.5e9)] == ["1234.6", "1236.0", "2.5e+09"]
