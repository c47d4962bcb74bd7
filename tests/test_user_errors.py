"""An error in the user's code names the user's own line, wherever that code lies."""

import sys
import sysconfig

import pytest

from minirl.plugins import describe


@pytest.mark.parametrize(
    "folder",
    [f"{sys.prefix}-project", f"{sys.base_prefix}/src/app", f"{sysconfig.get_path('purelib')}-project"],
    ids=["named like the environment", "under Python's prefix", "named like its packages"],
)
@pytest.mark.parametrize("call", ["json.loads('{')", "yaml.safe_load('{')"], ids=["standard", "installed"])
def test_the_users_line_is_named_and_not_a_librarys(folder, call):
    with pytest.raises(Exception, match=r"[Ee]xpect") as raised:
        exec(compile(f"import json, yaml\n{call}", f"{folder}/reward.py", "exec"), {})
    error = raised.value.with_traceback(raised.tb.tb_next)  # without this test's own frame
    assert describe(error).endswith(f"({folder}/reward.py, line 2)")
