"""Real sshd and Slurm on the lab's hosts, and a folder from which a test types its commands."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support.lab.cluster import Cluster

JOBS = Path(__file__).parent / "remote_jobs"
SBIN = f"{os.environ['PATH']}:/usr/sbin:/sbin"
TIMEOUT = 240


def needs(*programs):
    lacking = [program for program in programs if not shutil.which(program, path=SBIN)]
    return pytest.mark.skipif(bool(lacking), reason=f"needs {', '.join(lacking)}")


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


@dataclass
class Site:
    """A cluster with a shared working directory."""

    cluster: Cluster
    folder: Path
    env: dict = field(default_factory=dict)

    def __post_init__(self):
        self.hosts, self.work = self.cluster.hosts, self.folder / "work"
        shutil.copytree(JOBS, self.work)
        (self.folder / "bin").mkdir()
        self.env |= {"PATH": f"{self.folder / 'bin'}:{SBIN}", "OMP_NUM_THREADS": "1"}

    def type(self, command, on=0, **env):
        self.log = self.hosts[on].home / "typed.log"
        in_work = ["sh", "-c", 'cd "$0" && exec "$@"', str(self.work)]
        words = command.split() if isinstance(command, str) else command
        return self.hosts[on].start([*in_work, *words], self.log.name, self.env | env)

    def run(self, command, on=0, status=0, **env):
        assert self.type(command, on, **env).wait(TIMEOUT) == status, self.output
        return self.output

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def ranks(self):
        return [json.loads(path.read_text()) for path in sorted(self.work.glob("rank-*.json"))]

    def places(self, *names):
        return [(rank["host"], *(rank["env"][name] for name in names)) for rank in self.ranks()]

    def assert_trained(self, hosts):
        ranks = self.ranks()
        assert [rank["host"] for rank in ranks] == hosts
        assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
        assert len({rank["losses"][0] for rank in ranks}) == len(ranks), "the ranks saw the same data"
        assert sum(rank["losses"][-1] for rank in ranks) < sum(rank["losses"][0] for rank in ranks) / 4

    def set_up_ssh(self):
        """Makes keys, and an `ssh` on PATH that is the real one with this site's config."""
        for name in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / name], check=True)
        (self.folder / "known_hosts").write_text("* " + (self.folder / "host_key.pub").read_text())
        (self.folder / "ssh_config").write_text(
            "".join(f"Host alias{n}\n  HostName {host.address}\n" for n, host in enumerate(self.hosts))
            + f"Host *\n  IdentityFile {self.folder}/user_key\n  UserKnownHostsFile {self.folder}/known_hosts\n"
        )
        (self.folder / "bin/ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.folder}/ssh_config "$@"\n'
        )
        (self.folder / "bin/ssh").chmod(0o755)

    def configure_sshd(self, node, *settings):
        host = self.hosts[node]
        usual = [
            f"HostKey {self.folder}/host_key",
            f"AuthorizedKeysFile {self.folder}/user_key.pub",
            f"SetEnv HOME={host.home} TMPDIR={host.home}",
            *("StrictModes no", "PidFile none", "UsePAM no", "PermitRootLogin yes"),
        ]
        (host.home / "sshd_config").write_text("\n".join([*settings, *usual, ""]))

    def start_sshd(self, node, *settings, hidden=(), bashrc=""):
        """`hidden` folders are empty on this host."""
        host = self.hosts[node]
        (host.home / ".bashrc").write_text(bashrc)
        self.configure_sshd(node, *settings)
        script = 'for f in /run "$@"; do mount -t tmpfs tmpfs "$f"; done; mkdir /run/sshd; exec $0 -D -e -f sshd_config'
        host.start(["sh", "-c", script, shutil.which("sshd", path=SBIN), *map(str, hidden)], "sshd.log")
        wait_until(lambda: "Server listening" in (host.home / "sshd.log").read_text(), "sshd")

    def start_slurm(self, gpus=0):
        """Slurm takes any device file for a GPU, and hands out their numbers in CUDA_VISIBLE_DEVICES."""
        folder, main = self.folder, self.hosts[0]
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o400)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for number in range(gpus):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu Type=fake File={folder}/gpu[0-{gpus - 1}]\n" if gpus else "")
        gres = f" Gres=gpu:fake:{gpus}" if gpus else ""
        nodes = f"node[0-{len(self.hosts) - 1}]"
        (folder / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={main.name}\nSlurmUser=root\nAuthInfo=socket={folder}/munge\n"
            f"StateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/spool-%n\nMailProg=/bin/true\n"
            f"SlurmctldPidFile={folder}/slurmctld.pid\nSlurmdPidFile={folder}/slurmd-%n.pid\n"
            "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSelectType=select/cons_tres\nMpiDefault=none\n"
            "SlurmdParameters=config_overrides\nReturnToService=2\nSchedulerParameters=batch_sched_delay=0\n"
            f"GresTypes=gpu\nNodeName={nodes} CPUs=4{gres}\nPartitionName=all Nodes={nodes} Default=YES\n"
        )
        self.env["SLURM_CONF"] = str(folder / "slurm.conf")
        files = [f"--{name}={folder}/munge{suffix}" for name, suffix in _MUNGE_FILES.items()]
        main.start(["munged", "--foreground", "--force", *files], "munged.log", self.env)
        wait_until((folder / "munge").exists, "munged")
        main.start(["slurmctld", "-D"], "slurmctld.log", self.env)
        wait_until(lambda: "Running as primary" in (main.home / "slurmctld.log").read_text(), "slurmctld")
        for host in self.hosts:
            host.start(["slurmd", "-D"], "slurmd.log", self.env)
        wait_until(lambda: self.run("sinfo -h -t idle -o %D").strip() == str(len(self.hosts)), "the nodes")


_MUNGE_FILES = {"socket": "", "key-file": ".key", "pid-file": ".pid", "seed-file": ".seed"}
