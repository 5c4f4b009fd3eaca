"""Slurm's node lists, against `scontrol`."""

import shutil
import subprocess

import pytest

from rankcall.config.schedulers.slurm import expand


@pytest.mark.skipif(not shutil.which("scontrol"), reason="needs Slurm's client")
@pytest.mark.parametrize("nodes", ["a", "n[01-03,07]", "gpu-[8-11],login,x.y[099-101]", "r[1-2]n[1-2,5]"])
def test_node_lists_expand_as_in_slurm(nodes, workplace):
    (workplace / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    command, env = [shutil.which("scontrol"), "show", "hostnames", nodes], {"SLURM_CONF": f"{workplace}/slurm.conf"}
    assert expand(nodes) == subprocess.check_output(command, env=env, text=True).split()
