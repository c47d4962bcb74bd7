import json
import statistics
from html.parser import HTMLParser

import pytest

from minirl.cli import main
from minirl.runs.health import Health
from minirl.runs.report import downsample
from tests import toys


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.with_report
def test_a_run_ends_with_an_offline_page_in_which_text_stays_text(train, tmp_path):
    nasty = '<script src="x"></script> {{ 1 + 1 }} $\\frac$'
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": nasty}])
    run = train("ppo", f"data.path={rows}", "eval.samples=1", "train.steps=6", "rollout.stop_token_ids=[]")
    page = Page(run.output_dir / "report.html")
    assert nasty in page.text
    assert "are cut off" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    images = {attributes["alt"]: attributes["src"] for tag, attributes in page.tags if tag == "img"}
    assert {"reward", "reward against kl", "where the time went", "grad_norm"} <= set(images)
    assert all(source.startswith("data:") for source in images.values())


@pytest.mark.with_report
def test_several_runs_are_overlaid_with_their_differences(train, tmp_path):
    runs = [str(train("sft", f"optimizer.lr={lr}", out=name).output_dir) for name, lr in (("a", 0.25), ("b", 0.125))]
    with (tmp_path / "b/metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 3, "loss": None}) + '\n{"step": 4, "lo')
    assert main(["report", *runs, "--out", str(tmp_path / "new/both.html")]) == 0
    differences = Page(tmp_path / "new/both.html").text.partition("How the configs differ")[2].partition("Curves")[0]
    assert "".join(differences.split()) == "Keyaboptimizer.lr0.250.125"
    assert main(["report", str(tmp_path)]) == 2


ONLINE = {"kl": 3.0, "completion_length": 10, "entropy": 2.0, "cut_fraction": 0.1, "equal_group_fraction": 0.3}
OFFLINE = {"loss": 0.6, "logps/chosen": -105, "reference_logps/chosen": -100, "rewards/rejected": -4, "eval/loss": 0.6}
OFFLINE |= {"eval/loss_stderr": 0.02}
REWARDED = {"reward": 1.0, "eval/reward": 1.0, "eval/reward_stderr": 0.05}


@pytest.mark.parametrize(
    ("healthy", "change", "words"),
    [
        (ONLINE, {"kl": 30.0}, "raise kl_coef"),
        (ONLINE, {"entropy": 0.1}, "entropy has collapsed"),
        (ONLINE, {"cut_fraction": 0.9}, "rollout.max_new_tokens"),
        (ONLINE | {"sampler_gap": 0.03}, {"sampler_gap": 0.3}, "nats a token from training's"),
        (ONLINE | {"episodes/errors": 0.1, "episodes/timeouts": 0}, {"episodes/errors": 0.9}, "environment fail"),
        (ONLINE, {"equal_group_fraction": 1.0}, "Raise group_size"),
        (OFFLINE, {"logps/chosen": -170}, "add an SFT term"),
        (OFFLINE, {"loss": 0.2, "eval/loss": 0.8}, "evaluation is getting worse"),
        (REWARDED, {"reward": 2.0, "eval/reward": 0.5}, "evaluation is getting worse"),
        (REWARDED | OFFLINE | {"eval/teacher_kl": 1}, {"loss": 0.2, "eval/loss": 0.8}, "evaluation is getting worse"),
    ],
)
def test_each_warning_comes_once_and_not_for_one_odd_step(healthy, change, words):
    def warnings(lines):
        health = Health()
        return [text for step, line in enumerate(lines) for text in health.observe({"step": step} | line)]

    assert warnings([healthy] * 10 + [healthy | change] + [healthy] * 10) == []
    (warning,) = warnings([healthy] * 10 + [healthy | change] * 10)
    assert words in warning


def test_an_evaluation_that_is_worse_only_within_its_noise_raises_no_warning():
    health, noisy = Health(), OFFLINE | {"eval/loss_stderr": 0.1}
    lines = [noisy] * 10 + [noisy | {"loss": 0.2, "eval/loss": 0.8}] * 10
    assert [text for step, line in enumerate(lines) for text in health.observe({"step": step} | line)] == []


def test_an_evaluations_noise_is_the_standard_error_over_its_rows(train, tmp_path):
    rows = toys.pairs(4)

    def evaluated(name, rows):
        path = toys.write_rows(tmp_path / f"{name}.jsonl", rows)
        return toys.lines(train("reward", f"data.eval_path={path}", out=name), evaluations=True)[-1]

    each = [evaluated(f"row{place}", [row])["eval/loss"] for place, row in enumerate(rows)]
    assert evaluated("all", rows)["eval/loss_stderr"] == pytest.approx(statistics.stdev(each) / 2, rel=1e-3)


def test_a_long_curve_is_averaged_but_keeps_its_true_ends():
    steps, losses = downsample([(step, 1 / step) for step in range(1, 2001)])
    assert len(steps) < 600
    assert (steps[0], losses[0], steps[-1], losses[-1]) == (1, 1, 2000, 1 / 2000)
