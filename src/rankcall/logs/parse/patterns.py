"""The messages that a log can show, in the wording of the programs that print them.

A pattern is tried only on lines that hold one of its anchors, and the middle of a long log is searched for anchors
alone. So an anchor must be rare in ordinary output. Every repetition is bounded, which keeps a line's cost linear.
"""

import re
from dataclasses import dataclass

from rankcall.diagnose.crash import host_signs, transport
from rankcall.diagnose.host.xids import XIDS
from rankcall.logs.model import SETTINGS, Kind


@dataclass(frozen=True, eq=False)  # Hashed by identity: a regex's own hash walks its whole program.
class Pattern:
    kind: Kind
    anchors: tuple[str, ...]
    regex: re.Pattern[str]


_PIECES = {
    "<N>": r"\d{1,12}",
    "<INT>": r"-?\d{1,12}",
    "<HOST>": r"[\w.-]{1,253}",
    "<WORD>": r"\S{1,253}",
    "<...>": r".{0,300}?",
}


def row(kind: Kind, anchors: str, regex: str = "") -> Pattern:
    """`anchors` are literal and separated by `|`. Without a regex, an anchor is the whole message."""
    regex = regex or "|".join(map(re.escape, anchors.split("|")))
    for name, piece in _PIECES.items():
        regex = regex.replace(name, piece)
    return Pattern(kind, tuple(anchors.split("|")), re.compile(regex))


# A remapped row (63) and corrected errors (92) end no job.
_FAULT_XIDS = "|".join(str(number) for number, xid in XIDS.items() if xid.is_hardware and number not in (63, 92))
_SETTING_NAMES = "|".join(name for names in SETTINGS.values() for name in names)

