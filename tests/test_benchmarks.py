"""The benchmarks reach into minirl, so they are run here on a toy model to keep them in step with it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent.parent / "scripts/bench"


@pytest.mark.parametrize(
    ("changes", "paths"),
    [
        ({"without": ["packing", "head", "kernels"]}, ["padded batches", "uncompiled layers", "its own logits"]),
        ({"kind": "sample", "cache": False}, ["packed rows", "sampling without a cache"]),
    ],
)
@pytest.mark.slow
def test_a_measurement_switches_off_what_it_says(toy, tmp_path, changes, paths):
    job = {
        "side": "ours",
        "kind": "grpo",
        "device": "cpu",
        "model": str(toy / "model"),
        "rows": str(toy / "pairs.jsonl"),
    }
    job |= {"seed": 0, "steps": 1, "batch": 2, "group": 2, "new": 4, "max_length": 64, "temperature": 1, "stop": None}
    (tmp_path / "job.json").write_text(json.dumps(job | {"even": True, "without": [], "overrides": []} | changes))
    subprocess.run([sys.executable, SCRIPTS / "measure.py", tmp_path / "job.json"], check=True)
    assert json.loads((tmp_path / "job.out").read_text())["paths"]["policy"][: len(paths)] == paths
