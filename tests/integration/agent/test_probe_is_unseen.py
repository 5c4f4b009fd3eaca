"""The script sees the environment and the built-ins that it would have had, and its children are still watched."""

import json
import os
import subprocess
import sys

import pytest

STARTS = {
    "inherits": "subprocess.run(CHILD)",
    "is given a copy": "subprocess.run(CHILD, env=dict(os.environ))",
    "is spawned": "os.waitpid(os.posix_spawn(CHILD[0], CHILD, os.environ), 0)",
    "is behind a shell": "os.system(shlex.join(CHILD))",
    "replaces it": "os.execve(CHILD[0], CHILD, os.environ)",
}
SCRIPT = """
import os, pickle, shlex, subprocess, sys, faulthandler
from sys import exit as before
CHILD = [sys.executable, "-c", "import json, os, sys; print(json.dumps([os.environ.get('PYTHONPATH'), '_rankcall_probe' in sys.modules]))"]
class Holder:
    leave, enable = sys.exit, faulthandler.enable
assert Holder().leave is before and Holder().enable is faulthandler.enable
assert all(pickle.loads(pickle.dumps(each)) is each for each in (before, faulthandler.enable, os.putenv))
for value in ["as it was", "/set/by/the/script", None]:
    if value != "as it was":
        os.environ.update(PYTHONPATH=value) if value else os.environ.pop("PYTHONPATH")
    for start in {starts}:
        if not os.fork():
            exec(start)
            os._exit(0)
        os.wait()
"""  # noqa: E501


@pytest.mark.parametrize("path", [None, "", "/one:/two"])
def test_children_get_the_scripts_pythonpath_and_the_probe(tmp_path, path):
    (tmp_path / "job.py").write_text(SCRIPT.format(starts=list(STARTS.values())))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {} if path is None else {"PYTHONPATH": path}
    command = ["rankcall", "torchrun", "--python", sys.executable, "job.py"]
    printed = subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    expected = [[value, True] for value in (path, "/set/by/the/script", None) for _ in STARTS]
    assert list(map(json.loads, printed.splitlines())) == expected
