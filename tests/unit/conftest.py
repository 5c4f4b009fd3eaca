"""Unit tests start no process, which is what keeps them fast. A test that needs one belongs in tests/integration."""

import sys

import pytest

STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec"}
started = []


def note_start(event, arguments):
    if event in STARTS:
        started.append(f"{event}{arguments[:2]}")


sys.addaudithook(note_start)


@pytest.fixture(autouse=True)
def no_process():
    started.clear()
    yield
    assert not started, "move this test to tests/integration"
