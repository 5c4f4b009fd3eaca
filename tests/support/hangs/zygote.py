"""Imports torch and the modules in its arguments once, under the probe, and forks a rank for each line of its input.

A job of four ranks then starts in a tenth of a second instead of ten. Each child runs its script at the top level of
this module, so it ends as any Python does: through the exception hook and the exit handlers.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import sys

import torch
import torch._dynamo  # DDP imports it, which takes as long again.
import torch.distributed

with contextlib.redirect_stdout(sys.stderr):
    while sys.argv[1:]:
        importlib.import_module(sys.argv.pop(1))

torch.set_num_threads(1)
gc.freeze()  # Or each child would spend a second on collecting torch as it exits.


def serve():
    """Returns an order in the child that is to carry it out."""
    children, unread = set(), b""
    print("ready", flush=True)
    while True:
        for child in list(children):
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                children.remove(pid)
                print(json.dumps({"pid": pid, "status": os.waitstatus_to_exitcode(status)}), flush=True)
        if select.select([0], [], [], 0.02)[0]:
            if not (data := os.read(0, 1 << 20)):
                sys.exit()
            *lines, unread = (unread + data).split(b"\n")
            for order in map(json.loads, lines):
                earlier = dict(os.environ)
                os.environ.update(order["env"])
                sys.modules["_rankcall_probe.state"].FOLDER = order["env"]["RANKCALL_PROBE"]
                if not (pid := os.fork()):
                    return order
                os.environ.clear()
                os.environ.update(earlier)
                children.add(pid)
                print(json.dumps({"pid": pid, "rank": int(order["env"]["RANK"])}), flush=True)


order = serve()
os.setsid()
ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: a killed test leaves no rank behind.
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
log = os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
os.dup2(log, 1)
os.dup2(log, 2)
os.chdir(os.path.dirname(order["script"]))
runpy.run_path(order["script"], run_name="__main__")
