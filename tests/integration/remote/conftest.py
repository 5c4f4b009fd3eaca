import pytest

from support.servers import Site


@pytest.fixture
def site(hosts, tmp_path):
    """`site(n)` builds n hosts with ssh keys, and starts sshd on those listed in `sshd`: by default, on all."""

    def build(size, sshd=None):
        built = Site(hosts(size), tmp_path)
        built.set_up_ssh()
        for node in range(size) if sshd is None else sshd:
            built.start_sshd(node)
        return built

    return build
