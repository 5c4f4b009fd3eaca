"""PBS (OpenPBS, PBS Professional, Torque) and LSF. Each runs a batch script on the first host, and lists the others."""

import os
import socket
from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.config import values
from rankcall.config.schedulers.allocation import Allocation, size_unknown
from rankcall.config.settings import from_variable, parse
from rankcall.config.sources.hostfile import host_name
from rankcall.config.sources.text_file import read_text
from rankcall.model.setting import Origin, Setting

Hosts = Setting[Sequence[str]]


def read_pbs(environ: Mapping[str, str]) -> Allocation | None:
    if not environ.get("PBS_JOBID"):
        return None
    job = _job("PBS", environ, _pbs_hosts(environ), "PBS_JOBID", starter="mpirun, with one process for each host,")
    if environ.get("PBS_TASKNUM", "1").lstrip("0") == "1":  # The batch script is task 1, and pbsdsh starts more.
        return job
    return as_task(job, from_variable(environ, values.node_rank, "PBS_NODENUM"))


def read_lsf(environ: Mapping[str, str]) -> Allocation | None:
    if not environ.get("LSB_JOBID") or not (hosts := _lsf_hosts(environ)):
        return None
    job = _job("LSF", environ, hosts, "LSB_JOBID", starter="blaunch, with each host named once,")
    if "LSF_PM_TASKID" not in environ:  # blaunch numbers its tasks in this.
        return job
    short_names = [name.partition(".")[0] for name in hosts.value]
    if (own := socket.gethostname().partition(".")[0]) not in short_names:
        return None
    return as_task(job, Setting(short_names.index(own), hosts.origin))


def hosts_of_job(environ: Mapping[str, str]) -> Hosts | None:
    return _pbs_hosts(environ) or _lsf_hosts(environ)


def first_of_job(environ: Mapping[str, str]) -> Setting[str] | None:
    hosts = hosts_of_job(environ)
    return Setting(hosts.value[0], hosts.origin) if hosts else None


def _job(scheduler: str, environ: Mapping[str, str], hosts: Hosts | None, id_variable: str, starter: str) -> Allocation:
    return Allocation(
        scheduler=scheduler,
        launchers=Setting(len(hosts.value), hosts.origin) if hosts else None,
        node_rank=None,
        main_address=lambda: from_variable(environ, values.address, "MASTER_ADDR") or first_of_job(environ),
        main_port=from_variable(environ, values.port, "MASTER_PORT"),
        job_id=from_variable(environ, values.text, id_variable),
        start=(lambda nodes: Setting(hosts.value[:nodes], hosts.origin)) if hosts else None,
        starter=starter,
    )


def as_task(job: Allocation, node_rank: Setting[int] | None) -> Allocation:
    """A task is not told how many others were started with it, so the user has to give the number of nodes."""
    left_out = None if job.launchers and job.launchers.value == 1 else size_unknown(job.scheduler)
    return structs.replace(job, launchers=None, node_rank=node_rank, start=None, left_out=left_out)


def _pbs_hosts(environ: Mapping[str, str]) -> Hosts | None:
    """The node file has a line for each chunk or process. Only the job's first host is sure to have the file."""
    if not os.path.isfile(path := environ.get("PBS_NODEFILE", "")):
        return None
    return _distinct(read_text(path, "PBS's node file").split(), "PBS_NODEFILE")


def _lsf_hosts(environ: Mapping[str, str]) -> Hosts | None:
    """From `HOST SLOTS HOST SLOTS`."""
    return _distinct(environ.get("LSB_MCPU_HOSTS", "").split()[::2], "LSB_MCPU_HOSTS")


def _distinct(names: Sequence[str], variable: str) -> Hosts | None:
    origin = Origin("scheduler", variable)
    return Setting([parse(host_name, name, origin) for name in dict.fromkeys(names)], origin) if names else None
