import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.toys import assert_same_run
from tests.train.cases import for_release


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the script forks")
@pytest.mark.slow
@pytest.mark.parametrize(("kills", "cases"), [(8, ["ppo"]), *for_release((15, []))], ids=["ppo", "all"])
def test_a_few_random_kills(tmp_path, kills, cases):
    script = Path(__file__).parents[2] / "scripts/kill_test.py"
    with (log := tmp_path / "log").open("w") as file:
        done = subprocess.run([sys.executable, script, f"--kills={kills}", *cases], stdout=file, stderr=file)
    assert done.returncode == 0, log.read_text()
    assert f"\n{kills} kills" in "\n" + log.read_text()


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_stop_at_each_rename_loses_nothing(train, tmp_path, monkeypatch):
    """Random kills rarely land in a prune or between two renames, so here each such moment gets its turn."""
    settings = "train.steps=3", "checkpoint.every=1", "checkpoint.keep=1"
    straight, rename = train("ppo", *settings, out="straight"), Path.rename
    begun = train("ppo", "train.steps=1", out="begun").output_dir
    for nth in range(1, 99):
        shutil.copytree(begun, tmp_path / f"run{nth}")
        count = iter(range(1, 99))

        def dying(path, target, count=count, nth=nth):
            moved = rename(path, target)
            if next(count) == nth:
                raise Killed
            return moved

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying)
            try:
                train("ppo", *settings, out=f"run{nth}")
                break
            except Killed:
                pass
        assert_same_run(train("ppo", *settings, out=f"run{nth}"), straight)
        assert [path.name for path in (tmp_path / f"run{nth}/checkpoints").iterdir()] == ["step-000003"]
    assert nth == 9  # two saves, two prunes, and two renames for each of two final models
