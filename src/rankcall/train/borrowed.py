"""Gives rankcall's public modules the rest of the names that Accelerate's modules have.

Names that do not depend on an `Accelerator`'s internals, such as the big-model functions, hooks and constants, come
from the installed Accelerate. Importing one of the others says what to use instead.
"""

import dis
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

from rankcall.train.availability import is_installed
from rankcall.train.state import AcceleratorState, PartialState
from rankcall.train.unsupported import MISSING_NAMES

INSTALL = "Install Accelerate with `pip install 'rankcall[accelerate]'`."


def from_accelerate(module: str, purpose: str) -> Any:
    """Import one of Accelerate's modules, and tell Accelerate of our ranks, since its functions read its own state."""
    if not is_installed("accelerate"):
        raise ImportError(f"{purpose} needs Accelerate, which is not installed. {INSTALL}")
    theirs = import_module(module)
    if AcceleratorState._shared_state:
        AcceleratorState().share_with_accelerate()
    elif PartialState._shared_state:
        PartialState().share_with_accelerate()
    return theirs


def other_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the public module of this name."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if submodule := sys.modules.get(f"{module}.{name}"):
            return submodule
        # `from module import name` would replace the text of an AttributeError with its own. Any other lookup must
        # get one: pickle, for example, asks every loaded module for the name of a function that has no `__module__`.
        caller = sys._getframe(1)
        error = ImportError if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM" else AttributeError
        if name in MISSING_NAMES:
            raise error(f"rankcall does not have `{name}`. {MISSING_NAMES[name]}")
        if not is_installed("accelerate"):
            raise error(f"{module} has no `{name}` of its own, and takes further names from Accelerate. {INSTALL}")
        theirs = from_accelerate(module.replace("rankcall", "accelerate", 1), name)
        if not hasattr(theirs, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _ours(name, getattr(theirs, name))

    return find


def _ours(name: str, theirs: Any) -> Any:
    """Accelerate's modules also show what they import, such as `Accelerator`. Where rankcall has that, it wins."""
    for home in ("accelerator", "data_loader", "logging", "optimizer", "scheduler", "state", "tracking", "utils"):
        module = import_module(f"rankcall.{home}")
        if name in module.__all__:
            return getattr(module, name)
    return theirs


def add_submodules(parent: ModuleType, names: Iterable[str]) -> None:
    """Each has the parent's own names, and the rest of Accelerate's submodule.

    As with os.path, an entry in sys.modules is all that `from rankcall.utils.operations import gather` needs.
    """
    for name in names:
        module = sys.modules[f"{parent.__name__}.{name}"] = ModuleType(f"{parent.__name__}.{name}")
        vars(module).update({own: getattr(parent, own) for own in parent.__all__})
        vars(module).update(__getattr__=other_names(module.__name__))
