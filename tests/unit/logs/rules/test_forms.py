"""Model-composed logs of one fault in the forms that launchers, wrappers and pastes give it."""
# ruff: noqa: E501 (Messages are kept whole, so that a search finds them.)

import random
from itertools import chain

import pytest

from support import log_messages as m
from support.log_messages import C10D, DONE, PACKAGES, STEPS, labelled, torchrun_fails, traceback
from support.logs import explain_text, verdict

ERROR = "KeyError: 'labels'"
IN_MAIN = traceback(ERROR).replace("<module>", "main")
TRAILER = "".join(f"wandb:   metric/{number} 0.5\n" for number in range(60))
CHATTER = "".join(f"shutting down part {number}\n" for number in range(60))
RICH = f"""╭───────────────────── Traceback (most recent call last) ──────────────────────╮
│ /home/user/train.py:88 in <module>                                           │
│                                                                              │
│ ❱ 88 │   train(model)                                                        │
╰──────────────────────────────────────────────────────────────────────────────╯
{ERROR}
"""
NOTEBOOK = f"""---------------------------------------------------------------------------
KeyError                                  Traceback (most recent call last)
Cell In[3], line 1
----> 1 train(model)

File ~/train.py:88, in train(model)
     87 for batch in loader:
---> 88     batch["labels"]

{ERROR}
"""
RAY = f"""Traceback (most recent call last):
  File "/home/user/main.py", line 5, in <module>
    ray.get(task)
  File "{PACKAGES}/ray/_private/worker.py", line 2771, in get
    raise value.as_instanceof_cause()
ray.exceptions.RayTaskError(KeyError): ray::Worker.fit() (pid=7, ip=198.51.100.11, actor_id=1c, repr=<Worker object at 0x7f>)
  File "/home/user/train.py", line 88, in fit
    batch["labels"]
{ERROR}
"""
GROUP = f"""  + Exception Group Traceback (most recent call last):
  |   File "/home/user/main.py", line 5, in <module>
  |     run()
  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)
  +-+---------------- 1 ----------------
{labelled("    | ", IN_MAIN)}    +------------------------------------
"""
CHECKPOINT = traceback(
    f"torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([0])\n"
    f"{IN_MAIN.replace('last):', 'last): (RANK 0)')}",
    0,
)
SPAWNED = "Process SpawnProcess-1:\n" + traceback(ERROR, None, ("/home/user/train.py", "run")).replace(
    "<module>", "_bootstrap"
)

