"""Tells a rank that failed by itself from a bystander, whose error only followed from another rank's."""

import re

from rankcall.model.failures import Raised
from rankcall.model.ranks import UNKNOWN_RANK, RankView

# Gloo (tcp/pair.cc), torch's store (c10d/Utils.hpp) and NCCL (misc/socket.cc) on losing a peer.
_PEER_GONE = re.compile(
    r"Connection (?:reset|closed) by (?:remote )?peer|Broken pipe|Socket (?:unexpectedly )?closed|Connection refused"
    r"|failed to recv, got 0 bytes|Connection was likely closed|connectFullMesh failed|No route to host"
    r"|Network is unreachable|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Application timeout caused pair closure|socketStartConnect|Software caused connection abort",
    re.IGNORECASE,
)
# Gloo (tcp/unbound_buffer.cc), torch's store, ProcessGroupNCCL's watchdog and its monitor, and ProcessGroupNCCL2.
_TIMEOUT = re.compile(
    r"Timed out waiting \d+ ?ms|Watchdog caught collective operation timeout|wait timeout after|Socket Timeout"
    r"|client socket has timed out|Timed out after \d+ seconds waiting for clients|failed to pass monitoredBarrier"
    r"|Timed out initializing process group|Connect timeout|Connection timed out|timed out in call to wait"
    r"|watchdog got stuck|Heartbeat monitor timed out|collective timeout|(?:Read|Write) timeout"
    r"|Operation timed out after \d+ ?ms",
    re.IGNORECASE,
)
# A download or a database fails with the same words, so they count only where torch.distributed raised them. An error
# from C++ may have any Python line innermost, such as `work.wait()`, and gives its origin in its type or its message.
_RAISED_IN_PYTHON = re.compile(r"(?:^|/)torch/(?:distributed/(?!checkpoint/)|nn/parallel/)")
_RAISED_IN_CPP = re.compile(
    r"\bDist(?:Backend|Network|Store)?Error\b|gloo/(?:transport|common)/|\b(?:ProcessGroup\w+|TCPStore)\.cpp|\[c10d\]"
    r"|\bNCCL (?:error|communicator|WARN|operation)|\bnccl[A-Z]\w+Error\b|WorkNCCL\(|Gloo connectFullMesh"
    r"|ProcessGroupNCCL's watchdog|watchdog thread terminated|Application timeout caused pair closure"
    r"|failed to pass monitoredBarrier|in store based barrier|retrieving ncclUniqueId|The client socket has"
    # The store before torch 2.2. Python's own sockets raise a kind of OSError.
    r"|^RuntimeError: (?:Socket Timeout|Connection reset by peer|Broken pipe)$",
    re.MULTILINE,
)


def said(view: RankView, with_causes: bool = True) -> str:
    """All that a rank said as it failed, with or without the exceptions that its own was raised from."""
    reason = [view.abort.reason] if view.abort and view.abort.reason else []
    raised = [str(view.raised), *(view.raised.causes if with_causes else ())] if view.raised else []
    return "\n".join([*raised, *view.last_words, *reason])


def has_failed(view: RankView) -> bool:
    """Whether a rank has failed, other than by its launcher's signal."""
    return view.ending.failed and not view.ending.ours if view.ending else view.raised is not None


def status_may_yet_come(view: RankView) -> bool:
    """Whether a rank that seems to leave without an error may still exit with one.

    `sys.exit` tells its status at once, but `raise SystemExit(3)` looks like the script's end until the rank is gone.
    """
    return view.leaving and not view.ending and (view.status_unseen or not view.stack)


def is_timeout(view: RankView) -> bool:
    """Whether a rank gave up waiting for others."""
    return bool(view.abort and view.abort.timeout) or _torch_said(_TIMEOUT, view)


def is_bystander(view: RankView) -> bool:
    """Whether a rank's error says only that another rank went away or never came."""
    return _torch_said(_PEER_GONE, view) or is_timeout(view)


def is_bystanders_error(raised: Raised | None) -> bool:
    """`is_bystander`, where only an exception is known."""
    return is_bystander(RankView(rank=UNKNOWN_RANK, host="", raised=raised))


def raised_by_torch_distributed(view: RankView) -> bool:
    """Whether a rank's error comes from a backend, from the store, or from torch.distributed's own code."""
    innermost = view.raised.stack[0].file if view.raised and view.raised.stack else ""
    return bool(view.abort or _RAISED_IN_PYTHON.search(innermost) or _RAISED_IN_CPP.search(said(view)))


def _torch_said(pattern: re.Pattern[str], view: RankView) -> bool:
    return bool(pattern.search(said(view))) and raised_by_torch_distributed(view)
