"""Where to look next, for an error that has no remedy of its own and belongs to a known family."""

import re

_TORCH_ASSERT = re.compile(r"INTERNAL ASSERT FAILED at \"?(?P<file>[^\s\":]{1,300})")
# The CUDA runtime and driver, and their libraries, as c10, ATen and NCCL word their failures.
_GPU_ERROR = re.compile(
    r"\b(?:CUDA|HIP|cuDNN|cuFFT)(?: driver| runtime)? error\b|\bCU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_"
)


def general_fix(error: str) -> str:
    """Empty if the error is of no known family."""
    if found := _TORCH_ASSERT.search(error):
        part = "the profiler's `with_stack=True`" if "profiler_python" in found["file"] else "what that file implements"
        return (
            f"One of torch's own checks failed, in {found['file'].rpartition('/')[2]}, which is usually a bug in "
            f"torch. Try another release of torch, or do without {part}."
        )
    if _GPU_ERROR.search(error):
        return (
            "The GPU or its driver refused a call. Check that GPU in `nvidia-smi`, look for Xid lines in `dmesg -T`, "
            "and try another node or driver. If it fails at the same point there, CUDA_LAUNCH_BLOCKING=1 shows the "
            "line that causes it."
        )
    if re.match(r"AssertionError\b", error):
        return "A check in the code failed. Change the settings or the data so that they meet its condition."
    return ""