# fmt: off
_LAUNCHERS = [
    row(Kind.SETTING, _SETTING_NAMES,
        rf"\b(?P<name>{_SETTING_NAMES})[\"']?(?: {{0,40}}[=:] ?| )(?:\{{<...>'rank': )?[\"']?"
        r"(?P<value>(?!--)[^\s,\"'}]{1,253})"),
    row(Kind.OWN_VERDICT, "error[", r"^error\[(?P<code>[a-z2-]{1,40})\]: (?P<summary>.{1,400})"),
    row(Kind.OWN_VERDICT, "  fix: ", r"^  fix: (?P<fix>.{1,600})"),
    # torch/distributed/elastic
    row(Kind.STOPPING, "closing signal", r"Sending process (?P<pid><N>) closing signal (?P<signal>SIG\w{2,9})"),
    row(Kind.SIGNALLED, "closing signal", r"Sending process <N> closing signal (?P<signal>SIGINT|SIGHUP|SIGQUIT)"),
    row(Kind.WORKER_FAILED, "failed (exitcode",
        r"failed \(exitcode: (?P<status><INT>)\)(?: local_rank: (?P<local_rank><N>)(?: \(pid: (?P<pid><N>))?)?"),
    row(Kind.SUMMARY, "ChildFailedError|Root Cause (first observed"),
    row(Kind.SUMMARY_ROW, "host      :", r"^\s*host {6}: (?P<host><HOST>)"),
    row(Kind.SUMMARY_ROW, "(local_rank: ", r"rank {0,6}: (?P<rank><N>) \(local_rank: (?P<local_rank><N>)\)"),
    row(Kind.SUMMARY_ROW, "(pid: ", r"^\s*exitcode {0,2}: (?P<status><INT>) \(pid: (?P<pid><N>)\)"),
    row(Kind.SIGNALLED, "death signal", r"Received (?:Signals\.)?(?P<signal>\w{1,9}) death signal"),
    row(Kind.SIGNALLED, "got signal: ", r"Process <N> got signal: (?P<signal><N>)"),
    row(Kind.UNRESPONSIVE, "Unable to shutdown process",
        r"Unable to shutdown process (?P<pid><N>) via (?:Signals\.)?(?P<signal>\w{1,9})"),
    row(Kind.EXIT_BARRIER, "Error waiting on exit barrier"),
    row(Kind.RENDEZVOUS_LOST, "failed to send a keep-alive heartbeat|The connection to the C10d store has failed"),
    row(Kind.RENDEZVOUS_TIMEOUT, "RendezvousTimeoutError", r"RendezvousTimeoutError(?:$|:)"),
    row(Kind.FINISHED, "worker group successfully finished|Local worker group finished (WorkerState.SUCCEEDED"),
    # torch.multiprocessing.spawn
    row(Kind.WORKER_FAILED, "terminated with ",
        r"process (?P<local_rank><N>) terminated with (?:signal (?P<signal>SIG\w{2,9})|exit code (?P<status><N>))"),
    row(Kind.WORKER_FAILED, "terminated with the following",
        r"-- Process (?P<local_rank><N>) terminated with the (?P<spawned>following)"),
    # Lightning's own launcher
    row(Kind.WORKER_FAILED, "Child process with PID",
        r"\[rank: (?P<rank><N>)\] Child process with PID (?P<pid><N>) terminated with code (?P<status><INT>)"),
    row(Kind.SIGNALLED, "] Received SIGTERM: ", r"\[rank: <N>\] Received SIGTERM: (?P<signal><N>)"),
    row(Kind.SIGNALLED, "Detected KeyboardInterrupt, attempting graceful shutdown"),
    # deepspeed/launcher. The command in its last line is that of the last rank started, whichever rank failed.
    row(Kind.SPAWNED, "spawned with command", r"process (?P<pid><N>) spawned with command"),
    row(Kind.KILLING, "Killing subprocess", r"Killing subprocess (?P<pid><N>)"),
    row(Kind.SOME_WORKER_FAILED, "exits with return code", r"exits with return code = (?P<status><INT>)"),
    row(Kind.WORKER_SUCCEEDED, "exits successfully", r"Process (?P<pid><N>) exits successfully"),
    row(Kind.SIGNALLED, "Main process received", r"Main process received (?P<signal>SIG\w{2,9}), exiting"),
    row(Kind.SETTING, "Using IP address of", r"Using IP (?P<name>address) of (?P<value>.{1,253}?) for node"),
    row(Kind.SSH_FAILED, "not reachable via ssh", r"host=(?P<host><HOST>) was not reachable via ssh"),
    row(Kind.SSH_FAILED, "exit status 255", r"Command '\[?'?ssh<...> returned non-zero exit status 255"),
    row(Kind.SSH_FAILED, "' not installed", r"launcher '\w{1,20}' not installed"),
    # OpenSSH and pdsh
    row(Kind.SSH_FAILED, "ssh: connect to host|ssh: Could not resolve",
        r"ssh: (?:connect to host|Could not resolve hostname) (?P<host><HOST>)"),
    row(Kind.SSH_FAILED, "Permission denied (|Host key verification failed|rcmd: socket: Permission denied",
        r"(?:@(?P<host><HOST>): )?Permission denied \((?:publickey|gssapi|password)|Host key verification failed"
        r"|rcmd: socket: Permission denied"),
    row(Kind.SSH_FAILED, "ssh exited with exit code", r"(?P<host><HOST>): ssh exited with exit code (?:255|127)"),
    row(Kind.COMMAND_FAILED, "ssh exited with exit code", r"ssh exited with exit code (?P<status><N>)"),
    # subprocess, as Accelerate's simple launcher and torch.distributed.launch before 1.9 show it
    row(Kind.COMMAND_FAILED, "CalledProcessError: ",
        r"CalledProcessError: Command .{0,4000}?"
        r"(?:exit status (?P<status><N>)|died with <Signals\.(?P<signal>\w{3,12}))"),
    # srun says the same of a job that has ended, of busy nodes and of a controller that is down.
    row(Kind.BAD_SETTING, "Unable to create step for job|Unable to allocate resources",
        r"^srun: error: Unable to <...>(?:More processors requested|Requested node configuration|: Memory "
        r"|Job violates|[Ii]nvalid(?! job id))"),
    row(Kind.BAD_SETTING, "error: argument |error: unrecognized arguments|error: the following arguments are required"
        "|error: ambiguous option|error: one of the arguments",  # argparse, after a program's name of any words.
        r"^(?:\S{1,200}|[^:]{1,200}): error: (?:argument \S{1,200}: |unrecognized arguments|the following arguments"
        r"|ambiguous option|one of the arguments)"),
    # tyro, Hydra, absl, Click and Fire
    row(Kind.BAD_SETTING, "Unrecognized options: |Could not override '|FATAL Flags parsing error: "
        "|Error: No such option: |ERROR: Could not consume arg",
        r"^(?:│ )?(?P<refusal>(?:Unrecognized options: |Could not override '|FATAL Flags parsing error: "
        r"|Error: No such option: |ERROR: Could not consume arg)[^│]{0,300})"),
    row(Kind.RUN_START, "Setting OMP_NUM_THREADS environment variable for each|WORLD INFO DICT"
        "|The following values were not passed to `accelerate launch`"),
    row(Kind.RUN_START, "nohup: ignoring input", r"^(?P<anew>nohup): ignoring input"),
    # Open MPI and Cray's PALS. PALS also lists the ranks that it has stopped with SIGTERM.
    row(Kind.WORKER_FAILED, "noticed that process rank",
        r"noticed that process rank (?P<rank><N>) with PID <...> on signal (?P<signal><N>)"),
    row(Kind.WORKER_FAILED, " died from signal | exited with code ",
        r"\brank (?P<rank><N>) (?:died from signal (?!15)(?P<signal><N>)|exited with code (?!0|143)(?P<status><N>))"),
    row(Kind.COMMAND_FAILED, "detected that one or more processes exited with non-zero status"),
    # Open MPI gives the error code on a line of its own, and MPICH on the same line.
    row(Kind.MPI_ABORT, "MPI_ABORT was invoked on rank",
        r"MPI_ABORT was invoked on rank (?P<rank><N>)(?:<...>with errorcode (?P<status><INT>))?"),
    row(Kind.MPI_ABORT, "with errorcode |  Errorcode: ", r"^ {0,8}(?:with errorcode|Errorcode:) (?P<status><INT>)"),
    row(Kind.MPI_ABORT, "called MPI_Abort(", r"called MPI_Abort\(<WORD>, (?P<status><INT>)\) - process (?P<rank><N>)"),
    # bash, and slurmstepd for srun's command
    row(Kind.NO_PROGRAM, ": command not found|execve(): ",
        r"(?P<program>torchrun|accelerate|deepspeed|python3?|mpirun|srun): (?:command not found|No such file)"),
    row(Kind.SHELL_ERROR, ": command not found|: not found|: No such file or directory|: Permission denied"
        "|: cannot execute|: Is a directory|: syntax error|: Syntax error|: unexpected EOF while|: unbound variable"
        "|: bad substitution",
        r"^(?P<script>[^\s:]{1,400}): (?:-c: )?(?:line |(?=\d))(?P<line><N>): (?P<error>"
        r"(?P<fatal>[Ss]yntax error.{0,200}"
        r"|unexpected EOF.{0,200}|<WORD>: (?:unbound variable|bad substitution))|(?:exec: |cd: |source: )?"
        r"(?P<command>[^:]{1,400}): (?:(?:command )?not found|No such file or directory|Permission denied"
        r"|cannot execute|Is a directory))"),
]

