"""Loads rankcall's probe, and then the `sitecustomize` that this one hides.

It is alone in its folder, so that putting the folder on PYTHONPATH shadows nothing else.
"""

import os
import sys


def _load_probe(boot: str) -> None:
    # The job's Python may lack rankcall, and importlib.util costs more than all the rest of the probe's start.
    package = type(sys)("_rankcall_probe")
    package.__path__ = [os.path.dirname(boot)]
    sys.modules[package.__name__] = package
    startup = __import__("_rankcall_probe.startup", fromlist=["start"])
    package.__dict__["annotate"] = startup.state.annotate
    startup.start()


def _load_next() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_boot = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _boot]
try:
    if "_rankcall_probe" not in sys.modules:
        _load_probe(_boot)
except Exception as _error:
    print(f"rankcall: the probe did not load, so this process is not watched: {_error!r}", file=sys.stderr)
_load_next()