# fmt: off
ONE_ERROR = {
    "rich": RICH + m.deepspeed_fails(1),
    "rich, from two ranks": RICH * 2 + torchrun_fails(0, 1, ranks=2, old=True),
    "a notebook": NOTEBOOK,
    "Ray's driver": RAY,
    "an exception group": GROUP,
    "a distributed checkpoint's wrapper": CHECKPOINT + torchrun_fails(0, 1),
    "Hydra, and a tracker's summary": STEPS + "Error executing job with overrides: []\n" + IN_MAIN
        + "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n" + TRAILER,
    "a tracker's summary of the loss": STEPS + traceback(ERROR) + "wandb: Run summary:\nwandb:  epoch 1\nwandb:  loss 0.5\nwandb:  train_loss 0.5\nwandb:  step 7\n",
    "a paste that lost its indentation": "".join(line.lstrip() for line in (traceback(ERROR) + torchrun_fails(1, 1, old=True)).splitlines(True)),
    "a paste that lost its angle brackets": traceback(ERROR).replace("<module>", "") + CHATTER,
    "a paste that begins in the traceback": traceback(ERROR, 1).partition("\n")[2] + torchrun_fails(1, 1),
    "a paste that begins at the error": f"[rank1]: {ERROR}\n" + torchrun_fails(1, 1),
    "a paste that lost its line breaks": " ".join((traceback(ERROR) + torchrun_fails(1, 1, old=True)).split()) + "\n",
    "a paste in backticks": f"`{traceback(ERROR)}`\n",
    "a paste with a question after it": f"```\n{traceback(ERROR)}```\nIt works with batch size 2 at step 1, loss 3.2, epoch 1.\n",
    "torchrun's --tee on a later torch": labelled("[default1]:", traceback(ERROR, 1)) + torchrun_fails(1, 1),
    "a logger's prefix on every line": labelled("ERROR 03-11 10:00:00 [executor.py:522] ", IN_MAIN),
    "a cloud's prefix, from the middle of the traceback": labelled("2025-03-11 10:00:00 [algo-1] ", traceback(ERROR).partition("\n")[2]),
    "a cloud's prefix, with tabs": labelled("1741687200000\tworker-0\t", traceback(ERROR, 1) + torchrun_fails(1, 1)),
    "MPI's prefix": labelled("[1,1]<stderr>:", traceback(ERROR)),
    "a process of the script's own": STEPS + SPAWNED,
    "the script logs it and exits": "2025-03-11 10:00:00 ERROR training failed\n" + IN_MAIN + CHATTER + torchrun_fails(1, 1),
    "an error in the clean-up": traceback(ERROR, 1) + labelled("[rank1]: ", "\nDuring handling of the above exception, another exception occurred:\n\n")
        + traceback(m.PEER_CLOSED, 1, (C10D, "barrier")) + torchrun_fails(1, 1),
    "a loader's worker": traceback("KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal " + IN_MAIN, 1) + torchrun_fails(1, 1),
    "a loader's worker, cut in its own traceback": traceback(ERROR, 1) + labelled("[rank1]: ", "Original " + IN_MAIN.rpartition("\n    ")[0]),
    "a thread's error beside it": "".join(traceback("ConnectionResetError: [Errno 104]", None, ("/usr/lib/python3.10/threading.py", "_bootstrap_inner")).replace("<module>", "f")
        for _ in range(2)) + traceback(ERROR) + m.deepspeed_fails(1),
    "a worker that died, and said why": traceback(ERROR, None, ("/usr/lib/python3.10/multiprocessing/spawn.py", "spawn_main"))
        + traceback("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly", 1) + torchrun_fails(1, 1),
    "srun's clean-up after it": traceback(ERROR, 1) + m.cancelled("TASK FAILURE"),
    "launchers that share a node": traceback(ERROR) * 2 + torchrun_fails(0, 1, ranks=1) + torchrun_fails(0, 1, ranks=1).replace(" 900 ", " 950 ").replace("1000", "2000"),
    "another node goes on until the time limit": traceback(ERROR, 5) + torchrun_fails(1, 1, first=4, host="gpu-b") + STEPS + m.cancelled("TIME LIMIT"),
    "Windows": traceback(ERROR).replace("/home/user/", "C:\\Users\\me\\"),
}

