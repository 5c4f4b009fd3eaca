"""`rankcall attach`: the likely cause of a hang in a job that was started without rankcall. The job goes on."""

import argparse
import os
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil

from rankcall.agent.attach.sample import sample_host
from rankcall.cli import attach_hosts, explain
from rankcall.config.errors import invalid
from rankcall.diagnose.job import attached, status
from rankcall.diagnose.job.attached_launchers import why_waiting
from rankcall.model import words
from rankcall.model.attach import SAMPLES_FLAG, SampledHost, Search
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.report.status import table

MAX_AT_ONCE = 128  # Hosts.


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    explain.check_page(options.html)
    if options.pid is not None and not (options.pid > 0 and psutil.pid_exists(options.pid)):
        raise invalid(f"there is no process {options.pid}", "Give the pid of the job's launcher, or leave it out.")
    # py-spy is installed beside rankcall, whose environment need not be activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if options.samples:
        sampled = msgspec.json.encode(sample_host(None, options.slurm_job))
        sys.stdout.buffer.write(b"\n" + attach_hosts.MARK + sampled + b"\n")
        return 0
    commands = attach_hosts.commands(options.hosts, options.slurm_job)
    with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
        asked = pool.map(attach_hosts.ask, commands, commands.values())
        local = [sample_host(options.pid)] if options.pid or not commands else []
        answers = list(asked)
    remote = [answer.result for answer in answers]
    # This host may be among those named. Its own sample then stands, since the pid has picked the job there.
    hosts = {(each.host, *each.addresses): each for each in [*remote, *local] if isinstance(each, SampledHost)}
    search = Search(
        hosts=list(hosts.values()),
        origin=socket.gethostname(),
        silent=[each.host for each in answers if each.link == "silent"],
        stalled=[each.host for each in answers if each.link == "stalled"],
        small_packets=[each.host for each in answers if each.link == "small_packets"],
    )
    troubles = [each for each in remote if isinstance(each, Finding)]
    explained = _judge(search, local if options.pid else search.hosts, troubles)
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
