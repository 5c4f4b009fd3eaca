"""Tells a rank that failed by itself from one that only felt another's failure."""

import re

from rankcall.model.ranks import RankView

# Gloo (tcp/pair.cc), torch's store (c10d/Utils.hpp) and NCCL (misc/socket.cc) on losing a peer.
_PEER_GONE = re.compile(
    r"Connection (?:reset|closed) by (?:remote )?peer|Broken pipe|Socket (?:unexpectedly )?closed|Connection refused"
    r"|failed to recv, got 0 bytes|Connection was likely closed|connectFullMesh failed|No route to host"
    r"|Network is unreachable|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Application timeout caused pair closure|socketStartConnect|Software caused connection abort",
    re.IGNORECASE,
)
# Gloo (tcp/unbound_buffer.cc), torch's store and ProcessGroupNCCL's watchdog.
_TIMEOUT = re.compile(
    r"Timed out waiting \d+ ?ms|Watchdog caught collective operation timeout|wait timeout after|Socket Timeout"
    r"|client socket has timed out|Timed out after \d+ seconds waiting for clients|failed to pass monitoredBarrier"
    r"|Timed out initializing process group|Connect timeout|Connection timed out|timed out in call to wait"
    r"|watchdog got stuck|collective timeout|(?:Read|Write) timeout",
    re.IGNORECASE,
)
# The same words from a download or a database are the rank's own failure.
_FROM_TORCH = re.compile(r"gloo|nccl|c10d|TCPStore|torch[./]distributed|torch/nn/parallel|\bDist\w*Error", re.I)


def said(view: RankView) -> str:
    """All that a rank said as it failed."""
    raised = [f"{view.raised.type}: {view.raised.message}", *view.raised.causes] if view.raised else []
    return "\n".join([*raised, *view.last_words])


def has_failed(view: RankView) -> bool:
    """Whether a rank has failed, other than by its launcher's signal."""
    return view.ending.failed and not view.ending.ours if view.ending else view.raised is not None


def is_timeout(view: RankView) -> bool:
    """Whether a rank gave up waiting for others."""
    return _torch_said(_TIMEOUT, view)


def is_bystander(view: RankView) -> bool:
    """Whether a rank's error says only that another rank went away or never came."""
    return _torch_said(_PEER_GONE, view) or is_timeout(view)


def _torch_said(pattern: re.Pattern[str], view: RankView) -> bool:
    text = said(view)
    innermost = [frame.file for frame in view.raised.stack[:2]] if view.raised else []
    return bool(pattern.search(text) and _FROM_TORCH.search("\n".join([text, *innermost])))
