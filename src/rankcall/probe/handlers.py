"""Whether the script would catch an error of torch.distributed where a thread stands, and so may go on after it."""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
from types import FrameType
from typing import Iterable


def would_catch(frames: Iterable[FrameType]) -> bool:
    return any(
        first <= (frame.f_lineno or 0) <= last
        for frame in frames
        for first, last, scope in _guarded_lines(frame.f_code.co_filename)
        if scope == frame.f_code.co_name
    )


@functools.lru_cache(maxsize=64)
def _guarded_lines(file: str) -> list[tuple[int, int, str]]:
    """The first and last line of each block whose RuntimeError is swallowed, and the function that it is in."""
    source = "".join(linecache.getlines(file))
    if "except" not in source and "suppress" not in source:
        return []
    try:
        pending: list[tuple[ast.AST, str]] = [(ast.parse(source), "<module>")]
    except (SyntaxError, ValueError):  # The file has been edited since the job started.
        return []
    found = []
    while pending:
        node, scope = pending.pop()
        if isinstance(node, (ast.Try, ast.With)) and _swallows(node):
            found.append((node.body[0].lineno, node.body[-1].end_lineno or 0, scope))
        inner = node.name if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) else scope
        pending += [(child, inner) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return found


def _swallows(block: ast.Try | ast.With) -> bool:
    if isinstance(block, ast.Try):
        fitting = (handler for handler in block.handlers if handler.type is None or _may_match(handler.type))
        return any(not isinstance(handler.body[-1], ast.Raise) for handler in fitting)
    calls = (item.context_expr for item in block.items if isinstance(item.context_expr, ast.Call))
    return any(_name(call.func) == "suppress" and any(map(_may_match, call.args)) for call in calls)


def _may_match(kind: ast.expr) -> bool:
    """Only a built-in exception that is no base of RuntimeError is known not to."""
    if isinstance(kind, ast.Tuple):
        return any(map(_may_match, kind.elts))
    builtin = getattr(builtins, _name(kind), None)
    return not isinstance(builtin, type) or issubclass(RuntimeError, builtin)


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
