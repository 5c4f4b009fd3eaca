"""Wraps a built-in function in a way that the script does not notice."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


class Builtin:
    """Unlike a Python function, a built-in does not bind as a class's attribute, and pickles by its public name."""

    def __init__(self, module: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the original, and then the call's own arguments."""
        self.__wrapped__ = original = getattr(module, name)
        self._replacement = replacement
        self.__module__, self.__name__, self.__qualname__, self.__doc__ = module.__name__, name, name, original.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._replacement(self.__wrapped__, *arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def wrap(module: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    if hasattr(module, name):
        setattr(module, name, Builtin(module, name, replacement))
