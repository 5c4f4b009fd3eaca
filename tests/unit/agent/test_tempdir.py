import socket
import stat
import tempfile

from rankcall.agent.tempdir import private_folder


def test_socket_fits_however_long_the_temporary_folder_is(tmp_path, monkeypatch):
    long = tmp_path / ("x" * 120)
    long.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with private_folder() as folder, socket.create_server(str(folder / "socket"), family=socket.AF_UNIX):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()


def test_host_with_no_usable_temporary_folder_still_gets_one(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null")
    with private_folder() as folder:
        assert folder.is_dir()
