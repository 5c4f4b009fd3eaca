"""The hub and the probe on real processes that never need torch."""

import asyncio
import glob
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from unittest import mock

import msgspec
import pytest

from rankcall.agent.monitor.hub import ProbeHub
from rankcall.model.failures import Ending
from rankcall.model.request import Options

from support.hangs.rig import Listener, ending_of

OLDEST = glob.glob(os.path.expanduser("~/.pyenv/versions/3.8.*/bin/python"))[:1]
NEWEST = glob.glob(os.path.expanduser("~/.pyenv/versions/3.13.*/bin/python"))[:1]
# Enough of torch for the probe to see it imported.
TORCH = "class distributed:\n    is_available = staticmethod(lambda: False)\n"


class Node:
    def __init__(self, hub, folder):
        self.hub, self.folder, self.listener, self.processes = hub, folder, hub.listener, []
        (folder / "torch.py").write_text(TORCH)

    def start(self, source, rank=0, command=(sys.executable,), adopt=True, **env):
        script = self.folder / f"job{len(self.processes)}.py"
        script.write_text(source)
        env = self.hub.environment({"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", **env})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([*command, str(script)], env=env, start_new_session=True, **pipes))
        if adopt:
            self.hub.adopt(rank, self.processes[-1].pid)
        return self.processes[-1]

    async def finish(self, process, rank=0):
        await until(lambda: process.poll() is not None)
        self.hub.ended(rank, ending_of(process.returncode))
        return (await self.hub.snapshot())[rank]

    async def look_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(view := (await self.hub.snapshot())[0]):
            assert time.monotonic() < deadline, view
            await asyncio.sleep(0.2)
        return view


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


@asynccontextmanager
async def opened(folder, **options):
    hub = ProbeHub("here", Options(**options), Listener())
    await hub.open()
    node = Node(hub, folder)
    try:
        yield node
    finally:
        for process in node.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        await hub.close()


def on_a_node(test):
    """Makes an `async def test(node)` a test."""

    def run(tmp_path):
        async def main():
            async with opened(tmp_path) as node:
                await test(node)

        asyncio.run(main())

    run.__name__ = test.__name__
    return run


@pytest.mark.parametrize("python", [sys.executable, *OLDEST, *NEWEST])
def test_an_exception_and_a_segfault_keep_their_line_on_each_python(tmp_path, python):
    async def main():
        async with opened(tmp_path) as node:
            chained = "import torch\ntry:\n    {}['a']\nexcept KeyError:\n    raise ValueError('bad é')\n"
            raises = node.start(chained, 0, [python])
            crashes = node.start("import ctypes\nctypes.string_at(0)\n", 1, [python])
            return await node.finish(raises), await node.finish(crashes, 1), node.listener, raises.stderr.read()

    raised, crashed, listener, printed = asyncio.run(main())
    assert (raised.raised.type, raised.raised.message) == ("ValueError", "bad é")
    assert raised.raised.causes == ["KeyError: 'a'"]
    assert (raised.stack[0].line, raised.stack[0].text) == (5, "raise ValueError('bad é')")
    assert "ValueError: bad" in printed and "rankcall" not in printed.replace(str(tmp_path), "")
    assert crashed.stack[-1].text == "ctypes.string_at(0)" and "Segmentation" in crashed.last_words[0]
    assert ("torch",) in listener.events and listener.notices == []


@on_a_node
async def test_a_rank_that_raised_is_reported_although_a_thread_keeps_it_alive(node):
    node.start("import threading, time\nthreading.Thread(target=time.sleep, args=(600,)).start()\nraise KeyError\n")
    await until(lambda: ("raised", 0) in node.listener.events)


@on_a_node
async def test_exceptions_that_do_not_end_the_rank_are_not_its_failure(node):
    source = """import subprocess, sys, torch
try:
    1 / 0
except Exception:
    sys.excepthook(*sys.exc_info())
subprocess.run([sys.executable, "-c", "raise KeyError"])
"""
    view = await node.finish(node.start(source))
    assert (view.raised, view.ending) == (None, Ending(0)) and ("raised", 0) not in node.listener.events


