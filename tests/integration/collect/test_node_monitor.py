"""The watch on a node's GPUs, through the real NVML bindings on a made-up driver."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from rankcall.agent import node_monitor
from rankcall.agent.node_monitor import NodeMonitor
from rankcall.collect.gpu import kernel_log
from rankcall.model.ranks import RankView
from rankcall.wire.background import Tasks

from support.fake_nvml import GIB, Card, change, fake_nvml


def plan_of(nodes):
    return SimpleNamespace(members=[SimpleNamespace(host=f"gpu-{node}") for node in range(nodes)])


def watch(environ, story):
    """Runs `story(until, warnings)` under a monitor. `until` gives the first view that meets a condition."""

    async def run():
        tasks, warnings = Tasks(), []
        monitor = NodeMonitor(plan_of(1), 0, {**os.environ, **environ}, tasks, warnings.append)

        async def until(condition):
            while not ((view := await monitor.view()) and condition(view)):
                await asyncio.sleep(0.02)
            return view

        monitor.start()
        try:
            await asyncio.wait_for(story(until, warnings), 120)
        finally:
            await tasks.close()

    asyncio.run(run())
    assert not [child for child in psutil.Process().children() if "nvml_status.py" in " ".join(child.cmdline())]


def happened(view):
    return {(event.kind.value, event.gpu, event.number) for event in view.events}


def test_each_fault_is_seen_and_what_was_there_before_the_job_is_not(tmp_path, monkeypatch):
    driver = fake_nvml(tmp_path, [Card(used=GIB, process=7), Card(process=8), Card(process=9)])
    change(driver, 0, ecc=3, remap_pending=1, nvlinks_down=0b1000, utilization=97, throttle=0x45)
    monkeypatch.setattr(kernel_log, "KMSG", log := tmp_path / "kmsg")
    log.write_text("4,1,5,-;NVRM: Xid (PCI:0000:10:00): 79, pid=1, GPU has fallen off the bus.\n")

    async def story(until, warnings):
        first = await until(lambda view: view.gpus)
        gpu = first.gpus[0]
        assert (gpu.utilization, gpu.memory_used, gpu.temperature) == (97, GIB, 40)
        assert gpu.throttled == ["power cap", "temperature"]
        assert [gpu.visible for gpu in first.gpus] == [True, True, False]
        assert not (await until(lambda view: True)).events

        change(driver, 0, ecc=4, remap_failed=1, nvlinks_down=0b1010)
        change(driver, 1, lost=1)
        change(driver, 2, ecc=1)
        with log.open("a") as file:
            file.write("4,2,9,-;NVRM: Xid (PCI:0000:11:00): 79, pid='<unknown>', GPU has fallen off the bus.\n")
            file.write("4,3,9,-;NVRM: Xid (PCI:0000:99:00): 48, pid=5, on a GPU of another container\n")
        expected = {("ecc", 0, 0), ("row-remap-failed", 0, 0), ("nvlink-down", 0, 1), ("ecc", 2, 0)}
        expected |= {("gpu-lost", 1, 0), ("xid", 1, 79)}
        last = await until(lambda view: len(view.events) >= len(expected))
        assert happened(last) == expected
        assert (last.gpus[1].name, last.gpus[1].pids) == ("Made-up GPU", [8])
        assert {warning.summary[:5] for warning in warnings} == {"GPU 0", "GPU 1"}

    watch({**driver, "CUDA_VISIBLE_DEVICES": "0,1"}, story)


def test_driver_that_hangs_holds_up_no_snapshot_and_may_come_back(tmp_path, monkeypatch):
    driver = fake_nvml(tmp_path, 1)
    monkeypatch.setattr(node_monitor, "SILENT_AFTER", 1)

    async def story(until, warnings):
        await until(lambda view: view.gpus)
        change(driver, 0, hangs=1)
        assert (await until(lambda view: view.driver_silent)).gpus
        change(driver, 0, utilization=50, hangs=0)
        await until(lambda view: view.gpus[0].utilization == 50 and not view.driver_silent)
        change(driver, 0, hangs=1)  # The child must be ended all the same.
        await until(lambda view: view.driver_silent)
        assert not warnings

    watch(driver, story)


def test_stalled_job_asks_ras_twice_however_many_nodes_and_snapshots_it_has():
    asked = []

    async def answer(reader, writer):
        asked.append(await reader.read(100))
        writer.write(b"\nErrors\n======\n\nDEAD\n  1 job process is considered dead\n")
        writer.close()

    def ranks(still, backend="nccl"):
        return [RankView(rank=0, host="", pid=os.getpid(), backends=[backend], still=still)]

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            environ, tasks = {"NCCL_RAS_ADDR": f"localhost:{server.sockets[0].getsockname()[1]}"}, Tasks()
            monitors = [NodeMonitor(plan_of(8), node, environ, tasks, print) for node in range(8)]
            for views in [ranks(0), ranks(9, "gloo"), ranks(4), ranks(5), ranks(6)]:
                for monitor in monitors:
                    monitor.hear(views)
            while not (await monitors[0].view() and await monitors[7].view()):
                await asyncio.sleep(0.02)
            assert (await monitors[0].view()).ras == ["DEAD: 1 job process is considered dead"]
            assert len(asked) == 2 and not await monitors[3].view()
            monitors[0].hear(ranks(0))
            assert not await monitors[0].view()

    asyncio.run(asyncio.wait_for(run(), 120))


@pytest.mark.gpu
@pytest.mark.spares("gpu-fault")
def test_real_driver_gives_a_busy_gpus_figures_and_no_fault(record_property):
    busy = "import time, torch\nwhile True: torch.ones(2**26, device='cuda').sum().item(); time.sleep(0.01)"

    async def story(until, warnings):
        view = await until(lambda view: any(gpu.utilization for gpu in view.gpus))
        gpu = next(gpu for gpu in view.gpus if gpu.utilization)
        record_property("result", f"{gpu}; events: {view.events}")
        assert 0 < gpu.memory_used < gpu.memory_total and 0 < gpu.temperature < 110 and gpu.bus_id
        assert not warnings

    with subprocess.Popen([sys.executable, "-c", busy]) as process:
        try:
            watch({}, story)
        finally:
            process.kill()
