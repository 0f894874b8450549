import json
import subprocess
import sys


def test_a_pull_obeys_the_jobs_network_rule(tmp_path, pytestconfig):
    command = ["unshare", "--net", sys.executable, "-m", "tests.images.guard_probe", tmp_path]
    guarded, control = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))
    assert len(guarded) == 9
    assert guarded == {name: [False, "ImageError"] for name in guarded}
    # With every address allowed, each listener is reached, and only the rules on scheme and port remain.
    assert {name for name in guarded if not control[name][0]} == {"plain http", "mail port"}
