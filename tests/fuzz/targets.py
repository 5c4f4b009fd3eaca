"""What is fuzzed: for each parser, a function of bytes that raises only on a bug, and inputs to start from."""

import contextlib
import functools
import gzip
import io
import json
import os
import pickle
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankcall.agent.monitor import messages as probe_messages
from rankcall.cli import explain
from rankcall.collect.process.stacks import parse_dump
from rankcall.config.reader import read_request
from rankcall.config.resolve.ssh_env import read_env_file
from rankcall.config.schedulers import slurm
from rankcall.config.settings import Given, from_variable
from rankcall.config.sources.hostfile import read_hostfile, select
from rankcall.coordinator.roll_call import RollCallState
from rankcall.coordinator.supervisor import Supervisor
from rankcall.logs.parse import safe_pickle
from rankcall.model.calls import Call, Frame, GroupView, ThreadView
from rankcall.model.codes import Code
from rankcall.model.failures import Ending, Raised
from rankcall.model.finding import Finding, Refusal, Severity
from rankcall.model.plan import Member, Plan
from rankcall.model.ranks import Progress, RankView
from rankcall.model.rendezvous import NodeInfo
from rankcall.model.request import Shape
from rankcall.model.setting import Origin, Setting
from rankcall.report import terminal
from rankcall.wire import link, messages

from support import DATA


class Target(NamedTuple):
    feed: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def saved(data, name):
    (path := Path(_folder().name, name)).write_bytes(data)
    return str(path)


def files(*patterns):
    return lambda: [path.read_bytes() for pattern in patterns for path in sorted(DATA.glob(pattern))]


def assert_harmless(text):
    assert "\x1b" not in text and "\0" not in text, text


@contextlib.contextmanager
def may_be_refused():
    try:
        yield
    except Refusal as refusal:
        assert refusal.finding.summary and refusal.finding.fix
        assert_harmless(terminal.render(refusal.finding))


def info(node):
    shape = Shape(nodes=Setting(2), node_rank=Setting(node), ranks=Setting(1), main_port=Setting(29500))
    return NodeInfo(nonce=str(node), host=f"n{node}", shape=shape)


def wire(data):
    """A message from node 1, as the main node's roll call and supervisor would hear it."""
    try:
        message = link.unpack(data)
    except link.Garbled:
        return
    if isinstance(message, messages.Hello | messages.Ask):
        roll = RollCallState(info(0), run_id="run", key="key", main_port=29500, control_port=1)
        roll.asked(message.info, 0)
        sends = [*roll.joined(1, message.info, "198.51.100.1", 0), *roll.tick(1), *roll.tick(9)]
    else:
        plan = Plan(run_id="run", members=[Member("n0", 0, 1), Member("n1", 1, 1)], main_port=1)
        supervisor = Supervisor(plan, 0, range(2), 0, linger=1)
        sends = [*supervisor.heard(0, messages.Failing(0, 0), 0), *supervisor.tick(1), *supervisor.heard(1, message, 1)]
        sends += [*supervisor.tick(3), *supervisor.tick(9)]
    for _, answer in sends:
        if answer:
            link.unpack(link.pack(answer)[4:])  # What one node sent must not cut the others' links.


def evidence():
    stack = [Frame("train.py", 3, "step")]
    call = Call(op="all_reduce", number=4, inputs=((2, 3),), dtype="Float", stack=stack)
    return {
        "groups": [GroupView(name="0", backend="gloo", members=((0, 2, 1),), issued=4, calls=[call])],
        "threads": [ThreadView(name="MainThread", stack=stack, inside="all_reduce", blocked=True, transfer=(0, 0))],
        "raised": Raised("KeyError", "'labels'"),
    }


def wire_seeds():
    finding = Finding(code=Code.RANK_STUCK, severity=Severity.WARNING, summary="rank 1 is idle", fix="Look.", ranks=[1])
    view = RankView(rank=1, host="n1", ending=Ending(1), **evidence())
    seeds = [
        messages.Hello(info(1)), messages.Beat(0, [Progress(1, 5, True)]), messages.Notice([finding]),
        messages.Views(1, [view]), messages.Finished(0, [view]), messages.Leaving(finding), messages.Failing(0, 1),
        messages.Parcel(0, 1, b"x"), messages.Ready(1), messages.Status(),
    ]  # fmt: skip
    return [link.pack(message)[4:] for message in seeds]


def probe_lines(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data[:60_000] + b"\n")
        heard = list(probe_messages.Peer(ours).receive())
    assert len(heard) == data[:60_000].count(b"\n") + 1


def probe_seeds():
    seeds = [probe_messages.Hello(7, 0, 2, 0, "29500"), probe_messages.Progress(3), probe_messages.View(**evidence())]
    return [*map(msgspec.json.encode, seeds)]


