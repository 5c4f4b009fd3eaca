"""Runs a scenario under plain torchrun until it hangs, and calls `rankcall attach` on it from the first host."""

import contextlib
import dataclasses
import json
import shutil
import time

import psutil

from support.lab import trial
from support.launching import until
from support.servers import SBIN

# Each host gets its own list of processes, as a real one has, with an sshd in it. It stays up after torchrun has ended.
SSHD = f"mount -t tmpfs tmpfs /run; mkdir /run/sshd; {shutil.which('sshd', path=SBIN)} -f sshd_config"
OWN_PROCESSES = ("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", f'{SSHD}; "$@"; touch ended; sleep 1h', "sh")


def launch(scenario, site):
    job = trial.prepare(dataclasses.replace(scenario, prefix=OWN_PROCESSES), site.folder, site.cluster)
    for node, host in enumerate(site.hosts):
        site.configure_sshd(node)
        host.nft("table inet lab {\nchain input {\ntype filter hook input priority 0\n}\n}")
        host.nft("insert rule inet lab input tcp dport 22 accept")  # A firewall that the user can still log in through.
    trial.launch(job, "torchrun")
    return job


def start(scenario, site):
    """Returns once the fault has struck and the hosts have gone quiet."""
    job = launch(scenario, site)
    if scenario.strike:
        until(lambda: len(list(site.folder.glob("training-*"))) == scenario.nodes * scenario.per_node)
        _note_outer_pids(site)
        scenario.strike(job)
    elif scenario.job.startswith("faulty.py"):
        until((site.folder / "fault").exists)
    until(lambda: _is_quiet(site))


def _is_quiet(site):
    def cpu_time():
        total = 0
        for pid in (pid for host in site.hosts for pid in host.processes()):
            with contextlib.suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:2])
        return total

    before = cpu_time()
    time.sleep(1)
    return abs(cpu_time() - before) < 0.04


def _note_outer_pids(site):
    """The pids that the ranks wrote down mean other processes out here."""
    for path in site.folder.glob("training-*"):
        path.unlink()
    for pid in (pid for host in site.hosts for pid in host.processes()):
        with contextlib.suppress(psutil.Error):
            if rank := psutil.Process(pid).environ().get("RANK"):
                (site.folder / f"training-{rank}").write_text(str(pid))


def attach(site, flags):
    """The report, or None if attach found no job; and the seconds that it took."""
    began = time.monotonic()
    status = site.type(["sh", "-c", f"rankcall attach --json {flags} > answer.json"]).wait()
    assert status in (0, 2), site.output
    return None if status else json.loads((site.work / "answer.json").read_text()), time.monotonic() - began


def all_hosts(site):
    return "--hosts " + ",".join(host.name for host in site.hosts)