_SCHEDULERS = [
    row(Kind.TASK_ENDED, "srun: error: ",
        r"srun: error: (?P<host><HOST>): tasks? (?P<tasks>[\d,-]{1,200}): "
        r"(?:Exited with exit code (?P<status><N>)|(?P<how>[A-Za-z ]{1,40}))"),
    row(Kind.CANCELLED, " CANCELLED AT ",
        r"\*\*\* (?P<what>JOB|STEP) <WORD> ON (?P<host><HOST>) CANCELLED AT <WORD>"
        r"(?: DUE TO (?P<why>[A-Z ]{1,40}))?"),
    row(Kind.CANCELLED, "PBS: job killed: walltime|TERM_RUNLIMIT: |TERM_OWNER: |TERM_PREEMPT: ",
        r"(?P<scheduler>PBS): job killed: (?P<why>walltime)|TERM_(?P<why2>RUNLIMIT|OWNER|PREEMPT): job killed"),
    row(Kind.OOM_KILL, "PBS: job killed: |TERM_MEMLIMIT: ", r"PBS: job killed: v?mem |TERM_MEMLIMIT: job killed"),
    row(Kind.NODE_FAILED, "Node failure on", r"Node failure on (?P<host>[\w.,\[\]-]{1,253})"),
    row(Kind.NODE_FAILED, "DUE TO NODE FAILURE"),
    row(Kind.OOM_KILL, "oom-kill event|oom_kill event", r"Detected <N> oom[-_]kill event"),
    row(Kind.OOM_KILL, ": Out Of Memory", r"srun: error: (?P<host><HOST>): tasks? <WORD> Out Of Memory"),
    row(Kind.OOM_KILL, "OOMKilled|Exceeded job memory limit", r"\bOOMKilled\b(?!\"?: false)|Exceeded job memory limit"),
    row(Kind.KERNEL_KILL, "ut of memory: Kill", r"ut of memory: Kill(?:ed)? process (?P<pid><N>)"),
    row(Kind.SHELL_SAW_SIGNAL, "Killed|Segmentation fault|Bus error|Aborted|Illegal instruction|Floating point exc",
        r"(?:^|: line <N>: +<N> )(?P<how>Killed|Segmentation fault|Bus error|Aborted|Illegal instruction"
        r"|Floating point exception)"
        r"(?:$| +\(core dumped\)|  )"
        r"(?: {0,40}(?:\w{1,60}=\S{0,200} ){0,20}(?:nohup |\S{0,200}/)?"
        r"(?P<launcher>torchrun|accelerate|deepspeed|python[\d.]{0,5} -m torch\.distributed\.\w{1,9}) )?"),
]

