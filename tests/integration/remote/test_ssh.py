import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support import DATA
from support.servers import TIMEOUT, needs, wait_until
from support.written import contents

pytestmark = [pytest.mark.netns, needs("sshd", "ssh")]

CASE = DATA / "cases/talkative-shell"
TALKATIVE = "echo /opt/cuda.bashrc; printf 'no newline' >&2; export CUDA_VISIBLE_DEVICES=4,5 POD_IP=$(hostname)\n"
SECRET = "s3cret-value-0123"
WAITING = "rankcall launch --run_dir run --hosts node0,node1 --cpu --num_processes 2 tell.py wait"


def report(lab):
    return json.loads((lab.work / "run/report.json").read_text())


def leftovers(lab):
    """Everything on the hosts but the sshd that listens."""
    found = []
    for pid in (pid for host in lab.hosts for pid in host.processes()):
        try:
            found.append(" ".join(psutil.Process(pid).cmdline()))
        except psutil.Error:
            continue
    return [command for command in found if command and "sshd_config" not in command]


@pytest.mark.spares("ssh-failed")
def test_a_hostfile_trains_from_a_host_outside_it_despite_talkative_shells(site):
    lab = site(3, sshd=[])
    for node in (1, 2):
        lab.start_sshd(node, bashrc=TALKATIVE)
    (lab.work / "hostfile").write_text("alias2 slots=1\nalias1 slots=1\n")
    output = lab.run("rankcall deepspeed --run_dir run --hostfile hostfile train.py")
    lab.assert_trained(["node2", "node1"])
    assert "cuda.bashrc" not in output and "no newline" not in output
    assert report(lab)["outcome"] == "ok"
    assert "ssh-failed" not in [found["code"] for found in report(lab)["findings"] if found["severity"] != "note"]


def test_arguments_and_variables_arrive_unchanged_and_secrets_stay_hidden(site):
    lab = site(2, sshd=[0])
    lab.start_sshd(1, bashrc=TALKATIVE)
    (lab.work / "hostfile").write_text("node0 slots=4\nnode1 slots=2\n")
    (lab.work / ".deepspeed_env").write_text(f"MY_API_KEY={SECRET}\nSPACED='a b'\nHOSTNAME=node0\nAT=/x:$HOME\n")
    awkward = ["two words", "$(touch owned)", 'it\'s "quoted"', "", "a\nb", "--", "*", "caf\udce9", "wait"]
    flags = ["--run_dir", "run", "--hostfile", "hostfile", "--include", "node0:3@node1", "--forward_env", "MINE"]
    flags += ["--notify", f"http://127.0.0.1:9/{SECRET}"]
    here = {"NCCL_DEBUG": "WARN", "MINE": "$x y", "OTHER": "1", "POD_IP": "here", "CUDA_VISIBLE_DEVICES": "7"}
    starter = lab.type(["rankcall", "deepspeed", *flags, "tell.py", *awkward], on=1, HF_TOKEN=SECRET, **here)
    wait_until(lambda: len(lab.ranks()) == 3 or starter.poll() is not None, "the ranks")
    commands = [command for command in leftovers(lab) if command != " ".join(psutil.Process(starter.pid).cmdline())]
    starter.send_signal(signal.SIGINT)
    assert starter.wait(TIMEOUT) == 130, lab.output

    assert lab.places("LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR") == [
        ("node0", "0", "3", "198.51.100.10"),
        ("node1", "0", "4,5", "198.51.100.10"),
        ("node1", "1", "4,5", "198.51.100.10"),
    ]
    for rank in lab.ranks():
        env = rank["env"]
        assert rank["argv"] == [f"--local_rank={env['LOCAL_RANK']}", *awkward]
        assert rank["cwd"] == str(lab.work)
        sent = [env.get(name) for name in ("NCCL_DEBUG", "MINE", "SPACED", "MY_API_KEY", "HF_TOKEN", "OTHER")]
        assert sent == ["WARN", "$x y", "a b", SECRET, SECRET, None]
        assert env.get("POD_IP") == {"node1": "node1"}.get(rank["host"])
        assert "HOSTNAME" not in env
        assert env["AT"] == f"/x:{env['HOME']}"
        assert f"[{rank['host']}] hello from rank {env['RANK']}\n" in lab.output
    assert not (lab.work / "owned").exists()

    written = [contents(lab.work / "run").decode(errors="replace")]
    token = lab.ranks()[0]["env"].get("RANKCALL_TOKEN", SECRET)
    assert not [text for text in [*commands, *written, lab.output] if SECRET in text or token in text]
    assert [path.read_text() for path in lab.work.glob("signal-*")] == ["SIGINT"] * 3
    assert report(lab)["findings"][0]["code"] == "interrupted"
    wait_until(lambda: not leftovers(lab), "everything to end")


