"""An unpickler that can build nothing but lists, tuples, dicts, strings and numbers.

Overriding `find_class` would stop a pickle from running code, but not from exhausting memory with one huge memo
index, or from overflowing the C stack with a deeply nested dict key. So this follows the opcodes itself.
"""

import pickletools
from typing import Any

DEEPEST = 32
MAX_OPCODES = 5_000_000  # A full recorder, 2,000 entries with deep stacks, has about a million.

_VALUES = frozenset({
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
})  # fmt: skip
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_TO_MARK = frozenset({"TUPLE", "APPENDS", "SETITEMS"})


class NotPlain(ValueError):
    """The pickle is damaged, too large, or holds more than plain data."""


def loads(data: bytes) -> object:
    try:
        return _run(data)
    except NotPlain:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise NotPlain("it is damaged or cut short") from error


def _run(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _VALUES or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _TAKEN or name in _TO_MARK:
            _gather(stack, name, marks.pop() if name in _TO_MARK else len(stack) - _TAKEN[name])
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise NotPlain(f"it holds more than plain data (pickle opcode {name})")
        if len(marks) > DEEPEST or count > MAX_OPCODES:
            raise NotPlain(f"it is nested more than {DEEPEST} deep or has more than {MAX_OPCODES:,} items")
    return stack.pop()


def _gather(stack: list[Any], name: str, start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(isinstance(key, str) for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise NotPlain("it has a key that is not a string")
