"""A save that rank 0 can complete alone, for jobs in which every rank holds the whole model.

Scripts call `save_state` on all ranks or on rank 0 only, and rank 0 cannot tell which. So this uses no collective, only
the process group's key-value store:

1. Rank 0 makes the draft, announces the save, and writes the weights.
2. A rank that calls too finds the announcement, registers, and writes its own states into the draft.
3. Rank 0 closes the registration, waits for the ranks that have registered, publishes, and posts the outcome.
4. A rank that comes after that adds its states to the published folder.

Rank 0 waits for ranks that have not come yet only if they took part in an earlier save.
"""

import hashlib
import json
import secrets
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankcall.train.checkpoint import atomic
from rankcall.train.checkpoint.contents import Draft, describe
from rankcall.train.errors import CheckpointError, warn
from rankcall.train.group import is_joined
from rankcall.train.state import PartialState

_CLOSED = 2**32  # Added to the count of registered ranks, so that one atomic addition both counts them and closes it.
_SAME_LINE_TIMEOUT = 60.0  # For ranks that took part in the last save from this line of the script.
_NEW_LINE_TIMEOUT = 2.0  # For those that took part in the last save, when this line has not saved before.
_LOOSE_MATCH_DELAY = 10.0
_REMINDER_DELAY = 60.0


@dataclass(frozen=True)
class Call:
    """What tells one call of `save_state` from another. Rank 0 may make calls that the other ranks do not."""

    folder: str
    line: str
    """A digest of the call stack."""
    steps: list[int]
    """How often each optimizer has stepped."""

    @classmethod
    def here(cls, folder: Path, steps: list[int]) -> "Call":
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        return cls(str(folder), hashlib.sha256(repr(stack).encode()).hexdigest()[:16], steps)


@dataclass(frozen=True)
class _Save:
    """Rank 0's announcement."""

    id: str
    call: Call
    target: str


class _Board:
    """The keys of this run in the process group's store."""

    current: "_Board | None" = None

    def __init__(self) -> None:
        self.group = dist.group.WORLD
        self.store: Any = dist.PrefixStore("rankcall/saves", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]
        self.run = ""
        self.seen = 0
        self.unmatched: list[_Save] = []
        self.last_by_line: dict[str, _Save] = {}
        self.waited_in_vain: set[str] = set()
        if PartialState().is_main_process:  # torchrun's store outlives a restart, with the earlier attempt's keys.
            self.run = secrets.token_hex(8)
            self.store.set("run", self.run)

    @classmethod
    def get(cls) -> "_Board":
        if cls.current is None or cls.current.group is not dist.group.WORLD:
            cls.current = cls()
        return cls.current

    def count(self, save: _Save, name: str, amount: int = 0) -> int:
        """Add to one of a save's counters, and return its value."""
        return int(self.store.add(f"{save.id}/{name}", amount))

    def announce(self, save: _Save) -> None:
        self.store.set(f"{self.run}/{self.seen}", json.dumps(asdict(save)))
        self.seen += 1

    def read_announcements(self) -> None:
        self.run = self.run or self.store.get("run").decode()
        while self.store.check([key := f"{self.run}/{self.seen}"]):
            fields = json.loads(self.store.get(key))
            self.unmatched.append(_Save(fields["id"], Call(**fields["call"]), fields["target"]))
            self.seen += 1

    def wait(self, condition: Callable[[], object], what: str) -> None:
        """Wait as long as a collective would."""
        limit = self.store.timeout.total_seconds()
        if not _wait(condition, limit):
            raise CheckpointError(f"Rank {PartialState().process_index} has waited {limit:.0f} s for {what}.")


def _wait(condition: Callable[[], object], seconds: float) -> bool:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.2, 0.002 + waited / 10))
    return True


def begin_run() -> None:
    """Call this on rank 0 before training starts."""
    if is_joined():
        _Board.get()


@contextmanager
def leading(target: Path, call: Call, must_be_new: bool, has_hooks: bool) -> Iterator[Draft]:
    """Rank 0's part. The draft becomes `target` if the block succeeds here and on all ranks that have registered."""
    board, save = _Board.get(), _Save(secrets.token_hex(8), call, str(target))
    draft = Draft(target, atomic.draft_path(target, save.id), save.id, is_collective=False, is_mine=True)
    registered, announced, outcome = None, False, ""
    try:
        try:
            with draft.writing():
                draft.check_target(must_be_new)
                draft.create()
                draft.begin(has_hooks)
            board.announce(save)
            announced = True
            yield draft
            _wait_for_earlier_callers(board, save)
            registered = board.count(save, "registered", _CLOSED) - _CLOSED
            board.wait(lambda: board.count(save, "written") == registered, "the other ranks to write their states")
            if failures := board.count(save, "failures"):
                raise CheckpointError(board.store.get(f"{save.id}/failure/{failures}").decode())
            with draft.writing():
                draft.seal(steps=call.steps)
        except Exception:
            shutil.rmtree(draft.path, ignore_errors=True)
            raise
        draft.publish()
    except BaseException as error:
        outcome = _report(error, target)
        raise
    finally:
        if registered is None:
            board.count(save, "registered", _CLOSED)
        board.store.set(f"{save.id}/outcome", outcome)
        if not announced:
            board.announce(save)
    # This process may host the store, and may end as soon as it returns.
    board.wait(lambda: board.count(save, "finished") == registered, "the other ranks to finish the save")


