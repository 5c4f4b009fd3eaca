"""Saves and loads in which every rank takes part: who writes where, and which save they are reading."""

import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rankcall.train.checkpoint import atomic
from rankcall.train.checkpoint.contents import Draft, together
from rankcall.train.errors import CheckpointError, by_rank, name_ranks, warn
from rankcall.train.group import from_all_ranks
from rankcall.train.state import PartialState

_TIMEOUT = 60.0
_MARKS = ".writers"


def meet(call: str, value: Any) -> list[Any]:
    """The first collective of a save or a load. Without the watchdog, nothing else would explain a long wait."""
    PartialState().check_group()
    message = (
        f"Rank {PartialState().process_index} has waited {_TIMEOUT:.0f} s in `{call}` for the others. "
        "In this job every rank must call it: move the call out of any `if accelerator.is_main_process`."
    )
    reminder = threading.Timer(_TIMEOUT, warn, [message], {"every_rank": True})
    reminder.daemon = True
    reminder.start()
    try:
        return from_all_ranks(value)
    finally:
        reminder.cancel()


@contextmanager
def drafting(target: Path, each_node: bool, must_be_new: bool, has_hooks: bool) -> Iterator[Draft]:
    """Give all ranks a draft to fill. It becomes `target` if the block succeeds, and is removed if not."""
    arrivals = meet("save_state", (secrets.token_hex(8), PartialState().is_local_main_process))
    save_id, leaders = arrivals[0][0], [rank for rank, (_, leads) in enumerate(arrivals) if leads or rank == 0]
    draft = Draft(target, atomic.draft_path(target, save_id), save_id)
    try:
        _find_writers(draft, leaders, each_node, must_be_new)
        with draft.writing():
            if draft.is_mine:
                shutil.rmtree(draft.path / _MARKS)
                draft.begin(has_hooks)
        yield draft
        from_all_ranks(None)  # Every rank has closed its files.
        with draft.writing():
            if draft.is_mine:
                draft.seal()
    except Exception:
        shutil.rmtree(draft.path, ignore_errors=True)
        raise
    draft.publish()


def _find_writers(draft: Draft, leaders: list[int], each_node: bool, must_be_new: bool) -> None:
    """Each node's first rank creates a file in the draft. The first that a rank can see is its disk's writer."""
    rank = PartialState().process_index
    with draft.writing():
        draft.check_target(must_be_new)
        if rank in leaders:
            draft.create()
            (draft.path / _MARKS).mkdir(exist_ok=True)
            (draft.path / _MARKS / str(rank)).touch()
    # Looked up by name: NFS may serve a stale listing, but asks its server for a name that it has not seen.
    writer = next((leader for leader in leaders if (draft.path / _MARKS / str(leader)).exists()), None)
    writers, targets = zip(*from_all_ranks((writer, str(draft.target))), strict=True)
    draft.is_mine, draft.is_shared = writer == rank, set(writers) == {0}
    if draft.is_shared or (each_node and None not in writers):
        return
    if len(set(targets)) > 1 and (None in writers or len(leaders) == 1):
        raise CheckpointError(f"The ranks gave save_state different folders:\n{by_rank(targets)}\nGive all the same.")
    raise CheckpointError(
        f"{name_ranks(rank for rank, writer in enumerate(writers) if writer != 0)} cannot see the folder that rank 0 "
        f"saves to, so the job could not resume from it:\n{by_rank(targets)}\n"
        "Save to one folder on a shared disk, or set ProjectConfiguration(save_on_each_node=True)."
    )


def _save_id(target: Path) -> str | None:
    return (atomic.read_manifest(target) or {}).get("id")


def recover(target: Path) -> None:
    """Finish a save that was killed while being published, and check that all ranks see the same one."""
    headline = f"Loading {target} failed."
    _node_by_node(headline, atomic.is_half_published(target), lambda: atomic.finish_publishing(target))
    with together(headline):
        own = _save_id(target)
    published = set(from_all_ranks(own))
    if len(published) == 1:
        return
    # No node publishes before all have sealed their drafts, so a draft that another node has published is whole.
    drafts = [draft for token in published - {None} for draft in atomic.drafts_of(target, token)]

    def catch_up() -> None:
        if drafts[0].exists():  # Another node with this folder may have had its turn.
            atomic.publish(drafts[0], target)

    _node_by_node(headline, bool(drafts), catch_up)
    found = from_all_ranks(_save_id(target))
    if len(set(found)) > 1:
        raise CheckpointError(
            f"The ranks do not see the same checkpoint in {target}:\n"
            f"{by_rank(f'save {token}' if token else 'none' for token in found)}\n"
            "Copy one node's folder to the others, or put it on a shared disk."
        )


def _node_by_node(headline: str, needed: bool, action: Callable[[], None]) -> None:
    """The first rank of each node where it is `needed` acts. They take turns, since nodes may share a folder."""
    state = PartialState()
    for rank, acts in enumerate(from_all_ranks(needed and state.is_local_main_process)):
        if acts:
            with together(headline):
                if rank == state.process_index:
                    action()
