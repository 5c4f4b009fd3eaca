import pytest

from support.servers import needs

pytestmark = [pytest.mark.netns, needs("mpirun", "sshd")]

MPIRUN = "mpirun --allow-run-as-root --bind-to none -x PATH -x OMP_NUM_THREADS"


def test_mpirun_trains_across_hosts_without_node_flags(site):
    """It is typed on a third host, so mpirun's own address would be the wrong one."""
    lab = site(3)
    lab.run(f"{MPIRUN} -H node2,node1 rankcall launch --cpu train.py")
    lab.assert_trained(["node2", "node1"])


def test_several_processes_on_a_host_get_one_rank_each(site):
    lab = site(2)
    lab.run(f"{MPIRUN} -H node0:2,node1:2 rankcall launch --cpu tell.py")
    assert lab.places("LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR") == [
        (host, local_rank, "4", "node0") for host in ("node0", "node1") for local_rank in "01"
    ]
