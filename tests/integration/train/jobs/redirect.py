"""Runs a script as if its own `from accelerate` imports said `from rankcall`. Other modules get the real one."""

import builtins
import sys
from pathlib import Path


def redirected(name, globals=None, locals=None, fromlist=(), level=0):
    if name.split(".")[0] == "accelerate" and not name.startswith("accelerate.test_utils") and fromlist:
        name = name.replace("accelerate", "rankcall", 1)
    return builtins.__import__(name, globals, locals, fromlist, level)


sys.argv = sys.argv[1:]
script = Path(sys.argv[0])
sys.path[0] = str(script.parent)
scope = {"__name__": "__main__", "__file__": str(script), "__builtins__": vars(builtins) | {"__import__": redirected}}
exec(compile(script.read_text(), script, "exec"), scope)
assert "rankcall.train.state" in sys.modules, "the script never used rankcall"
