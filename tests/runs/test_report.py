"""report.html, and the health checks whose warnings it shows."""

import json
import statistics
from html.parser import HTMLParser

import pytest

from minirl.cli import main
from minirl.runs.health import Health
from minirl.runs.report import downsample
from tests import toys


class Page(HTMLParser):
    """The tags and the text of an HTML file, as a browser reads them."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.with_report
def test_a_run_ends_with_an_offline_page_in_which_text_stays_text(train, tmp_path):
    markup = '<script src="x"></script> {{ 1 + 1 }} $\\frac$'
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": markup}])
    always_cut = "train.steps=6", "rollout.stop_token_ids=[]"
    run = train("ppo", f"data.path={rows}", "eval.samples=1", *always_cut)

    page = Page(run.output_dir / "report.html")
    assert markup in page.text
    assert "are cut off" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    images = {image["alt"]: image["src"] for tag, image in page.tags if tag == "img"}
    assert {"reward", "reward against kl", "where the time went", "grad_norm"} <= set(images)
    assert all(source.startswith("data:") for source in images.values())


@pytest.mark.with_report
def test_several_runs_are_overlaid_with_their_differences(train, tmp_path):
    with toys.without_report():
        one = train("sft", "optimizer.lr=0.25", out="a").output_dir
        other = train("sft", "optimizer.lr=0.125", out="b").output_dir
    with (other / "metrics.jsonl").open("a") as log:  # a NaN, and a line that a kill cut short
        log.write(json.dumps({"step": 3, "loss": None}) + '\n{"step": 4, "lo')

    out = tmp_path / "new/both.html"
    assert main(["report", str(one), str(other), "--out", str(out)]) == 0
    differences = Page(out).text.partition("How the configs differ")[2].partition("Curves")[0]
    assert "".join(differences.split()) == "Keyaboptimizer.lr0.250.125"
    assert main(["report", str(tmp_path)]) == 2


def test_a_long_curve_is_averaged_but_keeps_its_true_ends():
    steps, losses = downsample([(step, 1 / step) for step in range(1, 2001)])
    assert len(steps) < 600
    assert (steps[0], losses[0]) == (1, 1)
    assert (steps[-1], losses[-1]) == (2000, 1 / 2000)


# Lines of metrics from healthy runs.
ONLINE = {
    "kl": 3.0,
    "completion_length": 10,
    "entropy": 2.0,
    "cut_fraction": 0.1,
    "equal_group_fraction": 0.3,
    "sampler_gap": 0.03,
    "episodes/errors": 0.1,
    "episodes/timeouts": 0,
}
OFFLINE = {
    "loss": 0.6,
    "logps/chosen": -105,
    "reference_logps/chosen": -100,
    "rewards/rejected": -4,
    "eval/loss": 0.6,
    "eval/loss_stderr": 0.02,
}
REWARDED = {"reward": 1.0, "eval/reward": 1.0, "eval/reward_stderr": 0.05}
DISTILLED = REWARDED | OFFLINE | {"eval/teacher_kl": 1}
OVERFITTED = {"loss": 0.2, "eval/loss": 0.8}


def warnings(lines):
    health = Health()
    given = []
    for step, line in enumerate(lines):
        given += health.observe({"step": step} | line)
    return given + health.conclude()


@pytest.mark.parametrize(
    ("healthy", "change", "words"),
    [
        (ONLINE, {"kl": 30.0}, "raise kl_coef"),
        (ONLINE, {"entropy": 0.1}, "entropy has collapsed"),
        (ONLINE, {"cut_fraction": 0.9}, "rollout.max_new_tokens"),
        (ONLINE, {"sampler_gap": 0.3}, "nats a token from training's"),
        (ONLINE, {"episodes/errors": 0.9}, "or the agent fail"),
        (ONLINE, {"equal_group_fraction": 1.0}, "Raise group_size"),
        (OFFLINE, {"logps/chosen": -170}, "add an SFT term"),
        (OFFLINE, OVERFITTED, "evaluation is getting worse"),
        (REWARDED, {"reward": 2.0, "eval/reward": 0.5}, "evaluation is getting worse"),
        (DISTILLED, OVERFITTED, "evaluation is getting worse"),
    ],
)
def test_each_warning_comes_once_and_not_for_one_odd_step(healthy, change, words):
    assert warnings([healthy] * 10 + [healthy | change] + [healthy] * 10) == []
    (warning,) = warnings([healthy] * 10 + [healthy | change] * 10)
    assert words in warning


def test_a_metric_that_never_had_a_value_raises_no_warning():
    assert warnings([dict.fromkeys([*ONLINE, *DISTILLED, "reward_varies/low"])] * 2) == []


def test_an_evaluation_that_is_worse_only_within_its_noise_raises_no_warning():
    noisy = OFFLINE | {"eval/loss_stderr": 0.1}
    assert warnings([noisy] * 10 + [noisy | OVERFITTED] * 10) == []


def test_an_evaluations_noise_is_the_standard_error_over_its_rows(train, tmp_path):
    def evaluated(name, rows):
        path = toys.write_rows(tmp_path / f"{name}.jsonl", rows)
        run = train("reward", f"data.eval_path={path}", "train.steps=1", out=name)
        return toys.lines(run, evaluations=True)[-1]

    rows = toys.pairs(3)
    losses = [evaluated(f"row{index}", [row])["eval/loss"] for index, row in enumerate(rows)]
    expected = statistics.stdev(losses) / len(rows) ** 0.5
    assert evaluated("all", rows)["eval/loss_stderr"] == pytest.approx(expected, rel=1e-3)