@on_a_node
async def test_an_exception_is_kept_behind_a_shell_a_replaced_hook_and_an_exit(node):
    wrapped = node.start("raise KeyError", 0, ["/bin/sh", "-c", f'{sys.executable} "$0"; exit 1'])
    replaced = node.start("import sys, torch\nsys.excepthook = print\nraise KeyError", 1)
    caught = node.start("import sys, torch\ntry:\n    raise KeyError\nexcept KeyError:\n    sys.exit(1)", 2)
    for rank, process in enumerate([wrapped, replaced, caught]):
        assert (await node.finish(process, rank)).raised.type == "KeyError"


@pytest.mark.parametrize("python", [sys.executable, *OLDEST, *NEWEST])
def test_an_exit_that_was_caught_is_not_the_ranks_ending(tmp_path, python):
    source = """import sys, torch
try:
    try:
        raise KeyError
    except KeyError:
        sys.exit(2)
except SystemExit:
    pass
"""

    async def main():
        async with opened(tmp_path) as node:
            caught = await node.finish(node.start(source, 0, [python]))
            return caught, await node.finish(node.start(f"{source}exit(3)", 1, [python]), 1)

    caught, exited = asyncio.run(main())
    assert (caught.raised, caught.leaving, list(caught.stack)) == (None, True, [])
    assert (exited.raised, exited.stack[0].text) == (None, "exit(3)")


@on_a_node
async def test_a_python_without_torch_loads_almost_nothing_and_the_hidden_sitecustomize_still_runs(node):
    (node.folder / "site").mkdir()
    (node.folder / "site" / "sitecustomize.py").write_text("MINE = True\n")
    source = "import sys, sitecustomize\nprint(sitecustomize.MINE, *sys.modules, *sys.path)"
    probed = node.start(source, PYTHONPATH=str(node.folder / "site"))
    env = {"PYTHONPATH": str(node.folder / "site")}
    plain = subprocess.check_output([sys.executable, str(node.folder / "job0.py")], env=env, text=True)
    added = set(probed.communicate()[0].split()) ^ set(plain.split())
    assert added <= {
        "_rankcall_probe",
        "_rankcall_probe.startup",
        "_rankcall_probe.state",
        "_rankcall_probe.builtin",
        "_rankcall_probe.children",
        "_posixsubprocess",
        "atexit",
        "faulthandler",
        "__future__",
    }


@on_a_node
async def test_secrets_are_redacted(node):
    source = "import os\nraise ValueError(os.environ['DB_PASSWORD'] + ' at https://me:hunter22@example.invalid')\n"
    view = await node.finish(node.start(source, DB_PASSWORD="correct horse"))
    text = msgspec.json.encode(view).decode()
    assert "correct horse" not in text and "hunter22" not in text and "example.invalid" in text


@on_a_node
async def test_a_rank_stuck_before_it_imports_torch_gives_its_line(node):
    node.start("import time\ntime.sleep(600)\n")
    view = await node.look_until(lambda view: view.stack)
    assert (view.stack[0].text, view.activity) == ("time.sleep(600)", "idle")


@on_a_node
async def test_a_look_comes_back_from_a_stopped_rank_and_from_a_working_one(node):
    process = node.start("import torch\nwhile True:\n    pass\n")
    await node.look_until(lambda view: view.activity == "working" and view.stack and not view.stale)
    process.send_signal(signal.SIGSTOP)
    assert (await node.look_until(lambda view: view.activity == "stopped")).stale
    await until(lambda: node.hub.progress()[0].stopped)


@on_a_node
async def test_a_rank_that_holds_the_gil_keeps_its_line_at_a_look_that_it_cannot_answer(node):
    process = node.start("import ctypes, time, torch\ntime.sleep(1)\nctypes.PyDLL(None).sleep(600)\n")
    await node.look_until(lambda view: any("GIL" in note for note in view.notes) and view.stack[0].line == 3)
    process.send_signal(signal.SIGSTOP)
    with mock.patch.dict(os.environ, PATH=""):  # py-spy would read a stopped process.
        view = await node.look_until(lambda view: view.activity == "stopped")
    assert [frame.line for frame in view.stack] == [3]


