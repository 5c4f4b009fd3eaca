"""Thin wrappers around the few calls of torch that the Flight Recorder does not show. Each calls the original."""

from __future__ import annotations

import _thread
import contextlib
import datetime
import functools
import inspect
import os
import time
from typing import Any, Callable

from . import backends, model_state, state, training
from .groups import Group, GroupRegistry, registry
from .session import current

PARTING = 0.1  # Seconds.


def install(torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    os.register_at_fork(after_in_child=lambda: GroupRegistry.__init__(registry))
    c10d = torch.distributed.distributed_c10d
    wrappers: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (c10d, "_new_process_group_helper", functools.partial(_forming, torch)),
        (c10d, "_update_default_pg", functools.partial(_parting, c10d)),
        (torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", _reducing),
        (c10d.Work, "wait", _waiting),
        (c10d.ProcessGroup, "send", functools.partial(_posting, "send")),
        (c10d.ProcessGroup, "recv", functools.partial(_posting, "recv")),
        (c10d.ProcessGroup, "recv_anysource", functools.partial(_posting, "recv_anysource")),
    ]
    for graph in filter(None, [torch.cuda.CUDAGraph, getattr(getattr(torch, "accelerator", None), "Graph", None)]):
        wrappers.append((graph, "capture_begin", functools.partial(_beginning_capture, c10d)))
        wrappers.append((graph, "capture_end", functools.partial(_ending_capture, c10d)))
    for owner, name, wrap in wrappers:
        state.contained(_replace, torch, owner, name, wrap)
    replace, hide = functools.partial(_replace, torch), functools.partial(_hide_from_compiler, torch)
    state.contained(training.install, torch, replace, hide, lambda: current().recorded())


def _replace(torch: Any, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    # pybind11 tells a Python override from a call of the base method by the name of the calling frame.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    _hide_from_compiler(torch, wrapper.__code__)  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def _hide_from_compiler(torch: Any, code: object) -> None:
    """After a graph break torch.compile takes up every new frame, and would compile ours and all that it calls."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(code)


def _forming(torch: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    signature, c10d = inspect.signature(original), torch.distributed.distributed_c10d

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        begun: list[Group] = []
        if os.environ.get("RANKCALL_PROBE_TIMEOUT"):  # The user's collective_timeout.
            call.arguments["timeout"] = datetime.timedelta(seconds=float(os.environ["RANKCALL_PROBE_TIMEOUT"]))
        state.contained(backends.turn_recorder_on, torch)
        state.contained(_begin, c10d, call.arguments, begun)
        result = original(*call.args, **call.kwargs)
        state.contained(_formed, c10d, call.arguments, begun)
        return result

    return wrapper


def _begin(c10d: Any, given: dict[str, Any], begun: list[Group]) -> None:
    members = given["global_ranks_in_group"]
    session = current()
    if not members:
        members = range(given["group_size"])
        registry.foreign = not session.joining(given["group_rank"], given["group_size"])
    if not registry.foreign and state.process.rank in members:
        name, purpose = str(given["group_name"]), given.get("group_desc") or ""
        floors = session.floors()
        begun.append(registry.begin(name, members, backends.named_in(c10d, given["backend"]), purpose))
        begun[0].floors = floors
        begun[0].timeout = given["timeout"].total_seconds() if given.get("timeout") else 0


def _formed(c10d: Any, given: dict[str, Any], begun: list[Group]) -> None:
    if not registry.foreign:
        registry.formed(str(given["group_name"]), begun[0] if begun else None, set(c10d._world.pg_names.values()))


def _parting(c10d: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Gloo's threads finish as `destroy_process_group` drops the default group.

    One needs the GIL to free its last collective's tensors. If DDP's reducer is freed first, it joins that thread while
    it holds the GIL, and a job that has trained never ends. A busy host makes that race likely.
    """

    def note_counts() -> None:
        for process_group, name in list(c10d._world.pg_names.items()):
            if name in registry.current:
                registry.current[name].last_counts = backends.sequence_numbers(process_group)

    def wrapper(group: Any) -> Any:
        if group is None:
            state.contained(note_counts)
            time.sleep(PARTING)
        return original(group)

    return wrapper


def _reducing(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        state.contained(model_state.wrappers.add, self)
        return result

    return wrapper


def _waiting(original: Callable[..., Any]) -> Callable[..., Any]:
    def wait(self: Any, *arguments: Any, **keywords: Any) -> Any:
        registry.talkers.add(_thread.get_ident())
        result = original(self, *arguments, **keywords)
        registry.waits += 1
        if registry.transfers:
            registry.finish(id(self))
        return result

    return wait


def _posting(op: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        work = original(self, *arguments, **keywords)
        state.contained(_post, work, self, op, [*arguments, *keywords.values()])
        return work

    return wrapper


def _post(work: object, group: Any, op: str, given: list[Any]) -> None:
    if len(given) < 2 or not given[0]:
        return
    work = None if given[0][0].is_cuda else work  # NCCL's entries tell when these end.
    peer = None if op == "recv_anysource" else given[1]
    registry.post(work, getattr(group, "group_name", ""), op.partition("_")[0], peer, given[-1])


def _calls_made(c10d: Any) -> int | None:
    """How many calls this rank has made in all, or None if one of its backends does not count them."""
    counts = {name: backends.sequence_numbers(group) for group, name in list(c10d._world.pg_names.items())}
    groups = [registry.current[name] for name in counts if name in registry.current]
    if any(backend not in counts[group.name] for group in groups for backend in group.backends):
        return None
    return sum(sum(numbers.values()) for numbers in counts.values()) + sum(group.posted for group in groups)


def _beginning_capture(c10d: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    def note() -> None:
        registry.calls_before_capture = _calls_made(c10d)

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with registry.torch_lock:  # Reading NCCL's entries queries CUDA events, which would spoil a capture.
            registry.captures += 1
        registry.calls_before_capture = None
        state.contained(note)
        try:
            return original(*arguments, **keywords)
        except BaseException:
            registry.captures -= 1
            raise

    return wrapper


def _ending_capture(c10d: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    def note() -> None:
        if registry.calls_before_capture is None or registry.calls_before_capture != _calls_made(c10d):
            registry.graphs, registry.captured_at = True, time.time_ns()

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        try:
            return original(*arguments, **keywords)
        finally:
            state.contained(note)
            registry.captures = max(0, registry.captures - 1)

    return wrapper