def test_upload_left_by_a_successful_job_outlives_the_connection(site):
    lab = site(2)
    upload = "until [ -e go ]; do sleep 0.05; done; echo last part; touch uploaded-$RANK"
    (lab.work / "job.py").write_text(f"import subprocess; subprocess.Popen(['sh', '-c', {upload!r}])")
    lab.run("rankcall launch --run_dir run --hosts node0,node1 --cpu job.py")
    (lab.work / "go").touch()
    wait_until(lambda: len(list(lab.work.glob("uploaded-*"))) == 2, "the uploads")
    wait_until(lambda: (lab.work / "run/background-node1.log").read_text() == "last part\n", "the upload's output")


@pytest.mark.parametrize(
    "variables",
    [{"PBS_JOBID": "7.head", "PBS_NODEFILE": "nodes"}, {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "node0 2 node1 2"}],
    ids=["PBS", "LSF"],
)
def test_a_batch_script_of_pbs_or_lsf_starts_every_host_with_its_variables(site, variables):
    lab = site(2)
    (lab.work / "nodes").write_text("node0\nnode0\nnode1\nnode1\n")
    lab.run("rankcall launch --cpu tell.py", DATA_DIR="/data", **variables)
    assert lab.places("WORLD_SIZE", "DATA_DIR") == [("node0", "2", "/data"), ("node1", "2", "/data")]


def test_killing_the_starting_command_leaves_nothing_running(site):
    lab = site(2)
    starter = lab.type(WAITING)
    wait_until(lambda: len(lab.ranks()) == 2 or starter.poll() is not None, "the ranks")
    assert len(lab.ranks()) == 2, lab.output
    starter.kill()
    starter.wait()
    wait_until(lambda: not leftovers(lab), "everything to end")
    assert [path.read_text() for path in lab.work.glob("signal-*")] == ["SIGTERM"] * 2


def test_a_remote_ranks_failure_ends_the_starters_output(site):
    lab = site(2)
    output = lab.run(WAITING.replace("wait", "raise"), status=1)
    cause = report(lab)["findings"][0]
    assert (cause["code"], cause["nodes"], cause["ranks"]) == ("rank-crashed", ["node1"], [1])
    assert "the batch is empty" in output[output.rindex("\nerror[rank-crashed]") :]


def test_a_cut_connection_is_named_and_ends_the_job_everywhere(site):
    lab = site(2)
    starter = lab.type(WAITING)
    wait_until(lambda: len(lab.ranks()) == 2 or starter.poll() is not None, "the ranks")
    (client,) = [child for child in psutil.Process(starter.pid).children() if "node1" in child.cmdline()]
    client.kill()
    assert starter.wait(TIMEOUT) == 1
    cause = report(lab)["findings"][0]
    assert (cause["code"], cause["nodes"]) == ("ssh-failed", ["node1"])
    wait_until(lambda: not leftovers(lab), "everything to end")


def test_check_runs_on_the_hosts_too(site):
    lab = site(2)
    output = lab.run("rankcall check --run_dir run --cpu --hosts node0,node1")
    assert len(re.findall(r"check +node +result", output)) == 1
    assert {check["node"] for check in report(lab)["checks"]} >= {"node0", "node1"}


def test_a_script_that_one_host_lacks_stops_the_others_at_once(site):
    lab = site(2, sshd=[0])
    (lab.work / "code").mkdir()
    shutil.copy(lab.work / "tell.py", lab.work / "code")
    lab.start_sshd(1, hidden=[lab.work / "code"])
    lab.run(WAITING.replace("tell.py", "code/tell.py"), status=2)
    cause = report(lab)["findings"][0]
    assert cause["summary"] == "the script code/tell.py does not exist"
    assert "on node1" in cause["evidence"][0]


