"""`rankcall attach`: the likely cause of a hang in a job that was started without rankcall. The job goes on."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import psutil

from rankcall.agent.attach.sample import sample_host
from rankcall.cli import explain
from rankcall.config.errors import invalid
from rankcall.diagnose import agent_faults
from rankcall.diagnose.job import attached, status
from rankcall.diagnose.job.attached_launchers import why_waiting
from rankcall.model import words
from rankcall.model.attach import SAMPLES_FLAG, SampledHost, Search
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.remote.command import rankcall_command
from rankcall.remote.ssh.connection import OPTIONS
from rankcall.report.status import table

HOST_TIMEOUT = 30.0
CONNECT_TIMEOUT = 6
MAX_AT_ONCE = 128  # Hosts.
MARK = b"rankcall-samples "  # A host's login scripts may print too.
# OpenSSH's words for a connection that it cannot make, and for one that falls silent.
_NO_CONNECTION = re.compile(r"ssh: connect to host .*(?:timed out|No route to host|unreachable)")
_STALLED = re.compile(r"Connection to .* timed out")


class _Unsampled(NamedTuple):
    host: str
    silent: bool
    stalled: bool
    warning: Finding


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    explain.check_page(options.html)
    if options.pid is not None and not (options.pid > 0 and psutil.pid_exists(options.pid)):
        raise invalid(f"there is no process {options.pid}", "Give the pid of the job's launcher, or leave it out.")
    # py-spy is installed beside rankcall, whose environment need not be activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if options.samples:
        sys.stdout.buffer.write(b"\n" + MARK + msgspec.json.encode(sample_host(None, options.slurm_job)) + b"\n")
        return 0
    commands = _commands(options.hosts, options.slurm_job)
    with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
        answers = pool.map(_ask, commands, commands.values())
        local = [sample_host(options.pid)] if options.pid or not commands else []
        remote = list(answers)
    unsampled = [answer for answer in remote if isinstance(answer, _Unsampled)]
    # This host may be among those named. Its own sample then stands, since the pid has picked the job there.
    hosts = {(each.host, *each.addresses): each for each in [*remote, *local] if isinstance(each, SampledHost)}
    silent = [each.host for each in unsampled if each.silent]
    search = Search(
        hosts=list(hosts.values()), silent=silent, stalled=[each.host for each in unsampled if each.stalled]
    )
    explained = _judge(search, local if options.pid else search.hosts, [each.warning for each in unsampled])
    if explained.snapshot and not options.json:
        print(table(status.rows(explained.snapshot)))
    explain.show(explained, options.json, options.html)
    return 0


def _judge(search: Search, naming: Sequence[SampledHost], troubles: Sequence[Finding]) -> explain.Explained:
    """The job must be the only one on the hosts in `naming`."""
    snapshot = None
    if names := {job.name for host in naming for job in host.jobs}:
        parts = [job for host in search.hosts for job in host.jobs if job.name in names]
        if len(names) > 1 or any(sum(job.name in names for job in host.jobs) > 1 for host in search.hosts):
            raise _several([f"pid {part.launcher} on {part.host} ({part.name})" for part in parts])
        findings, snapshot = attached.judge(parts, search)
    elif names := {launcher.name for host in naming for launcher in host.launchers}:
        launchers = [launcher for host in search.hosts for launcher in host.launchers if launcher.name in names]
        if len(names) > 1:
            raise _several([f"pid {each.pid} on {each.node.host} ({each.name})" for each in launchers])
        findings = [why_waiting(launchers, search.hosts)]
    elif troubles:
        raise invalid(f"{troubles[0].summary}: {' '.join(troubles[0].evidence)}", troubles[0].fix)
    else:
        fix = (
            "attach finds the ranks of a launcher, srun, mpirun, Lightning and mp.spawn. Attach as the job's user, on "
            "its host and in its container, or name its hosts with --hosts."
        )
        raise invalid("no rank was found", fix)
    report = Report(
        outcome="failed" if findings and findings[0].is_error else "running", findings=[*findings, *troubles]
    )
    return explain.Explained(f"the job with {names.pop()}", report, snapshot)


def _several(jobs: Sequence[str]) -> Refusal:
    return invalid(f"there are several jobs: {words.listing(jobs)}", "Give the pid of one, on its host.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rankcall attach", description=__doc__, allow_abbrev=False)
    parser.add_argument("pid", nargs="?", type=int, help="the job's launcher; by default, your only job on this host")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", default="", metavar="A,B", help="gather the job's ranks from these hosts, over ssh")
    where.add_argument("--slurm_job", "--slurm-job", default="", metavar="ID", help="or from this Slurm job's nodes")
    explain.add_output_flags(parser)
    parser.add_argument(SAMPLES_FLAG, dest="samples", action="store_true", help=argparse.SUPPRESS)
    return parser


def _commands(hosts: str, slurm_job: str) -> Mapping[str, Sequence[str]]:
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


def _ask(host: str, command: Sequence[str]) -> SampledHost | _Unsampled:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=HOST_TIMEOUT)
        for line in done.stdout.splitlines():
            if line.startswith(MARK):
                return msgspec.json.decode(line.removeprefix(MARK), type=SampledHost)
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        reason = f"It did not answer within {words.duration(HOST_TIMEOUT)}."
    except (OSError, msgspec.DecodeError) as error:
        reason = str(error)
    fix = f"Check that {command[0]} reaches it without a password, and that {sys.executable} is there too."
    warning = agent_faults.degraded(f"the ranks on {host} could not be sampled", reason, fix=fix)
    return _Unsampled(host, bool(_NO_CONNECTION.search(reason)), bool(_STALLED.search(reason)), warning)
