"""Model-composed logs that end in other ways than a launcher's report, or hold several runs."""
# ruff: noqa: E501 (Messages are kept whole, so that a search finds them.)

import pytest

from rankcall.diagnose.remedies import Remedy
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.report.terminal import render

from support import log_messages as m
from support.log_messages import C10D, DONE, PACKAGES, STEPS, labelled, torchrun_fails, traceback, watchdog
from support.logs import explain_text, verdict

CPP = "[rank{0}]:[E311 10:10:00.1 ProcessGroupNCCL.cpp:1515] [PG ID 0 PG GUID 0(default_pg) Rank {0}] "
ASYNC_ERROR = (
    "[E311 10:10:00.1 ProcessGroupNCCL.cpp:550] [Rank 0] Collective WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=4, "
    "NumelOut=4, Timeout(ms)=600000) raised the following async exception: NCCL error: unhandled system error\n"
)
LOST_PEER = "gpu-a:7:9 [0] misc/socket.cc:72 NCCL WARN socketProgress: Connection closed by remote peer gpu-b<46776>\n"
OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU {}; 15.78 GiB total capacity)"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n"
IN_STORE = (f"{PACKAGES}/torch/distributed/rendezvous.py", "_create_c10d_store")
SPAWN = "/usr/lib/python3.10/multiprocessing/spawn.py", "_main"
BARRIER = "INFO:root:Waiting in store based barrier to initialize process group for rank: 0, key: k:1 (world_size=8, worker_count=7, timeout=0:30:00)\n"


def steps_at(*times):
    return "".join(f"2025-03-11 {time} INFO step {step} loss 1.5\n" for step, time in enumerate(times, 1))


def starts(day):
    return f"W03{day} 09:00:00.100000 900 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable for each process to be 1\n"


def second_run(text):
    return starts(12) + text.replace("0311 ", "0312 ")


def caught(error):
    return traceback(error, None, (C10D, "f")).replace("<module>", "reward")


