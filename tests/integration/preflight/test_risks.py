"""Preflight's rules for one host, on a made-up NVML and /sys, and its comparisons between hosts."""

import ctypes.util
import ipaddress

import pytest

from rankcall.collect.gpu.pci import pci_facts
from rankcall.collect.gpu.query import query_gpus
from rankcall.collect.host.software import flags
from rankcall.collect.network.rdma import finds_libibverbs, port_status, rdma_ports
from rankcall.collect.node_history import NodeHistory
from rankcall.diagnose.host import checklist, gpus, risks
from rankcall.diagnose.host.consistency import Comparison, settings_to_compare
from rankcall.diagnose.host.env_typos import misspelt
from rankcall.diagnose.host.rdma import rdma
from rankcall.model.hosts import Limits, Lock, Space, Traits
from rankcall.model.request import Options, Request, Shape
from rankcall.model.setting import Setting

from support.fake_nvml import DRIVER_MISMATCH, EXCLUSIVE, GIB, MPS_SERVER, Card, bus_id, fake_nvml

MIB = 1 << 20


def codes(result):
    return [str(finding.code) for finding in result.findings]


def row(result):
    return checklist.rows({"check": {0: result}}, ["host"], ())[0].result


@pytest.mark.fires("shm-too-small", "disk-full", "memlock-too-low", "file-limit-too-low")
def test_tight_host_draws_warnings():
    assert "--shm-size" in risks.shared_memory(Space("/dev/shm", 64 * MIB, 64 * MIB)).findings[0].fix
    assert codes(risks.disks([Space("/work", GIB, GIB, out_of_inodes=True)])) == ["disk-full"]
    assert codes(risks.locked_memory(Limits(None, None, 64 << 10), uses_rdma=True)) == ["memlock-too-low"]
    assert codes(risks.open_files(Limits(1024, 1024, None), world=1024)) == ["file-limit-too-low"]


@pytest.mark.spares("shm-too-small", "disk-full", "memlock-too-low", "file-limit-too-low", "stale-state")
def test_ordinary_host_passes():
    results = [
        risks.shared_memory(Space("/dev/shm", GIB, GIB)),
        risks.disks([Space("/work", 1000 * GIB, 2 * GIB)]),
        risks.locked_memory(Limits(None, None, 64 << 10), uses_rdma=False),
        risks.open_files(Limits(1024, 1024, None), world=64),
        risks.stale_state([Lock("/nfs/cpu_adam/lock", age=30, shared=True)], []),
    ]
    assert [row(result) for result in results] == ["passed"] * 5


def test_what_cannot_be_read_is_not_checked(tmp_path):
    results = [risks.shared_memory(None), rdma(rdma_ports(tmp_path), {}, ""), on_gpus({}, 1, facts=False)]
    assert [row(result) for result in results] == ["not checked"] * 3