# torch/csrc/distributed/c10d/socket.cpp and TCPStore.cpp
_STORE = [
    row(Kind.PORT_TAKEN, "failed to listen on any local network address",
        r"failed to listen on any local network address(?:\. port: (?P<port><N>)|<...>\]:(?P<port2><N>))?"
        r"<...>(?:ddress already in use|EADDRINUSE)"),
    row(Kind.PORT_TAKEN, "but another process is utilizing it", r"communication on port `(?P<port><N>)`"),
    row(Kind.PORT_TAKEN, "RuntimeError: Address already in use"),
    row(Kind.NAME_UNKNOWN, "network addresses of (",
        r"(?P<family>IPv[46] )?network addresses of \((?P<address>.{0,253}?), (?P<port><N>)\) cannot be"),
    row(Kind.DIAL_FAILED, "while trying to connect to (|to any network address of (",
        r"client socket has <...> \((?P<address>.{0,253}?), (?P<port><N>)\)"),
    row(Kind.DIAL_FAILED, "while trying to connect to ",
        r"client socket has <...> connect to (?P<address><HOST>):(?P<port><N>)"),
    # Some releases print garbage for the address in this line.
    row(Kind.DIAL_FAILED, "(errno: 110 - |(errno: 113 - ",
        r"client socket has failed to connect to <WORD> \(errno: 11[03]"),
    row(Kind.DIAL_FAILED, "connect() timed out.", r"connect\(\) timed out\.(?: Original timeout|$)"),
    row(Kind.CLIENTS_MISSING, "waiting for clients", r"waiting for clients\. (?P<joined><N>)/(?P<wanted><N>) clients"),
    row(Kind.KEYS_MISSING, "wait timeout after", r"wait timeout after <N>ms, keys: (?P<keys>.{0,300})"),
    row(Kind.KEYS_MISSING, "Error: Socket Timeout|got error: Socket Timeout"),
    row(Kind.STORE_LOST, 'Failed to check the "should dump" flag|recvValue failed on SocketImpl'
        "|sendBytes failed on SocketImpl"),
    row(Kind.STORE_LOST, "got error: |DistNetworkError: ",
        r"(?:store->get\(<...>\) got error|DistNetworkError): (?:Connection reset|Broken pipe|[Ff]ailed to recv)"),
    row(Kind.BARRIER_WAITING, "Waiting in store based barrier",
        r"Waiting in store based barrier(?: to initialize process group for (?:[\d.]{1,20} seconds)?"
        r"rank: (?P<rank><N>), key: store_based_barrier_key:(?P<group><N>))?<...>world_size=(?P<wanted><N>), "
        r"(?:worker_count|num_workers_joined)=(?P<joined><N>)"),
    row(Kind.BARRIER_SHORT, "Timed out initializing process group in store based barrier",
        r"store based barrier on rank:? (?P<rank><N>)(?:, for key: store_based_barrier_key:(?P<group><N>))?"
        r"<...>world_size=(?P<wanted><N>), (?:worker_count|num_workers_joined)=(?P<joined><N>)"),
]

