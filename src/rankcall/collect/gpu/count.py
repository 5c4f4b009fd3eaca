"""Counts the accelerators that this node's ranks could use."""

import os
from collections.abc import Mapping

from rankcall.collect.gpu.query import query_gpus
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal

TIMEOUT = 180  # A first import of torch from a network file system can take minutes.
PROGRAMS = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "programs")
# Neither the program's folder nor the working one goes on sys.path, where a file could shadow a library's module.
_RUN = "import runpy, sys; sys.path = [p for p in sys.path if p]; runpy.run_path(sys.argv[1], run_name='__main__')"


def ask_python(python: str, program: str, environ: Mapping[str, str]) -> bytes:
    """The last line that one of `programs/` prints under that interpreter."""
    from rankcall.collect.run_child import output_of

    return output_of([python, "-c", _RUN, os.path.join(PROGRAMS, f"{program}.py")], environ, TIMEOUT)


def count_devices(python: str, environ: Mapping[str, str]) -> int:
    """Asks NVML, or else the ranks' torch. An interpreter that cannot import torch has none.

    A driver that does not answer raises Refusal: to guess 0 would quietly start a GPU job on one process.
    """
    facts = query_gpus(environ)
    # CUDA shows a process fewer MIG slices than CUDA_VISIBLE_DEVICES may list, so torch's own count asks CUDA then.
    if facts and facts.present and not any(gpu.mig for gpu in facts.visible):
        return len(facts.visible)
    try:
        return int(ask_python(python, "devices", environ))
    except TimeoutError as error:
        raise Refusal(
            Finding(
                code=Code.GPU_UNAVAILABLE,
                summary=f"the GPUs could not be counted: torch in {python} gave {error}",
                nodes=[os.uname().nodename],
                evidence=[facts.trouble] if facts and facts.trouble else [],
                fix="See whether nvidia-smi or rocm-smi answers. To skip the count, give the number of ranks.",
            )
        ) from None
    except (OSError, ValueError):
        return 0
