"""Runs the stages on one rank."""

from __future__ import annotations

import json
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from . import collectives, links, training
from .context import Context, Corrupted, Skipped


def start(context: Context) -> str:
    if context.orders["agent_store"]:  # Once every rank has imported torch, the agent can set a short deadline.
        links.meet(links.open_store("start", 1800), context.world)
    context.take_device()
    # The agent keeps the deadlines, so that it can look at the ranks while they still wait.
    dist.init_process_group(context.backend, timeout=timedelta(minutes=30))
    if (dist.get_rank(), dist.get_world_size()) != (context.rank, context.world):
        raise RuntimeError(
            f"rank {context.rank} of {context.world} came up as {dist.get_rank()} of {dist.get_world_size()}"
        )
    context.barrier()
    return context.backend


def finish(context: Context) -> str:
    context.barrier()
    # Gloo's threads need the GIL to let go of their last tensors, and older torch holds it while it waits for them.
    # The probe pauses too, but it may be switched off, and a hang here would fail healthy hosts.
    time.sleep(0.05)
    dist.destroy_process_group()
    return ""


STAGES = {
    "start": start,
    **collectives.STAGES,
    "sweep": collectives.sweep,
    "links": links.in_one_group,
    "pairs": links.each_alone,
    "training": training.train,
    "finish": finish,
}


def main(folder: str) -> None:
    with open(os.path.join(folder, "orders.json")) as file:
        context = Context(folder, json.load(file))
    torch.set_num_threads(1)
    for name in context.orders["stages"]:
        context.tell(stage=name)
        try:
            context.tell(stage=name, result="passed", reason=STAGES[name](context))
        except Skipped as skipped:
            context.tell(stage=name, result="skipped", reason=str(skipped))
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
            context.tell(stage=name, result="failed", reason=reason, corrupted=isinstance(error, Corrupted))
            # The agent shows the one error that matters. A traceback from each rank would bury it.
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            raise
