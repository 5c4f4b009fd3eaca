import gzip
import json
import socket
import subprocess
import sys
import tarfile

from gpu import archive
from support import ROOT

SUMMARY = ROOT / "tests" / "gpu_summary.py"
# Outside the repository, where no conftest skips them.
TESTS = """
import os, socket, pytest
pytestmark = pytest.mark.gpu
def test_passes(record_property): record_property("result", "named after 1.5 s")
def test_skips(): pytest.skip("needs fp8")
def test_fails():
    raise RuntimeError("{HF_TOKEN} {} {HOME} {WHERE}".format(socket.gethostname(), **os.environ))
"""


def summarise(folder, *arguments):
    (folder / "test_some.py").write_text(TESTS)
    env = {
        "HF_TOKEN": "planted-value",
        "WHERE": "198.51.100.7:80 2001:db8::7 c10d::ProcessGroup 2.27.5",
        "HOME": "/home/ada",
    }
    command = [sys.executable, SUMMARY, "--files", folder / "test_some.py", "--at-once", "1", *arguments]
    return subprocess.run(command, env={**env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, capture_output=True, text=True)


def test_summary_tells_each_outcome_and_nothing_private(tmp_path):
    done = summarise(tmp_path)
    assert done.returncode == 1
    assert done.stdout.startswith("# GPU tests: 1 passed, 1 failed, 1 skipped")
    assert "(needs fp8)" in done.stdout and "(named after 1.5 s)" in done.stdout and "torch" in done.stdout
    assert "RuntimeError: <redacted> <host> ~ <address>:80 <address> c10d::ProcessGroup 2.27.5" in done.stdout
    assert "planted-value" not in done.stdout and socket.gethostname() not in done.stdout.split()


def test_machine_on_which_every_test_skips_has_not_passed(tmp_path):
    assert summarise(tmp_path, "-k", "skips").returncode == 1


def test_recordings_hold_no_path_or_name_of_the_machine(tmp_path):
    host = socket.gethostname()
    (node := tmp_path / "kept/ddp/nodes" / f"{host}-node0").mkdir(parents=True)
    told = json.dumps({"host": host, "file": f"{ROOT}/tests/gpu/jobs/faulty.py"})
    (node / "scene.json").write_text(told)
    (node / "events.gz").write_bytes(gzip.compress(told.encode())[:-8])  # As a killed launcher leaves it.
    assert archive.pack(tmp_path / "kept", tmp_path / "all.tar.xz") == []
    with tarfile.open(tmp_path / "all.tar.xz") as packed:
        plain = packed.extractfile("ddp/nodes/gpu-host-node0/scene.json").read()
        assert gzip.decompress(packed.extractfile("ddp/nodes/gpu-host-node0/events.gz").read()) == plain
    assert json.loads(plain) == {"host": "gpu-host", "file": "/job/faulty.py"}