# fmt: off
CAUSES = {
    "a fatal message with no launcher's report": (("gpu-fault", [5]),
        STEPS + CPP.format(5) + "Process group watchdog thread terminated with exception: CUDA error: uncorrectable ECC error\n"),
    "an error of NCCL's in mid-training": (("cause-unknown", []), STEPS + ASYNC_ERROR),
    "the same as the ranks exit": (None, STEPS + DONE + ASYNC_ERROR),
    "a lost peer, and then nothing": (("node-lost", []), "loading data\n" + LOST_PEER),
    "the same after the training": (None, STEPS + LOST_PEER),
    "the launcher is killed": (("node-lost", []), STEPS + "run.sh: line 9: 4242 Killed                  torchrun train.py\n"),
    "a script is killed": (("rank-killed", []), STEPS + "run.sh: line 9: 4242 Killed                  python train.py\n"),
    "torch's monitor ends a rank": (("rank-stuck", []),
        STEPS + CPP.format(1) + "ProcessGroupNCCL's watchdog got stuck for 480 seconds\n" + torchrun_fails(1, -6)),
    "the absent rank waits in another group": (("collective-mismatch", [0]),
        watchdog(1, 70, "BROADCAST") + watchdog(2, 70, "BROADCAST") + m.dump_signal(0, 69)
        + traceback(m.PEER_CLOSED, 0, (C10D, "all_gather")) + torchrun_fails(1, -6, ranks=3)),
    "a barrier is an all-reduce to NCCL": (("cause-unknown", []),
        STEPS + watchdog(1, 70) + traceback(m.PEER_CLOSED, 0, (C10D, "barrier")) + torchrun_fails(1, -6, ranks=2)),

    "hung until the time limit": (("job-stalled", []), steps_at("11:02:00", "11:02:20", "11:02:40") + m.cancelled("TIME LIMIT")),
    "trained until the time limit": (("interrupted", []), steps_at("12:59:20", "12:59:40", "13:00:00") + m.cancelled("TIME LIMIT")),
    "the script's clock is in another zone": (("interrupted", []), steps_at("10:59:20", "10:59:40", "11:00:00") + m.cancelled("TIME LIMIT")),
    "ranks ignore Ctrl-C": (("job-stalled", []),
        STEPS + m.signalled(2) + "Unable to shutdown process 1001 via Signals.SIGINT, forcefully exiting via Signals.SIGKILL\n"),
    "Ctrl-C while the ranks meet": (("node-missing", []), traceback("KeyboardInterrupt", None, IN_STORE)),
    "errors that follow Ctrl-C": (("interrupted", []),
        STEPS + traceback("KeyboardInterrupt") + traceback("RuntimeError: release unlocked lock")),
    "Ctrl-C that follows an error": (("rank-crashed", []), STEPS + traceback("KeyError: 'x'") + traceback("KeyboardInterrupt")),
    "still waiting for the last rank": (("node-missing", []), BARRIER * 3),
    "the last rank came": (None, BARRIER * 3 + STEPS),

    "tied by its GPU": (("gpu-out-of-memory", [2]), traceback(OOM.format(2)) + m.deepspeed_fails(1)),
    "GPU 0 may be any rank's": (("gpu-out-of-memory", []), traceback(OOM.format(0)) + m.deepspeed_fails(1)),
    "tied by its pid": (("gpu-duplicate", [1]),
        m.nccl_starts("gpu-a", "eth0", "198.51.100.11", 1, route="P2P/IPC")
        + "gpu-a:701:9 [0] init.cc:573 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 17000\n"),
    "tied by spawn's own line, and not to its orphans": (("rank-crashed", [1]),
        "-- Process 1 terminated with the following error:\n" + traceback("cv2.error: empty image")
        + traceback("_pickle.UnpicklingError: pickle data was truncated", None, SPAWN)),

    "the script refuses a flag": (("config-invalid", []), "train.py: error: argument --lr: expected one argument\n" + m.deepspeed_fails(2)),
    "the OOM killer takes a rank's child": (("host-out-of-memory", [1]),
        traceback("RuntimeError: One of the subprocesses has abruptly died during map operation.", 1) + torchrun_fails(1, 1) + OOM_KILL),
    "a closed terminal takes the loader first": (("rank-killed", [1]),
        traceback("RuntimeError: DataLoader worker (pid 7) is killed by signal: Hangup. ", 1)),
    "a bar with no total": (("rank-busy", [0]), "Generating train split: 909 examples [17:11, 11.78 examples/s]\n"
        + "".join(watchdog(rank, 876) for rank in (1, 2, 3)) + torchrun_fails(1, -6)),
    "errors that Ray's actors catch": (None, labelled("(Worker pid=7) ", caught("ValueError: no answer"))),
    "the GPU is full from the start": (("stale-state", []),
        traceback("RuntimeError: CUDA error: out of memory", 1, (f"{PACKAGES}/torch/cuda/__init__.py", "set_device"))),

    "Ctrl-C, and then a run that crashes": (("rank-crashed", [1]),
        starts(11) + m.signalled(2) + second_run(traceback("KeyError: 'x'", 1) + torchrun_fails(1, 1))),
    "a crash, and then a run that trains": (None, starts(11) + traceback("KeyError: 'x'", 1) + torchrun_fails(1, 1) + second_run(STEPS)),
    "a crash, and then a run that trains and is killed": (("rank-killed", []),
        starts(11) + traceback("KeyError: 'x'", 1) + torchrun_fails(1, 1) + second_run(STEPS + "Killed\n")),
    "two nodes' logs in one file are one run": (("rank-crashed", [1]),
        starts(11) + traceback("KeyError: 'x'", 1) + torchrun_fails(1, 1) + starts(11) + m.signalled(15)),
}