# ProcessGroupGloo.cpp and gloo/transport/tcp
_GLOO = [
    row(Kind.GLOO_LOOPBACK, "Using the loopback address as fallback"),
    row(Kind.GLOO_DIAL_FAILED, "Gloo connectFullMesh failed|] connect [|timed out connecting: |] Connect timeout",
        transport.GLOO_DIAL),
    row(Kind.GLOO_DIAL_FAILED, "failed to connect, willRetry=0", transport.GLOO_RETRIED),
    row(Kind.GLOO_TIMEOUT, "operation to complete|Application timeout caused pair closure",
        r"Timed out waiting (?P<ms><N>)ms for (?:send|recv) operation|Application timeout caused pair closure"),
    row(Kind.FAMILIES_DIFFER, "ss1.ss_family == ss2.ss_family"),
    row(Kind.PEER_GONE, "Connection closed by peer|Read error [|Connection closed by remote peer",
        r"(?:closed by peer|Read error) \[(?P<peer>[\da-f.:]{3,45})\]"
        r"|closed by remote peer(?: (?P<peer2>[\w.:-]{1,253}))?"),
]

# NCCL's WARN and INFO lines, from 2.7 on. torch repeats the last warning in its exception.
_NCCL = [
    row(Kind.NCCL_ADDRESS, "INFO Bootstrap",
        r"(?P<host><HOST>):<N>:<N> \[<INT>\] NCCL INFO Bootstrap ?: Using ?(?:\[0\])?(?P<interface>[\w.@-]{1,20}):"
        r"(?P<address>[\da-f.:]{3,45})"),
    row(Kind.NCCL_VERSION, "NCCL version ", r"NCCL version (?P<version>\d{1,2}\.\d{1,3}\.\d{1,3})(?=[^\d.]|\.?$)"),
    row(Kind.NCCL_VERSIONS_DIFFER, "Mismatched NCCL version detected|NCCL version mismatch with remote peer"),
    row(Kind.NCCL_GIBBERISH, "is neither AF_INET"),
    row(Kind.NCCL_GIBBERISH, "Message truncated : received"),
    row(Kind.NCCL_RANK, " - Init COMPLETE| - Init START",
        r"(?P<host><HOST>):(?P<pid><N>):<N> <...> rank (?P<rank><N>) n[rR]anks (?P<size><N>)<...>"
        r" - Init (?P<stage>[A-Z]{5,8})"),
    row(Kind.NCCL_RANKS_DIFFER, "Bootstrap Root : mismatch in"),
    row(Kind.NCCL_RANK_TWICE, "ranks has already checked in"),
    row(Kind.NCCL_ROUTE, " via P2P/| via SHM/| via direct shared memory| via NET/",
        r" via (?P<route>P2P|SHM|direct shared memory|NET/[A-Za-z]{1,20})"),
    row(Kind.NCCL_DIAL_FAILED, "onnect to ", transport.NCCL_DIAL),
    row(Kind.NCCL_DIAL_FAILED, "Connect: exceeded ", r"[Ss]ocket\w{1,9}Connect: exceeded (?P<why>retries|timeouts)"),
    row(Kind.NCCL_TRUNCATED, "message truncated : receiving|collective mismatch error"),
    row(Kind.NCCL_FAILED, "NCCL error", r"NCCL error(?: in)?: "),
    row(Kind.RDMA_FAILED, "Got completion |NET/OFI Request ", transport.RDMA_COMPLETION),
    row(Kind.RDMA_FAILED, "Call to ibv_modify_qp failed|Attempted to connect incompatible devices"),
    row(Kind.RDMA_EVENT, "async fatal event|Got async event : local access violation"
        "|Got async event : local catastrophic|Got async event : port error|Got async error event: port error"),
]

