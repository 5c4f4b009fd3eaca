"""For `rankcall attach`: has other hosts sample their ranks, over ssh or srun."""

import contextlib
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Literal, NamedTuple

import msgspec

from rankcall.collect.network.connections import connections
from rankcall.config.errors import invalid
from rankcall.diagnose import agent_faults
from rankcall.model import words
from rankcall.model.attach import SAMPLES_FLAG, SampledHost
from rankcall.model.finding import Finding
from rankcall.remote.command import rankcall_command
from rankcall.remote.ssh import small_packets
from rankcall.remote.ssh.connection import OPTIONS

HOST_TIMEOUT = 30.0
CONNECT_TIMEOUT = 6
OVERDUE = 4.0  # Seconds. A host usually answers in three.
LEAD = 1.0  # Seconds by which the second try must win. Both may only have waited for a slow file server.
MARK = b"rankcall-samples "  # A host's login scripts may print too.
# OpenSSH's words for a connection that it cannot make, and for one that falls silent.
_NO_CONNECTION = re.compile(r"ssh: connect to host .*(?:timed out|No route to host|unreachable)")
_STALLED = re.compile(r"Connection to .* timed out")

Link = Literal["", "silent", "stalled", "small_packets"]  # What was odd about the connection. `Search` explains each.


class Answer(NamedTuple):
    host: str
    result: SampledHost | Finding  # Or the warning that it could not be sampled.
    link: Link = ""


def commands(hosts: str, slurm_job: str) -> Mapping[str, Sequence[str]]:
    """By host, the command that samples its ranks."""
    sample = rankcall_command(["attach", SAMPLES_FLAG])
    if not slurm_job:
        # Of an option that is given twice, ssh takes the first.
        ssh = ["ssh", f"-oConnectTimeout={CONNECT_TIMEOUT}", *(f"-o{option}" for option in OPTIONS), "--"]
        return {host: [*ssh, host, shlex.join(sample)] for host in hosts.replace(",", " ").split()}
    try:
        job, _, nodes = _output(["squeue", "--noheader", "--format=%A %N", f"--jobs={slurm_job}"]).partition(" ")
        names = _output(["scontrol", "show", "hostnames", nodes.strip()]).split() if nodes.strip() else []
    except (OSError, subprocess.SubprocessError):
        names = []
    if not names:
        raise invalid(f"Slurm knows no running job {slurm_job} here", "`squeue --me` lists your jobs.")
    step = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1"]
    return {name: [*step, f"--nodelist={name}", *sample, f"--slurm_job={job}"] for name in names}


def _output(command: Sequence[str]) -> str:
    return subprocess.run(command, capture_output=True, check=True, errors="replace", timeout=HOST_TIMEOUT).stdout


def ask(host: str, command: Sequence[str]) -> Answer:
    """A path that drops the job's large packets drops ssh's too, so an overdue ssh is tried again with small ones."""
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as ending:

        def start(command: Sequence[str]) -> tuple[int, Future[Answer]]:
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
            ending.callback(process.kill)
            return process.pid, pool.submit(_hear, host, command[0], process)

        try:
            pid, usual = start(command)
        except OSError as error:
            return _unsampled(host, command[0], str(error))
        wait([usual], OVERDUE)
        # Through a jump host or a shared connection ssh holds no socket of its own, and those must not be bypassed.
        held = [each for each in connections(pid) if not each.connecting] if not usual.done() else []
        if command[0] == "ssh" and len(held) == 1:
            _, small = start([command[0], *small_packets.options(held[0].address, held[0].port), *command[1:]])
            wait([usual, small], return_when=FIRST_COMPLETED)
            wait([usual], LEAD)
            if not (usual.done() and isinstance(usual.result().result, SampledHost)):
                second = small.result().result
                if isinstance(second, SampledHost):
                    return Answer(second.host, second, "small_packets")
        return usual.result()


def _hear(host: str, program: str, process: subprocess.Popen[bytes]) -> Answer:
    try:
        output, errors = process.communicate(timeout=HOST_TIMEOUT)
        for line in output.splitlines():
            if line.startswith(MARK):
                return Answer(host, msgspec.json.decode(line.removeprefix(MARK), type=SampledHost))
        return _unsampled(host, program, errors.decode(errors="replace").strip().rpartition("\n")[2])
    except subprocess.TimeoutExpired:
        return _unsampled(host, program, f"It did not answer within {words.duration(HOST_TIMEOUT)}.")
    except msgspec.DecodeError as error:
        return _unsampled(host, program, str(error))


def _unsampled(host: str, program: str, reason: str) -> Answer:
    fix = f"Check that {program} reaches it without a password, and that {sys.executable} is there too."
    warning = agent_faults.degraded(f"the ranks on {host} could not be sampled", reason, fix=fix)
    link: Link = "silent" if _NO_CONNECTION.search(reason) else "stalled" if _STALLED.search(reason) else ""
    return Answer(host, warning, link)
