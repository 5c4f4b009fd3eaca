"""Reads commands as the tests write them, on a host with as many GPUs as they say."""

import shlex
from pathlib import Path

import pytest

from rankcall.config.rank_env import rank_command, rank_environment
from rankcall.config.reader import read_request
from rankcall.model.finding import Refusal
from rankcall.model.plan import Member, Plan, Seat

from support import DATA

CASES = DATA / "cases"
TWO_GPUS = "distributed_type: MULTI_GPU\nnum_processes: 2\n"


def ask(command, config=None, gpus=0, **environ):
    """`command` starts with the dialect. `config` is the text or bytes of the file that --config_file names."""
    dialect, *argv = shlex.split(command)
    if config is not None:
        Path("config.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        argv = ["--config_file", "config.yaml", *argv]
    return read_request(dialect, argv, {"HOME": str(Path.cwd() / "home"), "PATH": "", **environ}, lambda python: gpus)


def refusal(*arguments, **options):
    """The refusal's code and all its words."""
    with pytest.raises(Refusal) as caught:
        ask(*arguments, **options)
    assert caught.value.status == 2
    return said([caught.value.finding])


def said(findings):
    return "\n".join(f"{found.code}: {found.summary} | {' '.join(found.evidence)} | {found.fix}" for found in findings)


def shape(request):
    """Nodes, node rank, ranks, main address, main port."""
    names = ("nodes", "node_rank", "ranks", "main_address", "main_port")
    return tuple(getattr(request.shape, name).value for name in names)


def ranks(request, environ=None, counts=None):
    """Each local rank's command and environment, if the other nodes have `counts` ranks or as many as this one."""
    nodes, node, count, address, port = shape(request)
    counts = counts or [count] * nodes
    members = [Member(f"node{n}", sum(counts[:n]), each) for n, each in enumerate(counts)]
    plan = Plan(run_id="run", members=members, main_port=port or 29500, policy=request.options.policy)
    seats = [Seat(node=node or 0, local_rank=rank, main_address=address, error_file="error") for rank in range(count)]
    return [(rank_command(request, seat), rank_environment(request, plan, seat, environ or {})) for seat in seats]