# ProcessGroupNCCL.cpp from 1.10 on, and monitored_barrier
_CHECKS = [
    row(Kind.WORK, "WorkNCCL(",
        r"(?:\[Rank (?P<rank><N>)\] )?(?P<what>(?:Watchdog c|C)aught collective operation timeout|Collective|Work):? "
        r"WorkNCCL\((?:SeqNum=(?P<seq><N>), |\.\.\., )?OpType=(?P<op>\w{1,40}),"
        r"(?: NumelIn=(?P<inputs><N>), NumelOut=(?P<outputs><N>),)?(?:<...>Timeout\(ms\)=(?P<ms><N>))?"),
    row(Kind.WORK_COUNTS, "ast enqueued ",
        r"\[PG (?P<named>ID <N> PG GUID )?(?P<group>\w{1,64})<...>Rank (?P<rank><N>)\] <...>"
        r"(?:(?:at (?:NCCL )?work|sequence id): (?P<seq><N>)<...>)?[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued><INT>)"
        r"(?:, last completed (?:NCCL )?work: (?P<completed><INT>))?"),
    row(Kind.WORK_FAILED, "aught collective operation timeout|Some NCCL operations have failed or timed out"
        "|we are taking the entire process down|Timeout at NCCL work|Exception raised from checkTimeout"
        "|(either an error or timeout) detected by watchdog|failure detected by watchdog at work"
        "|dump signal due to a collective timeout|dump signal from another rank|NCCL communicator was aborted"
        "|RuntimeError: Operation timed out!"),
    row(Kind.WATCHDOG_STUCK, "watchdog got stuck for|Heartbeat monitor timed out!"),
    row(Kind.RANKS_ABSENT, "failed to pass monitoredBarrier",
        r"Ranks? (?P<ranks>\d[\d, ]{0,400}) failed to pass monitoredBarrier"),
    row(Kind.RANKS_ABSENT, "retrieving ncclUniqueId from",
        r"\[(?P<waiter><N>)\] is setting up NCCL communicator and retrieving ncclUniqueId from \[(?P<ranks>0)\]"
        r"<...>got error: (?:Socket Timeout|wait timeout)"),
]