def stack_dump(data):
    msgspec.msgpack.encode(parse_dump(data.decode(errors="replace")).main())


STACK_DUMP = b"""Fatal Python error: Segmentation fault

Current thread 0x00007f00 (most recent call first):
  File "/home/j\\xfcrg/\\u8a13\\U0001f600.py", line 3 in step
"""


def hostfile(data):
    """The first line is a filter, and the rest is the file."""
    chosen, _, text = data.partition(b"\n")
    with may_be_refused():
        slots = read_hostfile(saved(text, "hostfile"))
        assert not any(name.startswith("-") or name.split() != [name] for name in slots)
        wanted = Setting(chosen.decode(errors="surrogateescape"), Origin("flag", "--include"))
        assert select(slots, *((wanted, None) if len(chosen) % 2 else (None, wanted)))


def env_file(data):
    with may_be_refused():
        variables = read_env_file(saved(data, "env"), Given([]))
        assert all(name and "=" not in name and "\0" not in name + value for name, value in variables.items())


def node_list(data):
    with may_be_refused():
        names = from_variable(
            {"SLURM_JOB_NODELIST": data.decode(errors="surrogateescape")}, slurm.expand, "SLURM_JOB_NODELIST"
        )
        assert not names or all(name and not set(name) & set("[], ") for name in names.value)


def config(data):
    with may_be_refused():
        arguments = ["--config_file", saved(data, "config.yaml"), "--python", "/bin/sh", __file__]
        request = read_request("accelerate", arguments, {}, lambda python: 2)
        assert b"\0" not in os.fsencode("".join(request.exports.values()))  # Or no rank could be started.
        for warning in request.warnings:
            assert_harmless(terminal.render(warning))


def config_seeds():
    """Users' files, and short ones, which are read several times as fast."""
    shape = "num_machines: 2\nnum_processes: 4\nmachine_rank: 1\nmain_process_ip: 198.51.100.1\nmain_process_port: 1"
    sections = [
        f"MULTI_GPU\n{shape}", "MULTI_GPU\ngpu_ids: [0, 1]\nmixed_precision: no", "NO\nuse_cpu: &a true\ndebug: *a",
        "FSDP\nfsdp_config: {fsdp_version: 2, fsdp_min_num_params: 10, <<: {fsdp_offload_params: !!bool yes}}",
        'DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n  gradient_clipping: 1.0\n  zero3_init_flag: "\\U0000006eo"',
    ]  # fmt: skip
    return [f"%YAML 1.1\n---\ndistributed_type: {text}\n".encode() for text in sections] + files("cases/*/node0.*")()


def log(data, name="node0.log"):
    with may_be_refused(), contextlib.redirect_stdout(io.StringIO()) as printed:
        assert explain.main([saved(data, name)]) == 0
    assert_harmless(printed.getvalue())


def log_seeds():
    """Short pieces, since a fuzzer changes few bytes at a time."""
    logs = [text.splitlines(keepends=True) for text in files("logs/composed/*.log", "logs/torchrun/*/node0.log")()]
    return [b"".join(lines[start : start + 12]) for lines in logs for start in range(0, len(lines), 12)]


def dump(data):
    saved(dump_seeds()[0], "trace_1")
    with may_be_refused(), contextlib.redirect_stdout(io.StringIO()) as printed:
        assert explain.main([saved(data, "trace_0"), str(Path(_folder().name, "trace_1"))]) == 0
    assert_harmless(printed.getvalue())


@functools.cache
def dump_seeds():
    """Real dumps, cut to their last two entries, as JSON and as pickles."""
    seeds = []
    for packed in files("logs/dumps/*/trace_0.gz")():
        data = gzip.decompress(packed)
        content = safe_pickle.loads(data) if data.startswith(b"\x80") else json.loads(data)
        content["entries"] = [{**entry, "frames": entry.get("frames", [])[:2]} for entry in content["entries"][-2:]]
        seeds += [json.dumps(content).encode(), pickle.dumps(content, 2)]
    return seeds


TARGETS = {
    "wire": Target(wire, wire_seeds),
    "probe-lines": Target(probe_lines, probe_seeds),
    "stack-dump": Target(stack_dump, lambda: [STACK_DUMP]),
    "hostfile": Target(hostfile, lambda: [b"a:0,1@me@b\na slots=4\n# c\nme@b slots = 2\r\n", b"a\na slots=1\n"]),
    "env-file": Target(env_file, lambda: [b"NCCL_DEBUG=INFO\r\n# c\nexport A='b c'\nRANK=1\n"]),
    "node-list": Target(node_list, lambda: [b"login,n[01-03,07]", b"r[1-2]n[1-4].x"]),
    "config": Target(config, config_seeds),
    "log": Target(log, log_seeds),
    "dump": Target(dump, dump_seeds),
}
