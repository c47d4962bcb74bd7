import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

OLD_TRL = Path(sys.prefix) / "old-trl"


@pytest.mark.slow
def test_ppo_and_bco_against_the_last_trl_that_has_them():
    assert OLD_TRL.is_dir(), "scripts/setup dev installs it"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent / "old_trl"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLD_TRL)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 6  # four of BCO and two of PPO