def _wait_for_earlier_callers(board: _Board, save: _Save) -> None:
    """Without this, a kill between publishing and a late rank's write would cost that rank's states."""
    same_line = board.last_by_line.pop(save.call.line, None)
    earlier = same_line or next(reversed(board.last_by_line.values()), None)
    board.last_by_line[save.call.line] = save
    if earlier is not None and save.call.line not in board.waited_in_vain:
        expected = board.count(earlier, "registered") % _CLOSED
        timeout = _SAME_LINE_TIMEOUT if same_line else _NEW_LINE_TIMEOUT
        if not _wait(lambda: board.count(save, "registered") >= expected, timeout) and same_line:
            board.waited_in_vain.add(save.call.line)  # As in `main_process_first`, where the others wait for rank 0.


def _report(error: BaseException, target: Path) -> str:
    """What the other ranks raise."""
    if isinstance(error, CheckpointError):
        return str(error)
    return f"Saving to {target} failed.\n  rank {PartialState().process_index}: {describe(error)}"


@contextmanager
def following(target: Path, call: Call, automatic_name: bool) -> Iterator[Draft]:
    """Another rank's part. It returns once the checkpoint is in place, since scripts then write into the folder."""
    board = _Board.get()
    try:
        save = _find_save(board, call)
        target = target.with_name(Path(save.target).name) if automatic_name else target
        in_time = board.count(save, "registered", 1) < _CLOSED
        if not in_time:
            _raise_outcome(board, save)
    except dist.DistNetworkError:
        # Rank 0 hosted the store and has ended. If it made this save first, the manifest says so.
        manifest = atomic.previous_manifest(target)
        own = target / f"random_states_{PartialState().process_index}.pkl"
        if manifest.get("steps") != call.steps or own.exists():
            raise
        save, in_time = _Save(manifest["id"], call, str(target)), False
    if not in_time:
        yield _in_place(target, save, atomic.previous_manifest(target).get("id") == save.id)
        return
    try:
        paths = atomic.drafts_of(target, save.id)
        yield Draft(target, paths[0], save.id, is_collective=False) if paths else _in_place(target, save, False)
    except BaseException as error:
        board.store.set(f"{save.id}/failure/{board.count(save, 'failures', 1)}", _report(error, target))
        board.count(save, "written", 1)
        raise
    board.count(save, "written", 1)
    _raise_outcome(board, save)
    with suppress(dist.DistNetworkError):
        board.count(save, "finished", 1)  # Rank 0 may end before the store has answered.


def _find_save(board: _Board, call: Call) -> _Save:
    """Wait for rank 0's announcement of the same call, and forget the saves that it made alone before that."""
    start = time.monotonic()
    found: list[_Save] = []

    def look() -> bool:
        board.read_announcements()
        patient = time.monotonic() - start < _LOOSE_MATCH_DELAY
        found.extend(save for save in board.unmatched if save.call == call)
        for save in board.unmatched[-1:]:
            # The ranks may differ in one respect: unequal step counts, two lines for one save, or a time in the name.
            same = [save.call.folder == call.folder, save.call.line == call.line, save.call.steps == call.steps]
            if sum(same) == 2 and (not patient or board.count(save, "registered") < _CLOSED):
                found.append(save)
        return bool(found)

    if not _wait(look, _REMINDER_DELAY):
        warn(
            f"Rank {PartialState().process_index} has waited {_REMINDER_DELAY:.0f} s in `save_state` for rank 0, which "
            "writes the checkpoint. Call it on rank 0, or on every rank.",
            every_rank=True,
        )
        board.wait(look, "rank 0 to call `save_state`")
    del board.unmatched[: board.unmatched.index(found[0]) + 1]
    return found[0]


def _raise_outcome(board: _Board, save: _Save) -> None:
    board.wait(lambda: board.store.check([f"{save.id}/outcome"]), "rank 0 to write the checkpoint")
    if failure := board.store.get(f"{save.id}/outcome").decode():
        raise CheckpointError(failure)


def _in_place(target: Path, save: _Save, is_visible: bool) -> Draft:
    """For a rank that has no draft to write into. Its hooks get the folder itself, as under Accelerate."""
    if not is_visible:
        warn(
            f"Rank {PartialState().process_index} cannot see, in {target}, the checkpoint that rank 0 saves to "
            f"{save.target}. The checkpoint lacks this rank's random state, and this rank cannot resume from there. "
            "Give all ranks one folder on a shared disk, or set ProjectConfiguration(save_on_each_node=True).",
            every_rank=True,
        )
    target.mkdir(parents=True, exist_ok=True)
    return Draft(target, target, save.id if is_visible else None, is_collective=False)