# Messages of newer NCCL, CUDA and Triton, each with its code and its remedy if it has one.
MESSAGES = {
    "ncclOsSocketPollConnect: connect to 198.51.100.11<40417> returned Connection timed out, exceeded error retry count": ("data-path-blocked", None),
    "NET/OFI Request 0x7f completed with error. RC: 5. Error: 13": ("rdma-fault", None),
    "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152": ("rank-crashed", Remedy.NO_NVLS),
    "Failed to CUDA calloc async 4 bytes": ("gpu-out-of-memory", None),
    "Cuda failure 'Invalid access of peer GPU memory over nvlink or a hardware error'": ("gpu-fault", None),
    "Cuda failure 'no kernel image is available for execution on the device'": ("rank-crashed", Remedy.BUILD_FOR_THIS_GPU),
    "Cuda failure 'an illegal memory access was encountered'": ("rank-crashed", Remedy.ASYNCHRONOUS_CUDA),
    "RuntimeError: CUDA driver error: out of memory": ("gpu-out-of-memory", None),
    "RuntimeError: Triton Error [CUDA]: out of memory": ("gpu-out-of-memory", None),
}
# fmt: on


@pytest.mark.parametrize("name", CAUSES)
def test_log_gets_its_cause(tmp_path, name):
    expected, log = CAUSES[name]
    assert verdict(explain_text(tmp_path, log)) == expected


@pytest.mark.parametrize("message", MESSAGES)
def test_message_is_known(tmp_path, message):
    code, remedy = MESSAGES[message]
    error = traceback(message, 1) if message.startswith("RuntimeError") else m.nccl_error(message, 1)
    cause = explain_text(tmp_path, error + torchrun_fails(1, 1)).findings[0]
    assert cause.code.value == code
    assert remedy is None or cause.fix == remedy.value


@pytest.mark.parametrize(
    ("xid", "code"), [(94, "gpu-fault"), (140, "gpu-fault"), (149, "gpu-fault"), (31, "rank-crashed")]
)
def test_xid_is_the_hardwares_or_the_programs(tmp_path, xid, code):
    crash = traceback("RuntimeError: CUDA error: unspecified launch failure", 1) + torchrun_fails(1, 1)
    assert verdict(explain_text(tmp_path, crash, f"NVRM: Xid (PCI:0000:3b:00): {xid}, pid=7\n"))[0] == code


def test_exception_that_a_library_logged_gives_way_to_the_one_that_nothing_caught(tmp_path):
    log = labelled("[rank0]: ", caught("RuntimeError: no fake kernel")) + traceback("KeyError: 'x'", 0)
    assert "KeyError" in explain_text(tmp_path, log + torchrun_fails(0, 1)).findings[0].summary


def test_last_line_that_ranks_wrote_at_once_is_read_once(tmp_path):
    start = traceback("").rstrip() + "\n"
    log = start * 2 + "ValueErrorValueError: : the vocabulary has no padding tokenthe vocabulary has no padding token\n"
    cause = explain_text(tmp_path, log + torchrun_fails(0, 1, old=True)).findings[0]
    assert cause.summary.endswith("raised ValueError: the vocabulary has no padding token")


def test_node_that_reached_the_exit_barrier_has_left_early(tmp_path):
    left = (
        "[rank1]:[W311 10:00:00.1 x.cpp:1] bye\nE0311 10:10:00.100000 900 api.py:992] Error waiting on exit barrier.\n"
    )
    assert verdict(explain_text(tmp_path, STEPS + watchdog(0, 900), left)) == ("rank-left-early", [1])


@pytest.mark.parametrize("certainty", Certainty)
def test_finding_as_the_terminal_prints_it_is_read_back(tmp_path, certainty):
    printed = Finding(code=Code.RANK_FROZEN, certainty=certainty, summary="rank 3 is stopped", fix="Resume it.")
    cause = explain_text(tmp_path, STEPS + render(printed)).findings[0]
    assert (cause.key, cause.certainty, cause.fix) == (printed.key, certainty, printed.fix)
