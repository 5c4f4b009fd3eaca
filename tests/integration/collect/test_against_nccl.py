"""Our rules beside the real libnccl from NVIDIA's wheel, which chooses an interface without a GPU."""

import re
import sys
from pathlib import Path

import pytest

from rankcall.diagnose.host.env_typos import COMMON, RETIRED, UNREAD, misspelt

LIBRARY = next((path for folder in sys.path for path in Path(folder).glob("nvidia/nccl/lib/libnccl.so.2")), None)
pytestmark = pytest.mark.skipif(LIBRARY is None, reason="needs the nvidia-nccl-cu12 wheel")

# NCCL chooses once in a process, so each case gets a child.
BOTH = """
import ctypes, os, sys
from rankcall.collect.network import interfaces, rdma
library = ctypes.CDLL(sys.argv[1])
for case in sys.argv[2:]:
    if child := os.fork():
        os.waitpid(child, 0)
        continue
    os.environ.update(entry.split("=", 1) for entry in case.split())
    advert = interfaces.nccl_advert(interfaces.endpoints(), os.environ, rdma.nccl_settings(os.environ))
    print("case", case, "ours", *(f"{e.interface}:{e.address}" for e in advert.chosen), flush=True)
    library.ncclGetUniqueId(ctypes.create_string_buffer(128))
    ctypes.CDLL(None).fflush(None)
    os._exit(0)
"""
NAMES = ["eth", "eth1", "=eth1", "=eth", "eth10,eth0", "^docker0", "^lo,eth", "^=lo,eth0", "dead", "six", "e", "none"]
CASES = ["", *(f"NCCL_SOCKET_IFNAME={name}" for name in NAMES), "NCCL_CONF_FILE=conf"]
CASES += ["NCCL_CONF_FILE=conf NCCL_SOCKET_IFNAME=lo", "NCCL_SOCKET_FAMILY=AF_INET6 NCCL_SOCKET_IFNAME=six,eth1"]
CASES += ["NCCL_COMM_ID=203.0.113.35:1"]


@pytest.mark.netns
@pytest.mark.parametrize("extra", ["br-1", "ib0"])
def test_we_choose_the_interface_that_nccl_does(hosts, extra):
    [host] = hosts(1).hosts
    for number, name in enumerate(["docker0", "six", "eth10", "eth1", "dead", extra]):
        host.ip(f"link add {name} type veth peer name peer{number}")
        host.ip(f"link set peer{number} addrgenmode none")
        host.ip(f"link set {name} addrgenmode none")
        address = "2001:db8::1/64" if name == "six" else f"203.0.113.{16 * number + 1}/28"
        host.ip(f"address add {address} dev {name}" + " nodad" * (name == "six"))
        host.ip(f"link set {name} up")
        host.ip(f"link set peer{number} {'down' if name == 'dead' else 'up'}")
    (host.home / "conf").write_text("# NCCL_SOCKET_IFNAME=lo\nNCCL_SOCKET_IFNAME=docker\nNCCL_SOCKET_IFNAME=eth\n")
    command = [sys.executable, "-c", "import time; time.sleep(1.5)\n" + BOTH, str(LIBRARY), *CASES]  # Carriers lag.
    assert host.start(command, "both.log", {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL"}).wait(200) == 0
    reports = re.split(r"^case ", (host.home / "both.log").read_text(), flags=re.MULTILINE)[1:]
    assert len(reports) == len(CASES)
    for report in reports:
        theirs = re.search(r"Bootstrap ?: Using ([^<%]+)", report)
        assert theirs or "no socket interface found" in report, report
        assert report.partition("\n")[0].partition("ours")[2].strip() == (theirs[1] if theirs else ""), report


def test_no_variable_that_nccl_reads_is_called_a_typo():
    real = {name.decode() for name in re.findall(rb"NCCL_[A-Z0-9_]+(?=\0)", LIBRARY.read_bytes())}
    assert {name for name in COMMON if name.startswith("NCCL_")} <= real
    assert not real & {*UNREAD, *RETIRED}
    assert [name for name in sorted(real) if misspelt([name]).findings] == []