def test_the_setup_script_and_the_ssh_port_are_used(site):
    lab = site(1, sshd=[])
    lab.start_sshd(0, "Port 2222")
    (lab.work / "hostfile").write_text("node0 slots=1\n")
    (lab.work / "setup.sh").write_text("echo activating; [[ -z $1 ]] && export ACTIVATED=yes\n")
    lab.run("rankcall deepspeed -H hostfile --force_multi --ssh_port 2222 --venv_script ./setup.sh tell.py")
    assert lab.places("ACTIVATED") == [("node0", "yes")]


@pytest.mark.fires("ssh-failed")
def test_each_host_that_cannot_be_started_is_named_with_its_cause(site):
    lab = site(7, sshd=[0])
    lab.start_sshd(2, f"HostKey {lab.folder}/user_key", "HostKeyAlgorithms ssh-ed25519")
    lab.start_sshd(3, "AuthorizedKeysFile none")
    lab.start_sshd(4, hidden=[lab.work])
    lab.start_sshd(5, hidden=[Path(sys.executable).parent])
    lab.start_sshd(6, hidden=[copy for folder in sys.path if (copy := Path(folder, "rankcall")).is_dir()])
    (lab.work / "inner").mkdir()
    causes = {
        "nowhere": "its name is unknown",
        "node1": "the connection was refused",
        "node2": "its host key has changed",
        "node3": "would ask for a password",
        "node4": f"it has no directory {lab.work}/inner",
        "node5": f"it has no Python at {sys.executable}",
        "node6": "cannot load rankcall there",
    }
    untold = dict(causes)
    while untold:  # One run names them all, unless a busy machine makes a host too late for the message.
        command = f"cd inner && exec rankcall launch --run_dir ../run --hosts node0,{','.join(untold)} --cpu ../tell.py"
        output = lab.run(["sh", "-c", command], status=1)
        found = report(lab)["findings"][0]
        assert found["code"] == "ssh-failed" and found["nodes"], output
        for host in found["nodes"]:
            assert re.search(f"{host} could not be started over ssh: .*{re.escape(untold.pop(host))}", output)
    assert not list(lab.work.rglob("rank-*"))
    wait_until(lambda: not leftovers(lab), "everything to end")


def test_an_unknown_host_key_is_not_asked_about(site):
    lab = site(1)
    (lab.folder / "known_hosts").write_text("")
    assert "its host key is not known" in lab.run("rankcall launch --hosts node0 --cpu tell.py", status=1)


def test_a_shell_that_waits_for_input_is_reported_with_what_it_printed(site):
    lab = site(1, sshd=[])
    lab.start_sshd(0, bashrc="echo 'Which project?'; read answer\n")
    output = lab.run("rankcall launch --join_timeout 6 --hosts node0 --cpu tell.py", status=1)
    assert "waiting for ssh to start rankcall on node0" in output
    assert "had not answered from there after 6 s" in output and "Which project?" in output


def test_the_talkative_shell_case_trains_with_zero_from_the_second_host(site):
    lab = site(2, sshd=[])
    # DeepSpeed compiles an extension at first use; the hosts share the developer's copy of it.
    cache = {"XDG_CACHE_HOME": os.path.expanduser("~/.cache"), "RANKCALL_FORWARD_ENV": "XDG_CACHE_HOME"}
    cache |= {name: os.environ[name] for name in ("XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR") if name in os.environ}
    for node in (0, 1):
        lab.start_sshd(node, bashrc=TALKATIVE)
    shutil.copytree(CASE, lab.work, dirs_exist_ok=True)
    flags = "--config_file config.yaml --cpu --num_processes 4 --mixed_precision no"
    lab.run(f"rankcall accelerate launch {flags} zero.py", on=1, POD_IP="node1", **cache)
    lab.assert_trained(["node0", "node0", "node1", "node1"])
    assert [rank["zero_stage"] for rank in lab.ranks()] == [2] * 4
    assert set(lab.places("MASTER_ADDR", "MASTER_PORT", "POD_IP")) == {
        ("node0", "198.51.100.10", "45459", "node0"),
        ("node1", "198.51.100.10", "45459", "node1"),
    }
    assert not (lab.work / ".deepspeed_env").exists()
