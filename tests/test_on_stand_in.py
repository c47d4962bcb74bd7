"""Runs tests/cuda on the stand-in CUDA device, which takes over its process and so needs one of its own.

Each file is a piece for a worker to take. Keep a file's cases that are not marked `release` under
three minutes, so that CI's workers can share the pieces evenly.
"""

import subprocess
import sys

import pytest
import torch

from minirl.models.source import ModelSource
from tests.stand_in import build

FILES = sorted(path.relative_to(build.ROOT).as_posix() for path in build.ROOT.glob("tests/cuda/**/test_*.py"))
REASON = build.why_unavailable()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(REASON is not None, reason=REASON or "")]


def run(*arguments, statuses=(pytest.ExitCode.OK,), **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=build.ROOT, env=build.environment() | variables, capture_output=True, text=True)
    assert done.returncode in statuses, done.stdout[-20_000:] + done.stderr[-5000:]
    assert "skipped" not in done.stdout.splitlines()[-1]


@pytest.mark.parametrize("file", FILES)
def test_on_the_stand_in(file):
    run(file, "-m", "not release")


@pytest.mark.release
@pytest.mark.parametrize("file", FILES)
def test_the_release_cases_on_the_stand_in(file):
    statuses = pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED  # some files have none
    run(file, "-m", "release and not real_model", statuses=statuses)


def test_the_gpu_benchmark_rehearses(tmp_path):
    command = [sys.executable, "scripts/bench/gpu.py", "throughput", "throughput-peer", "--out", tmp_path]
    subprocess.run(command, cwd=build.ROOT, env=build.environment(), check=True)
    assert "sampling by CUDA graph with Triton kernels" in (tmp_path / "report.md").read_text()


@pytest.mark.release
@pytest.mark.real_model
def test_real_models_on_the_stand_in():
    for name in "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english":
        source = ModelSource(name, "model.name")  # fetched here, since the stand-in has no network
        source.tokenizer()
        source.weights("AutoModel", "auto", torch.device("cpu"))
    run("tests/cuda", "-m", "real_model", HF_HUB_OFFLINE="1")
