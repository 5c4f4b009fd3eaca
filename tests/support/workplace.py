"""Fixtures for tests that read a launch command."""

import pytest

from rankcall.config.sources import hardware


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """An empty folder with a script, on a host whose /dev shows an NVIDIA driver."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.py").touch()
    (tmp_path / "root/dev").mkdir(parents=True)
    (tmp_path / "root/dev/nvidiactl").touch()
    monkeypatch.setattr(hardware, "ROOT", str(tmp_path / "root"))
    return tmp_path


@pytest.fixture
def no_gpu(workplace):
    (workplace / "root/dev/nvidiactl").unlink()
