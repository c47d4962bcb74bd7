"""What it takes for runs to agree in half precision."""

import torch

from minirl.runs.store import load_job
from tests import stand_in, toys

# A token's log-prob is off by a few hundredths in bf16, and these are means of such numbers or of functions of them.
_COMPARED = "loss", "entropy", "logps/chosen", "logps/rejected"


def assert_agrees(half, exact):
    """Online runs need the `same_rollouts` fixture."""
    ours = toys.lines(half)
    theirs = toys.lines(exact)
    temperature = load_job(exact.output_dir).config.rollout.temperature
    assert len(ours) == len(theirs) > 0
    for line, expected in zip(ours, theirs, strict=True):
        assert "skipped" not in line
        assert line.get("sampler_gap", 0) < 0.05
        # There the samples are the other run's, so the gap is the error of half precision, divided by the temperature.
        assert expected.get("sampler_gap", 0) * temperature < 0.05
        names = [name for name in _COMPARED if name in expected]
        torch.testing.assert_close({k: line[k] for k in names}, {k: expected[k] for k in names}, rtol=0.05, atol=0.02)
        torch.testing.assert_close(line["grad_norm"], expected["grad_norm"], rtol=0.1, atol=0)


def assert_resumed(resumed, straight):
    """A card's backward kernels add in no fixed order, so there even two undisturbed runs differ in the last bits."""
    (toys.assert_same_run if stand_in.ACTIVE else assert_agrees)(resumed, straight)