def on_gpus(environ, ranks, cuda="12.8", device="gpu", facts=True):
    request = Request(
        dialect="launch", shape=Shape(), options=Options(), program=None, python=Setting(""), device=device
    )
    return gpus.gpus(query_gpus(environ) if facts else None, request, ranks, environ, cuda)


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    made = [
        Card(),
        Card(used=GIB // 2, process=7),
        Card(used=60 * GIB, process=8),
        Card(mode=EXCLUSIVE, process=9),
    ]
    return fake_nvml(tmp_path_factory.mktemp("cards"), made)


@pytest.mark.fires("gpu-unavailable", "gpu-duplicate", "gpu-idle")
@pytest.mark.parametrize(
    ("visible", "ranks", "cuda", "code", "words", "result"),
    [
        ("", 2, "12.8", "gpu-unavailable", "no GPU is visible", "failed"),
        ("0", 2, "12.8", "gpu-unavailable", "2 ranks have only 1 GPU", "failed"),
        ("0,0", 2, "12.8", "gpu-duplicate", "twice", "failed"),
        ("0,2", 2, "12.8", "gpu-unavailable", "60 GiB of 80 GiB in use by process 8", "warning"),
        ("3", 1, "12.8", "gpu-unavailable", "held by process 9", "warning"),
        ("0", 1, "13.0", "gpu-unavailable", "up to 12.4", "warning"),
        ("0,2", 1, "12.8", "gpu-idle", "1 of 2", "passed"),
    ],
)
def test_gpus_that_do_not_fit(cards, visible, ranks, cuda, code, words, result):
    found = on_gpus({**cards, "CUDA_VISIBLE_DEVICES": visible}, ranks, cuda)
    assert (codes(found), row(found)) == ([code], result) and words in str(found.findings)


@pytest.mark.spares("gpu-unavailable", "gpu-duplicate", "gpu-idle")
def test_gpus_that_fit_and_gpus_that_are_hidden_on_purpose(cards):
    assert not on_gpus({**cards, "CUDA_VISIBLE_DEVICES": "1,0"}, 2).findings
    assert not on_gpus({**cards, "CUDA_VISIBLE_DEVICES": ""}, 2, device="any").findings
    assert not on_gpus(cards, 1, device="cpu").findings


@pytest.mark.spares("gpu-unavailable")
def test_gpu_that_is_shared_through_mps_is_not_taken(tmp_path):
    served = fake_nvml(tmp_path, [Card(mode=EXCLUSIVE, process=MPS_SERVER), Card(mode=EXCLUSIVE, process=9)])
    assert not on_gpus({**served, "CUDA_VISIBLE_DEVICES": "0"}, 1).findings
    in_a_container = {"CUDA_VISIBLE_DEVICES": "1", "CUDA_MPS_PIPE_DIRECTORY": "/mps"}
    assert not on_gpus({**served, **in_a_container}, 1).findings


@pytest.mark.spares("gpu-unavailable")
def test_ranks_may_share_a_gpu_where_nccl_is_told_to_allow_it(cards):
    assert not on_gpus({**cards, "CUDA_VISIBLE_DEVICES": "0", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}, 2).findings


@pytest.mark.parametrize(
    ("second_id", "shared"),
    [
        pytest.param("one", True, marks=pytest.mark.fires("gpu-duplicate")),
        pytest.param("other", False, marks=pytest.mark.spares("gpu-duplicate")),
    ],
)
def test_launchers_may_share_a_gpu_only_under_different_nccl_host_ids(bench, cards, second_id, shared):
    bench.script("")
    env = {**cards, "CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [bench.node(rank, env={**env, "NCCL_HOSTID": name}) for rank, name in enumerate(["one", second_id])]
    assert ["gpu-duplicate" in node.succeeds().codes for node in nodes] == [shared, shared]


def test_silent_driver_is_a_warning_and_no_pass(tmp_path):
    result = on_gpus(fake_nvml(tmp_path, 2, init_error=DRIVER_MISMATCH), 2)
    assert (codes(result), row(result)) == (["gpu-unavailable"], "not checked")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def pci(root, control, iommu="identity", readable=4096):
    configuration = bytearray(4096)
    configuration[0x100:0x104] = (0x148 << 20 | 0x10001).to_bytes(4, "little")  # Error reporting, and then ACS.
    configuration[0x148:0x150] = bytes([0x0D, 0, 1, 0, 0x5F, 0, control, 0])
    bridge = root / "devices/pci0000:00/0000:00:01.0"
    write(bridge / "config", bytes(configuration[:readable]))
    (root / "bus/pci/devices").mkdir(parents=True)
    for name in map(bus_id, (0, 1)):
        write(bridge / name / "iommu_group/type", iommu)
        (root / "bus/pci/devices" / name).symlink_to(bridge / name)
    return gpus.peer_to_peer(pci_facts([bus_id(0), bus_id(1)], str(root)))


@pytest.mark.fires("gpu-p2p-broken")
@pytest.mark.parametrize(("control", "iommu", "words"), [(0x1D, "identity", "0000:00:01.0"), (0, "DMA-FQ", "IOMMU")])
def test_acs_and_iommu_are_only_a_likely_note(tmp_path, control, iommu, words):
    [note] = pci(tmp_path, control, iommu).findings
    assert (note.severity.value, note.certainty.value) == ("note", "likely") and words in note.evidence[0]


@pytest.mark.spares("gpu-p2p-broken")
def test_acs_that_is_off_passes_and_acs_that_only_root_can_read_does_not(tmp_path):
    assert not (off := pci(tmp_path / "off", 0)).findings and row(off) == "passed"
    assert row(pci(tmp_path / "hidden", 0x1D, readable=64)) == "not checked"


def adapters(root, hidden=(), **kinds):
    """Each is "roce", "bare" (RoCE with no IP address), "down" or "ib". Those in `hidden` have no device file."""
    for number, (name, kind) in enumerate(kinds.items()):
        write(root / f"sys/class/infiniband_verbs/uverbs{number}/ibdev", name)
        if name not in hidden:
            write(root / f"dev/infiniband/uverbs{number}", "")
        port = root / "sys/class/infiniband" / name / "ports/1"
        write(port / "state", "1: DOWN" if kind == "down" else "4: ACTIVE")
        write(port / "link_layer", "InfiniBand" if kind == "ib" else "Ethernet")
        write(port / "rate", "200 Gb/sec (4X HDR)")
        own = "0000:0000:0000:0000:0000:ffff:c633:640a" if kind == "roce" else ipaddress.ip_address("::").exploded
        for index, gid in enumerate(["fe80:0000:0000:0000:0a00:27ff:fe00:0001"] * 2 + [own] * 2):
            write(port / f"gids/{index}", gid)
            write(port / f"gid_attrs/types/{index}", "RoCE v2" if index % 2 else "IB/RoCE v1")
            write(port / f"gid_attrs/ndevs/{index}", "bond0")
    return rdma_ports(str(root))


@pytest.mark.fires("rdma-fault")
@pytest.mark.parametrize(
    ("second", "settings", "nccl", "words"),
    [
        ("down", {}, "2.18.5", "cannot be routed"),
        ("down", {"NCCL_IB_GID_INDEX": "0"}, "2.27.3", "cannot be routed"),
        ("down", {"NCCL_IB_GID_INDEX": "7"}, "", "empty entry"),
        ("down", {"NCCL_IB_HCA": "mlx5_1"}, "", "selects no RDMA port"),
        ("down", {"NCCL_IB_HCA": "=mlx5_0,mlx5_1"}, "", "down or missing"),
        ("bare", {}, "2.27.3", "no IP address"),
    ],
)
def test_sixteen_ranks_is_told_the_usable_adapter_and_gid(tmp_path, second, settings, nccl, words):
    [warning] = rdma(adapters(tmp_path, mlx5_0="roce", mlx5_1=second), settings, nccl).findings
    assert words in warning.summary and warning.fix == "export NCCL_IB_HCA==mlx5_0:1 NCCL_IB_GID_INDEX=3"
    assert "usable GID index 3 (198.51.100.10 on bond0)" in warning.evidence[1]


@pytest.mark.spares("rdma-fault")
@pytest.mark.parametrize(
    ("kinds", "settings"),
    [
        (("roce", "down"), {}),
        (("roce", "down"), {"NCCL_IB_HCA": "mlx5", "NCCL_IB_GID_INDEX": "3"}),
        (("ib", "bare"), {"NCCL_IB_HCA": "^mlx5_1", "NCCL_IB_GID_INDEX": "3"}),
        (("down", "down"), {"NCCL_IB_DISABLE": "1"}),
    ],
)
def test_working_fabrics_pass(tmp_path, kinds, settings):
    assert not rdma(adapters(tmp_path, mlx5_0=kinds[0], mlx5_1=kinds[1]), settings, "2.27.3").findings


@pytest.mark.fires("rdma-fault")
@pytest.mark.parametrize(
    ("hidden", "has_verbs", "fix"), [(["mlx5_0"], True, "--device=/dev/infiniband"), ([], False, "rdma-core")]
)
def test_container_that_sees_adapters_and_cannot_open_them(tmp_path, hidden, has_verbs, fix):
    result = rdma(adapters(tmp_path, hidden, mlx5_0="ib"), {}, "2.27.3", has_verbs)
    assert row(result) == "warning" and [fix in finding.fix for finding in result.findings] == [True]


def test_libibverbs_is_found_where_nccl_would_find_it(tmp_path):
    write(tmp_path / "env/lib/libibverbs.so.1", "")
    (tmp_path / "env/bin").mkdir()
    assert finds_libibverbs({}, f"{tmp_path}/env/bin/python")
    assert finds_libibverbs({"LD_LIBRARY_PATH": f"/absent:{tmp_path}/env/lib"}, "/absent/python")
    assert finds_libibverbs({}, "/absent/python") == bool(ctypes.util.find_library("ibverbs"))


@pytest.mark.spares("rdma-fault")
def test_pod_that_was_given_only_some_adapters_passes(tmp_path):
    assert not rdma(adapters(tmp_path, ["mlx5_1"], mlx5_0="ib", mlx5_1="roce"), {}, "2.27.3").findings


def test_infiniband_beside_an_ethernet_port_passes_with_a_note(tmp_path):
    result = rdma(adapters(tmp_path, mlx5_0="ib", mlx5_1="roce"), {}, "2.27.3")
    assert row(result) == "passed" and [note.fix for note in result.findings] == ["export NCCL_IB_HCA==mlx5_0:1"]


def test_port_that_goes_down_or_counts_errors_during_the_job_is_an_event(tmp_path):
    [port] = adapters(tmp_path, mlx5_0="ib")
    folder, history = tmp_path / "sys/class/infiniband/mlx5_0/ports/1", NodeHistory("host", ())

    def events(now):
        history.add_port(*port_status(port, str(tmp_path)), now)
        return {(event.kind.value, event.detail, event.number, event.age) for event in history.view(now).events}

    write(folder / "counters/symbol_error", 70)
    write(folder / "counters/link_downed", 2)
    write(folder / "hw_counters/local_ack_timeout_err", "N/A (no PMA)")
    assert events(0) == events(10) == set()
    write(folder / "counters/symbol_error", 75)
    assert events(20) == {("port-errors", "symbol_error", 5, 0)}
    write(folder / "state", "1: DOWN")
    assert events(30) == {("port-errors", "symbol_error", 5, 10), ("port-down", "", 0, 0)}
    write(folder / "state", "4: ACTIVE")
    assert ("port-down", "", 0, 10) in events(40)
    write(folder / "counters/link_downed", 3)  # It went down and came up between two readings.
    assert ("port-down", "", 0, 0) in events(50)


@pytest.mark.fires("env-typo")
@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("NCC_DEBUG", "NCCL_DEBUG."),
        ("NCCL_DEUBG", "NCCL_DEBUG."),
        ("nccl_socket_ifname", "NCCL_SOCKET_IFNAME."),
        ("export NCCL_ALGO", "NCCL_ALGO."),
        ("CUDA_VISIBLE_DEVICE", "CUDA_VISIBLE_DEVICES."),
        ("NCCL_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT."),
        ("NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ASYNC_ERROR_HANDLING."),
        ("NCCL_TIMEOUT", "--collective_timeout"),
    ],
)
def test_variable_that_does_not_do_what_was_meant(name, fix):
    [warning] = misspelt([name, "PATH"]).findings
    assert name in warning.summary and fix in warning.fix