_REST = [
    # Fatal messages outside any traceback. Which fault each is, is for the rules of a live job to say.
    row(Kind.LAST_WORDS, "what():", r"what\(\): +(?:\[(?:PG <...>)?Rank (?P<rank><N>)\])?"),
    row(Kind.LAST_WORDS, "watchdog thread terminated with exception",
        r"(?:Rank (?P<rank><N>)\] )?(?:NCCL|Process group) watchdog thread terminated with exception"),
    row(Kind.LAST_WORDS, "Unexpected bus error encountered in worker|Fatal Python error: |Caught signal "
        "|terminate called after throwing|Exception in aoti_torch: |Memory access fault by GPU"),
    row(Kind.LAST_WORDS, "terminate called without an active", r"terminate called (?P<at_exit>without) an active"),
    # glibc, on finding the heap damaged.
    row(Kind.LAST_WORDS, "double free |free(): invalid |malloc(): |munmap_chunk(): |corrupted size vs. "
        "|corrupted double-linked",
        r"^(?P<at_exit>double free |(?:free|malloc|munmap_chunk)\(\): |corrupted (?:size vs|double-linked))"),
    row(Kind.LAST_WORDS, "], thread: [", r"block: \[[\d,]{1,40}\], thread: \[[\d,]{1,40}\] Assertion"),
    row(Kind.LAST_WORDS, ": can't open file '|: No module named |: Error while finding module specification",
        r"^\S{0,400}python[\w.]{0,9}: (?:can't open file|No module named|Error while finding module)"),
    row(Kind.LAST_WORDS, "NCCL WARN ",
        r"NCCL WARN (?:Error while \w{1,9} (?:to )?shared memory|Error: failed to extend|Call to (?:posix_fallocate"
        r"|ibv_reg_mr|ibv_create_[cq][qp])|Duplicate GPU|Cuda failure|Failed to CUDA (?:host )?c?alloc"
        rf"|Failed to bind NVLink|Bootstrap : no socket interface found|{host_signs.P2P_REFUSED})"),
    # torch's allocator, DeepSpeed and torchtitan, when memory is short but a retry finds some.
    row(Kind.GPU_NEARLY_FULL, "memory mapping failed with OOM|pytorch allocator cache flushes since last step"
        "|CUDA memory allocation retries"),
    row(Kind.GPU_FAULT, "NVRM: Xid", rf"NVRM: Xid \(<WORD>\): (?P<xid>{_FAULT_XIDS}),"),
    # torch/utils/cpp_extension.py prints the first line, takes the build lock, and only then prints another.
    row(Kind.EXTENSION_WANTED, "as PyTorch extensions root", r"Using (?P<folder>.{1,400}?) as PyTorch extensions root"),
    row(Kind.EXTENSION_MOVED, "Loading extension module|Building extension module|Emitting ninja build file"
        "|No modifications detected for re-loaded"),
    # What Transformers, Accelerate and DeepSpeed print as they begin work that may hold up the other ranks.
    row(Kind.CHORE, "***** Running Evaluation|***** Running Prediction"),
    row(Kind.CHORE, "Saving model checkpoint|Saving current state to|Saving DeepSpeed Model|Saving FSDP model"
        "|is about to be saved!|saving checkpoint at iteration", r"(?P<save>[Ss]aving |is about to be saved!)"),
    # Lightning, before and after its ranks meet.
    row(Kind.JOINING, ", MEMBER: ", r"GLOBAL_RANK: (?P<rank><N>), MEMBER: <N>/(?P<wanted><N>)"),
    row(Kind.JOINED, "processes registered. Starting|- CUDA_VISIBLE_DEVICES: [|Initializing TorchBackend in DeepSpeed"),
    # ZeRO-3 and FSDP, which gather each module's weights as it runs.
    row(Kind.SHARDED, "ZeRO stage 3 optimizer|Detected DeepSpeed ZeRO-3|Parameter Offload: Total persistent"
        "|Distributed environment: FSDP|DistributedType.FSDP"),
    row(Kind.FINISHED, "'train_runtime'|Training completed|`Trainer.fit` stopped|***** train metrics"
        "|[after training is done]"),
]
# fmt: on

PATTERNS = [*_LAUNCHERS, *_SCHEDULERS, *_STORE, *_GLOO, *_NCCL, *_CHECKS, *_REST]

# These have no anchor: they are looked for near the start and the end of a log, where every line is read.
PROGRESS = re.compile(
    r"^(?P<label>[^|]{0,120}?):? {0,3}\d{1,3}%\|"
    r"(?:[^|]{0,200}\| *(?P<done>[\d.kMG]{1,12})/(?P<total>[\d.kMG]{1,12}) \[(?P<elapsed>[\d:]{4,9}))?"
    r"|^(?P<label2>[^|:]{1,80}): \d{1,12} ?[a-z]{1,12} \[(?P<elapsed2>[\d:]{4,9}), "  # A bar with no known total.
    r"|(?<!job )(?i:(?:\b(?:step|iter|iteration|epoch|loss)|_loss)\b)[\"' :=\[]{1,6}\d"
)
VARIABLE = re.compile(r"\b(?P<name>(?:TORCH_)?(?:N?CC?L?|GLOO)_[A-Z_]{1,40})=")
MENTION = re.compile(r"(?i:\brank)[ =:_]{0,2}(?P<rank>\d{1,6})\b(?:(?: of |/)(?P<world>\d{1,6})\b)?")
WORLD_SIZE = re.compile(r"(?i)(?:^|[^\w ]|(?<!local)(?<!parallel) )world[ _]size[\"' .:=]{1,60}(?P<world>\d{1,5})\b")
HOST = re.compile(r"\bhost(?:name)?[ =:]{1,3}(?P<host>[a-z][\w.-]{0,62}\d)\b|^(?P<host2>[\w.-]{1,253}):\d+:\d+ \[")