ENDINGS = {
    "PBS's time limit": ("interrupted", STEPS + "=>> PBS: job killed: walltime 3620 exceeded limit 3600\n"),
    "PBS's memory limit": ("host-out-of-memory", STEPS + "=>> PBS: job killed: mem 9000kb exceeded limit 8000kb\n"),
    "LSF's time limit": ("interrupted", STEPS + "TERM_RUNLIMIT: job killed after reaching LSF run time limit.\n"),
    "LSF's memory limit": ("host-out-of-memory", STEPS + "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.\n"),
    "a later Slurm's time limit": ("interrupted", STEPS + "[2025-03-11T13:00:09.004] error: *** JOB 7 ON gpu-a CANCELLED AT 2025-03-11T13:00:09 DUE TO TIME LIMIT ***\n"),
    "Open MPI's word of a signal": ("rank-killed", STEPS + "mpirun noticed that process rank 2 with PID 0 on node gpu-a exited on signal 9 (Killed).\n"),
    "Cray's word of a signal": ("rank-crashed", STEPS + "gpu-a.example.org: rank 2 died from signal 11 and dumped core\n"),
    "no such script": ("rank-crashed", "/opt/env/bin/python: can't open file '/home/user/train.py': [Errno 2] No such file or directory\n" + torchrun_fails(0, 2)),
    "no such launcher": ("config-invalid", "run.sh: line 9: torchrun: command not found\n"),
    "a comment on a missing tool": (None, "run.sh: line 2: module: command not found\n" + STEPS),
    "Ray's memory monitor": ("host-out-of-memory", traceback("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.")),
    "a kernel's assertion, and an abort": ("rank-crashed", "Indexing.cu:1289: indexSelectLargeIndex: block: [1,0,0], thread: [0,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"),
    "a traceback without its last line": ("rank-crashed", traceback("")),
    "a launcher that was still stopping its ranks": ("cause-unknown", STEPS + torchrun_fails(0, 1).partition("E0311")[0]),
    "Lightning's word of Ctrl-C": ("interrupted", STEPS + "Detected KeyboardInterrupt, attempting graceful shutdown ...\n"),
    "NCCL's error without torch's": ("gpu-duplicate", "ncclInvalidUsage: x\nncclInternalError: Internal check failed.\nLast error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 17000\n"),
    "a host name of digits": ("name-unresolvable", "[E socket.cpp:753] [c10d] The client socket has failed to connect to any network address of (4242, 29500).\n"),
    "tyro's refusal": ("config-invalid", "│ Unrecognized options: --training.step=9   │\n" + torchrun_fails(0, 2)),
    "Hydra's refusal": ("config-invalid", "Could not override 'trainer.step'.\nTo append to your config use +trainer.step=9\n"),
    "port 0": ("config-invalid", m.launcher_error("DistNetworkError: The client socket has timed out after 600s while trying to connect to (127.0.0.1, 0).")),
    "no rendezvous": ("main-unreachable", m.launcher_error("api.RendezvousConnectionError: The connection to the C10d store has failed.")),
    "a later NCCL backend's timeout": ("cause-unknown", STEPS + traceback("torch.distributed.DistBackendError: Operation timed out after 600000 ms", 1, (C10D, "barrier")) + torchrun_fails(1, 1)),
}

HEALTHY = {
    "a sample that failed to load, at the end of a log that was cut": STEPS + IN_MAIN + "skipping that sample\n" + STEPS[:30] + "\n",
    "a warning that quotes a traceback": "W0311 10:00:00.100000 900 torch/_dynamo/convert_frame.py:1233] WON'T CONVERT forward\n"
        + labelled("W0311 10:00:00.100000 900 torch/_dynamo/convert_frame.py:1233] ", IN_MAIN) + "compiled\n",
    "a temporary folder on NFS": STEPS + traceback("OSError: [Errno 16] Device or resource busy: '.nfs0001'", None,
        ("/usr/lib/python3.10/multiprocessing/util.py", "_run_finalizers"), ("/usr/lib/python3.10/multiprocessing/util.py", "_remove_temp_dir")).replace("<module>", "f"),
    "an exit handler": STEPS + "Exception ignored in atexit callback: <function f>\n" + IN_MAIN,
    "a tracker's thread, chained": STEPS + "Exception in thread Thread-1:\n" + IN_MAIN + "\nDuring handling of the above exception, another exception occurred:\n\n" + IN_MAIN,
    "logging's own error": STEPS + "--- Logging error ---\n" + IN_MAIN + 'Call stack:\n  File "/home/user/train.py", line 9, in <module>\n    log()\nMessage: \'x\'\nArguments: ()\n',
    "a stack that a warning prints": STEPS + '  File "/home/user/train.py", line 9, in <module>\n    log()\nUserWarning: slow\n',
    "the script's source at the head of its log": "try:\n    run()\nexcept RuntimeError:\n    raise ValueError('x')\n" + STEPS + DONE,
    "the store's warning as the ranks exit": STEPS + "[rank1]:[W311 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3): failed to recv, got 0 bytes\nException raised from recvBytes at Utils.hpp:678 (most recent call first):\n",
    "the rendezvous closes after the end": STEPS + DONE + "W0311 10:00:00.100000 900 dynamic_rendezvous.py:1292] The node 'gpu-b_9_0' has failed to send a keep-alive heartbeat to the rendezvous '7' due to an error of type RendezvousConnectionError.\n",
    "Slurm ends a step that ran beside the training": STEPS + DONE + m.cancelled().replace("JOB 7", "STEP 7.0") + "srun: error: gpu-a: task 0: Killed\n",
    "a helper process aborts at the end": STEPS + DONE + "terminate called without an active exception\n",
    "the resource tracker's complaint": STEPS + traceback("KeyError: '/psm_1'", None, ("/usr/lib/python3.10/multiprocessing/resource_tracker.py", "main")).replace("<module>", "f"),
}
# fmt: on


