"""Hand-made evidence for the rules and the watchdog."""

from rankcall.model.calls import Call, Frame, GroupView, ThreadView
from rankcall.model.ranks import JobSnapshot, Progress, RankView

C10D = Frame("/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py", 3252, "all_reduce")


def line(number):
    return Frame("/home/me/train.py", number, "main", f"line {number}")


def rank(number, world, op=None, issued=9, at=10, size=4, **facts):
    """A Gloo rank that is blocked in `op`, as collective #10, or else is free after collective #9."""
    stack = [C10D, line(at)] if op else [line(at)]
    calls = [Call(op="all_reduce", number=n, done=True, inputs=((4,),), dtype="Float") for n in range(2, issued + 1)]
    if op:
        calls.append(Call(op=op, number=issued + 1, inputs=((size,),), dtype="Float", stack=stack))
    group = GroupView(name="0", backend="gloo", members=((0, world, 1),), issued=calls[-1].number, calls=calls)
    thread = ThreadView(name="main", stack=stack, inside=op or "", blocked=bool(op))
    facts = {"activity": "idle", "still": 1e6, "backends": ["gloo"], "threads": [thread], "stack": stack, **facts}
    return RankView(rank=number, host=f"node{number // 8}", groups=[group], **facts)


def job(*views, **more):
    """The progress and the snapshot of these ranks."""
    progress = [
        Progress(
            view.rank,
            view.moves,
            waiting=any(thread.inside for thread in view.threads) or any(_queued(group) for group in view.groups),
            gone=view.ending is not None,
            stopped=view.activity == "stopped",
        )
        for view in views
    ]
    return progress, JobSnapshot(world=more.pop("world", len(views)), ranks=views, **more)


def _queued(group):
    return group.backend == "nccl" and not all(call.done for call in group.calls)
