"""Chooses a remedy for ranks that have failed with one error."""

import re
from collections.abc import Sequence

from rankcall.diagnose.remedies import hangs
from rankcall.diagnose.remedies.signs import remedy_for
from rankcall.diagnose.remedies.table import Advice, Remedy
from rankcall.diagnose.secondary_failures import is_bystander, said
from rankcall.model import words
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.stacks import library, passes_through

# The files and functions in which a rank stands while it writes a checkpoint.
_WRITERS = re.compile(
    r"torch/serialization\.py:_?save|safetensors/\w+\.py:save_|numpy/lib/\w+\.py:_?save|transformers/\w+\.py:_?save"
)
_STARTS_A_PROGRAM = re.compile(r"/subprocess\.py:_execute_child")
_MOVES_OR_DELETES = re.compile(r"/shutil\.py:_?(?:rmtree|move)")
_RENAMES = re.compile(r"No such file or directory: '[^']*' -> '")  # OSError names both files of a rename.
_DEEPSPEED_CONFIG = re.compile(r"deepspeed/runtime/config\.py:__init__")
_BASE64 = re.compile(r"/base64\.py:")
_COMPILERS_CACHE = re.compile(r"triton/(?:runtime/cache|compiler/compiler)\.py:|torch/_inductor/codecache\.py:")
# A loader's worker hands over each tensor through a socket of its own.
_RECEIVES_A_BATCH = re.compile(r"torch/multiprocessing/reductions\.py:rebuild_storage_fd")
_CONNECTION_LOST = ("FileNotFoundError", "ConnectionResetError", "ConnectionRefusedError", "EOFError")
# One rank builds an extension. The others wait for its lock, and then load the library whether it was built or not.
_LOADS_A_BUILD = re.compile(r"torch/utils/cpp_extension\.py:_import_module_from_library")
_NEVER_BUILT = re.compile(r"/[^/\s]+\.so: cannot open shared object file: No such")  # A dependency has no folder.
_STARTS_A_CHILD = re.compile(r"/multiprocessing/(?:popen_\w+|forkserver)\.py:")
_READERS = re.compile(
    r"torch/serialization\.py:_?load|safetensors/\w+\.py:load|numpy/lib/\w+\.py:load|:from_pretrained"
)


def for_error(views: Sequence[RankView], snapshot: JobSnapshot) -> Advice | None:
    """The first of these ranks stands for all."""
    raised, error = views[0].raised, said(views[0])
    # The exception itself counts before those that it was raised from, which the program may have expected.
    remedy = remedy_for(said(views[0], with_causes=False)) or remedy_for(error)
    seen: list[str] = []
    if remedy is Remedy.UNUSED_PARAMETERS:
        return hangs.unused_parameters(views) or Advice(remedy)
    if _lost_a_child(remedy, views[0]) and (advice := hangs.main_guard(views[0])):
        return advice
    if _is_in(views[0], _DEEPSPEED_CONFIG) and (_is_in(views[0], _BASE64) or "UnicodeDecodeError" in error):
        remedy, seen = Remedy.MISSING_FILE, ["DeepSpeed found no config file at that path, and took it for base64."]
    elif special := _by_the_stack(remedy, views[0]):
        return Advice(special)
    about_a_file = remedy in (Remedy.MISSING_FILE, Remedy.DAMAGED_FILE, Remedy.MODEL_NOT_FOUND)
    if about_a_file or (remedy is None and _is_in(views[0], _READERS)):
        failed = {view.rank for view in views}
        if writers := [view.rank for view in snapshot.ranks if view.rank not in failed and _is_in(view, _WRITERS)]:
            return Advice(
                Remedy.WAIT_FOR_THE_WRITER, [f"At that moment {words.ranks(writers)} had not finished a save."]
            )
    if remedy is Remedy.MISSING_FILE and _only_on_other_nodes(views, snapshot):
        return Advice(Remedy.FILE_ON_EVERY_NODE, seen)
    if remedy is None and raised and raised.type in ("AttributeError", "TypeError") and raised.stack:
        return Advice(Remedy.INSIDE_A_LIBRARY) if library(raised.stack[0].file) not in ("", "torch") else None
    if remedy is None and len(views) > 1 and _spares_rank_0(snapshot) and _only_on_other_nodes(views, snapshot):
        return Advice(Remedy.NODE_DIFFERS)
    return Advice(remedy, seen) if remedy else None


def _lost_a_child(remedy: Remedy | None, view: RankView) -> bool:
    is_cut_off = view.raised is not None and view.raised.type in (*_CONNECTION_LOST, "BrokenPipeError")
    return remedy is Remedy.CHILD_DIED or (is_cut_off and _is_in(view, _STARTS_A_CHILD))


def _by_the_stack(remedy: Remedy | None, view: RankView) -> Remedy | None:
    """An error about a file means something else where the file is a library's own."""
    if view.raised and view.raised.type in _CONNECTION_LOST and _is_in(view, _RECEIVES_A_BATCH):
        return Remedy.CHILD_DIED
    if _is_in(view, _LOADS_A_BUILD) and _NEVER_BUILT.search(said(view)):
        return Remedy.COMPILER
    if remedy is Remedy.MISSING_FILE and _is_in(view, _STARTS_A_PROGRAM):
        return Remedy.MISSING_PROGRAM
    if remedy in (Remedy.MISSING_FILE, Remedy.BAD_JSON, Remedy.DAMAGED_FILE) and _is_in(view, _COMPILERS_CACHE):
        return Remedy.FILE_SYSTEM
    if remedy is Remedy.MISSING_FILE and (_RENAMES.search(said(view)) or _is_in(view, _MOVES_OR_DELETES)):
        return Remedy.ONE_WRITER
    return None


def _is_in(view: RankView, functions: re.Pattern[str]) -> bool:
    return passes_through(view.raised.stack if view.raised else view.stack, functions)


def _spares_rank_0(snapshot: JobSnapshot) -> bool:
    return not any(view.rank == 0 and view.raised and not is_bystander(view) for view in snapshot.ranks)


def _only_on_other_nodes(views: Sequence[RankView], snapshot: JobSnapshot) -> bool:
    """Whether the node of rank 0, which is where scripts write their files, is spared."""
    first = next((view.host for view in snapshot.ranks if view.rank == 0), "")
    return bool(first) and all(view.host not in ("", first) for view in views)
