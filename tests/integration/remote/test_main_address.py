import pytest

from rankcall.remote.ssh.start import main_address


@pytest.mark.parametrize(
    ("connections", "address"),
    [
        (["198.51.100.9 1 198.51.100.10 22", "198.51.100.9 1 198.51.100.11 22"], "198.51.100.10"),
        (["::1 1 ::1 22", "198.51.100.10 1 198.51.100.11 22"], "198.51.100.10"),
        (["127.0.0.1 1 127.0.1.1 22"], "127.0.1.1"),
    ],
    ids=["from outside", "first host is localhost", "all on this host"],
)
def test_the_main_address_is_one_that_the_other_hosts_can_dial(connections, address):
    assert main_address(connections).value == address


def test_without_ssh_connection_there_is_no_guess():
    assert main_address(["", ""]) is None