@on_a_node
async def test_a_stale_lock_file_is_named(node):
    source = f"import filelock, torch\nfilelock.SoftFileLock('{node.folder}/l').acquire()"
    (node.folder / "l").touch()
    node.start(source)
    view = await node.look_until(lambda view: any("the lock" in note for note in view.notes))
    assert f"{node.folder}/l, which no process on its host holds" in view.notes[-1]


def test_a_user_who_asked_for_faulthandler_still_sees_its_output(tmp_path, capfd):
    async def main():
        async with opened(tmp_path) as node:
            return await node.finish(
                node.start("import ctypes, faulthandler\nfaulthandler.enable()\nctypes.string_at(0)")
            )

    assert asyncio.run(main()).stack[-1].line == 3
    assert "Fatal Python error: Segmentation fault" in capfd.readouterr().err


@on_a_node
async def test_under_watch_ranks_appear_end_and_are_forgotten_at_a_restart(node):
    node.start("import torch\nraise KeyError", 0, adopt=False)
    waiting = node.start("import torch, time\ntime.sleep(600)", 1, adopt=False)
    await until(lambda: {("vanished", 0), ("appeared", 1, 2, 0)} <= set(node.listener.events))
    assert [view.ending for view in await node.hub.snapshot()] == [Ending(1), None]
    assert node.hub.pids() == {1: waiting.pid}
    waiting.kill()
    await until(lambda: ("vanished", 1) in node.listener.events)
    assert (await node.hub.snapshot())[1].ending == Ending()
    node.start("import torch", 0, adopt=False, TORCHELASTIC_RESTART_COUNT="1")
    await until(lambda: ("appeared", 0, 2, 1) in node.listener.events)
    assert [(view.rank, view.raised) for view in await node.hub.snapshot()] == [(0, None)]


@on_a_node
async def test_a_rank_outlives_its_agent_unharmed(node):
    process = node.start("import torch, sys, time\nprint(flush=True)\ntime.sleep(1)\nprint('done')")
    await until(lambda: ("torch",) in node.listener.events)
    await node.hub.close()
    assert process.communicate() == ("\ndone\n", "") and process.returncode == 0


@pytest.mark.fires("watch-degraded")
def test_a_folder_that_cannot_be_made_is_a_warning_and_the_ranks_still_run(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.mkdtemp", refuse)

    async def main():
        async with opened(tmp_path) as node:
            return await node.finish(node.start("import torch")), node.listener.notices

    view, [notice] = asyncio.run(main())
    assert (view.ending, notice.code, notice.severity) == (Ending(0), "watch-degraded", "warning")


@on_a_node
async def test_garbage_on_the_socket_harms_nothing(node):
    source = """import os, socket, torch
stranger = socket.socket(socket.AF_UNIX)
stranger.connect(os.environ["RANKCALL_PROBE"] + "/socket")
stranger.sendall(b'\\xff\\n{"kind": "view"}\\n[1\\n')
raise KeyError
"""
    assert (await node.finish(node.start(source))).raised.type == "KeyError"


def test_a_long_tmpdir_does_not_overflow_the_sockets_path_and_the_folder_goes(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))

    async def main():
        async with opened(tmp_path) as node:
            return node.hub.folder, await node.finish(node.start("raise KeyError"))

    folder, view = asyncio.run(main())
    assert view.raised and not folder.exists()


def test_under_no_probe_the_environment_is_unchanged_and_an_outsider_still_sees(tmp_path):
    async def main():
        async with opened(tmp_path, no_probe=True) as node:
            assert node.hub.environment({"A": "b"}) == {"A": "b"} and node.hub.folder is None
            node.start("while True:\n    pass")
            await node.look_until(lambda view: view.activity == "working")

    asyncio.run(main())