@pytest.mark.spares("env-typo")
def test_real_and_unknown_names_are_left_alone():
    names = "NCCL_IB_TIMEOUT NCCL_VERSION NCCL_MY_OWN RCCL_DEBUG CCL_ALGO MKL_NUM_THREADS HIP_VISIBLE_DEVICES MY_DEBUG"
    assert not misspelt([*names.split(), "PYTORCH_HIP_ALLOC_CONF", "_CUDA_VISIBLE_DEVICES"]).findings


def compared(*traits, hosts="abc"):
    comparison = Comparison(dict(enumerate(traits)), hosts, {})
    found = checklist.findings(comparison.results(), hosts) + [each for _, each, _ in comparison.shared_hardware()]
    return {str(finding.code): list(finding.nodes) for finding in found}


@pytest.mark.spares("version-mismatch", "code-mismatch", "env-mismatch", "gpu-duplicate")
def test_nodes_may_differ_in_what_is_their_own():
    def node(n, **settings):
        arguments = flags(["--node_rank", str(n), f"--api_key=secret-{n}", *(["--lr=1"], ["--lr", "1"])[n]], {})
        versions, settings = {"Python": f"3.11.{n}"}, settings_to_compare(settings)
        return Traits(versions=versions, program="same", arguments=arguments, settings=settings, gpus=[f"GPU-{n}"])

    assert not compared(node(0, NCCL_IB_DISABLE="0", NCCL_DEBUG="INFO"), node(1, NCCL_SOCKET_IFNAME="eth1"), hosts="aa")


def test_odd_node_is_blamed_and_of_two_both_are():
    usual, odd = Traits(program="one", fabric=["InfiniBand"]), Traits(program="other", fabric=[])
    assert compared(usual, odd, usual) == {"code-mismatch": ["b"], "rdma-fault": ["b"]}
    assert compared(usual, odd)["code-mismatch"] == ["a", "b"]
    assert compared(Traits(gpus=["GPU-0"]), Traits(gpus=["GPU-0"]), hosts="aa") == {"gpu-duplicate": ["a"]}
