"""Why a backend's thread aborted a rank. A C++ thread with the name of NCCL's watchdog stands for it."""

import shutil
import subprocess

import pytest

from support.hangs.rig import run

WATCHDOG = """
#include <pthread.h>
#include <stdexcept>
#include <string>
#include <thread>
namespace c10 { struct DistBackendError : std::runtime_error { using runtime_error::runtime_error; }; }
extern "C" void fail(const char* reason) {
  std::thread([text = std::string(reason)] {
    pthread_setname_np(pthread_self(), "pt_nccl_watchdg");
    std::rethrow_exception(std::make_exception_ptr(c10::DistBackendError(text)));
  }).detach();
}
"""
TERMINATED = "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with exception: "


@pytest.fixture(scope="module")
def watchdog(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("watchdog") / "watchdog.so"
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-pthread", "-xc++", "-", "-o", path], input=WATCHDOG.encode(), check=True
    )
    return path


def abort(folder, watchdog, reason, state="scheduled"):
    """Rank 0 waits for rank 1, which sleeps, and is then aborted."""
    source = f"""
        import ctypes
        player = Player("survives-oom", "stalled", RANK, WORLD).join().issue()
        if RANK == 0:
            time.sleep(1)
            player.entries[-1]["state"] = "{state}"
            ctypes.CDLL("{watchdog}").fail({(TERMINATED + reason).encode()!r})
        player.stand()
    """
    return run(folder, source, recorded=True).cause


@pytest.mark.parametrize("state", ["scheduled", "completed"])  # The abort may complete the stuck call.
def test_after_a_timeout_the_rank_that_was_waited_for_is_blamed(tmp_path, watchdog, state):
    reason = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
    cause = abort(tmp_path, watchdog, reason, state)
    assert (cause.code, list(cause.ranks)) == ("rank-stuck", [1]), cause


def test_an_error_of_its_own_gpu_is_the_aborted_ranks(tmp_path, watchdog):
    cause = abort(tmp_path, watchdog, "CUDA error: uncorrectable ECC error encountered")
    assert (cause.code, list(cause.ranks)) == ("gpu-fault", [0]), cause