@pytest.mark.parametrize("name", ONE_ERROR)
def test_error_is_found_in_any_form(tmp_path, name):
    report = explain_text(tmp_path, ONE_ERROR[name])
    assert verdict(report)[0] == "rank-crashed"
    assert report.findings[0].summary.endswith(f"raised {ERROR}")


@pytest.mark.parametrize("name", ENDINGS)
def test_ending_is_known(tmp_path, name):
    code, log = ENDINGS[name]
    assert (verdict(explain_text(tmp_path, log)) or [None])[0] == code


@pytest.mark.parametrize("name", HEALTHY)
def test_error_that_ends_nothing_is_no_failure(tmp_path, name):
    assert verdict(explain_text(tmp_path, HEALTHY[name])) is None


def pieces(module, name, message):
    """A traceback in the pieces in which Python writes it."""
    frames = [(88, "<module>", "main()"), (40, "main", "loss = model(batch)"), (12, "forward", "return self.head(x)")]
    written = [
        (f'  File "/home/user/train.py", line {line}, in {at}\n', "    ", text, "\n") for line, at, text in frames
    ]
    return ["Traceback (most recent call last):\n", *chain(*written), *module, name, ": ", message, "\n"]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    "error", [((), "KeyError", "'labels'"), (("json.decoder", "."), "JSONDecodeError", "Expecting value: line 1")]
)
def test_error_that_four_ranks_wrote_at_once_is_recovered(tmp_path, error, seed):
    ranks, rng = [pieces(*error) for _ in range(4)], random.Random(seed)
    mixed = [rank.pop(0) for rank in ranks]
    while ranks := list(filter(None, ranks)):
        mixed.append(rng.choice(ranks).pop(0))
    cause = explain_text(tmp_path, "".join(mixed) + torchrun_fails(0, 1, old=True)).findings[0]
    assert cause.summary.endswith(f"{error[1]}: {error[2]}")
    assert [place.line for place in cause.locations] == [12]


def test_exit_with_no_traceback_quotes_the_last_output(tmp_path):
    log = STEPS + "Loss is nan, stopping training\n" + torchrun_fails(1, 1)
    assert any(
        line.endswith("Loss is nan, stopping training") for line in explain_text(tmp_path, log).findings[0].evidence
    )


def test_earlier_launch_of_a_script_that_failed_too_is_shown(tmp_path):
    first = traceback("OSError: [Errno 28] No space left on device", 1) + torchrun_fails(1, 1)
    second = traceback(
        "FileNotFoundError: [Errno 2] No such file or directory: 'model.pt'", 1, line=9
    ) + torchrun_fails(1, 1)
    report = explain_text(
        tmp_path, first + second.replace(" 900 ", " 950 ").replace("10:00:00", "10:00:20").replace(" 100", " 200")
    )
    assert [(one.code.value, one.is_error) for one in report.findings] == [("rank-crashed", True), ("disk-full", False)]


def test_signal_that_ends_a_later_run_is_not_hidden_by_an_earlier_crash(tmp_path):
    log = traceback(ERROR) + torchrun_fails(0, 1, old=True) + STEPS + m.signalled(1)
    assert verdict(explain_text(tmp_path, log)) == ("interrupted", [])
