"""A made-up libnvidia-ml.so.1, so that the real NVML bindings run on a machine without GPUs.

`fake_nvml(tmp_path, 2)` or `fake_nvml(tmp_path, [Card(), Card(process=42)])` gives the variables that select it.
`change(variables, 1, lost=1)` then changes a card under the programs that have loaded the library.
"""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

GIB = 1 << 30
DRIVER_MISMATCH = 18  # NVML_ERROR_LIB_RM_VERSION_MISMATCH
GPU_IS_LOST = 15
PROHIBITED, EXCLUSIVE = 2, 3
MPS_SERVER = 4000  # The process with this id has the name of NVIDIA's MPS server.


@dataclass
class Card:
    """Card n has the UUID `uuid(n)` and sits at PCI address `bus_id(n)`."""

    used: int = 0
    mode: int = 0
    process: int = 0
    mig: bool = False
    error: int = 0


def uuid(index):
    return f"GPU-{index:08x}-0000-0000-0000-000000000000"


def bus_id(index):
    return f"0000:{0x10 + index:02x}:00.0"


SOURCE = r"""
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
typedef unsigned long long bytes;
typedef struct { bytes used; int mode; unsigned process; int mig, error; } Card;
typedef struct { char old_id[16]; unsigned domain, bus, device; } Pci;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;
static Card cards[COUNT + 1] = {CARDS};

/* What `change` has written, or 0. */
static int now(Card *card, const char *name) {
    char path[4096];
    int value = 0;
    snprintf(path, sizeof path, "%s/%d-%s", FOLDER, (int)(card - cards), name);
    FILE *file = fopen(path, "r");
    if (file) { fscanf(file, "%d", &value); fclose(file); }
    return value;
}

int nvmlInitWithFlags(unsigned flags) { while (HANGS) sleep(1); return INIT_ERROR; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "made-up error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "550.54.15"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = CUDA; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = COUNT; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, Card **card) {
    while (now(cards + n, "hangs")) usleep(10000);
    *card = cards + n;
    return now(*card, "lost") ? 15 : cards[n].error;
}
int nvmlDeviceGetName(Card *card, char *text, unsigned size) { snprintf(text, size, "Made-up GPU"); return 0; }
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08x-0000-0000-0000-000000000000", (unsigned)(card - cards));
    return 0;
}
int nvmlDeviceGetPciInfo_v3(Card *card, Pci *pci) { pci->bus = 0x10 + (card - cards); return 0; }
int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    *memory = (Memory){80ULL << 30, (80ULL << 30) - card->used, card->used};
    return 0;
}
int nvmlDeviceGetComputeMode(Card *card, int *mode) { *mode = card->mode; return 0; }
int nvmlDeviceGetMigMode(Card *card, unsigned *now, unsigned *next) { *now = *next = 1; return card->mig ? 0 : 3; }
int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *count, Process *found) {
    unsigned process = now(card, "process") ?: card->process;
    *count = process != 0;
    if (!process) return 0;
    if (!found) return 7;
    if (now(card, "process")) close(creat(FOLDER "/listed", 0600));
    *found = (Process){process, card->used};
    return 0;
}
int nvmlSystemGetProcessName(unsigned pid, char *text, unsigned size) {
    snprintf(text, size, pid == MPS_SERVER ? "/usr/bin/nvidia-cuda-mps-server" : "python");
    return 0;
}
int nvmlDeviceGetUtilizationRates(Card *card, unsigned *rates) { rates[0] = now(card, "utilization"); return 0; }
int nvmlDeviceGetTemperature(Card *card, int sensor, unsigned *degrees) { *degrees = 40; return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, bytes *bits) { *bits = now(card, "throttle"); return 0; }
int nvmlDeviceGetTotalEccErrors(Card *card, int uncorrected, int for_life, bytes *count) {
    *count = uncorrected && !for_life ? now(card, "ecc") : 99;
    return 0;
}
int nvmlDeviceGetRemappedRows(Card *card, unsigned *corrected, unsigned *not, unsigned *pending, unsigned *failed) {
    *pending = now(card, "remap_pending");
    *failed = now(card, "remap_failed");
    return 0;
}
int nvmlDeviceGetNvLinkState(Card *card, unsigned link, unsigned *active) {
    *active = !(now(card, "nvlinks_down") >> link & 1);
    return link < 4 ? 0 : 2;
}
"""


def fake_nvml(folder, cards, *, cuda=12040, init_error=0, hangs=False):
    """Builds the library under `folder`. `cards` is a number of idle 80 GiB cards, or a list of `Card`."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    cards = [Card()] * cards if isinstance(cards, int) else cards
    rows = "".join(f"{{{card.used}ULL,{card.mode},{card.process},{card.mig:d},{card.error}}}," for card in cards)
    macros = {"CARDS": rows + "{0}", "COUNT": len(cards), "CUDA": cuda, "INIT_ERROR": init_error, "HANGS": int(hangs)}
    home = tempfile.mkdtemp(prefix="nvml-", dir=folder)
    macros |= {"FOLDER": f'"{home}"', "MPS_SERVER": MPS_SERVER}
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    command = ["cc", "-shared", "-fPIC", *defines, "-o", f"{home}/libnvidia-ml.so.1", "-xc", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return {"LD_LIBRARY_PATH": home}


def change(variables, card, **values):
    """The names are those that the library passes to `now`. `throttle` and `nvlinks_down` are bit masks."""
    for name, value in values.items():
        (draft := Path(variables["LD_LIBRARY_PATH"], "draft")).write_text(str(value))
        draft.replace(draft.with_name(f"{card}-{name}"))


def was_listed(variables):
    """Whether someone has asked the library about a process that `change` has put on a card."""
    return Path(variables["LD_LIBRARY_PATH"], "listed").exists()
