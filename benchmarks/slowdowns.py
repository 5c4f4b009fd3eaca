"""Seeded slowdowns of five kinds on real CPU ranks: how often `job-slowed` names the right line, and how soon.

The jobs mostly sleep, so several run at once.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import verdict

WITHIN = 60.0
JOB = """\
import io, os, sys, time
import torch, torch.distributed as dist

kind, extra = sys.argv[1], float(sys.argv[2])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer, began = torch.optim.SGD(model.parameters(), 0.01), time.time()
torch.manual_seed(dist.get_rank())

def more(*kinds):
    if kind not in kinds or time.time() < began + 30:
        return 0
    open("slow", "a").close()
    return extra

class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.03 + more("data"))  # data
            yield torch.randn(4, 8)

class Disk(io.BytesIO):
    def flush(self):
        time.sleep(more("save"))  # save

for batch in torch.utils.data.DataLoader(Data(), None):
    time.sleep(0.06 + more("compute"))  # compute
    time.sleep(0.01 + more("one-rank") * dist.get_rank())  # one-rank
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if more("save"):
        torch.save(model.state_dict(), Disk())
    if more("new-line"):
        time.sleep(extra)  # new-line
"""
KINDS = ("data", "compute", "one-rank", "save", "new-line")


def is_found(seed: int) -> bool:
    kind, extra = KINDS[seed % len(KINDS)], random.Random(seed).uniform(0.05, 0.3)  # A step takes 0.1 s.
    line = next(number for number, text in enumerate(JOB.splitlines(), 1) if text.endswith(f"# {kind}"))
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), 2 if kind == "one-rank" else 1
        (folder / "job.py").write_text(JOB)
        flags = f"--standalone --nproc_per_node {ranks} --run_dir run --stop_on job-slowed job.py {kind} {extra}"
        with subprocess.Popen(["rankcall", "torchrun", *flags.split()], cwd=folder, stderr=subprocess.DEVNULL) as job:
            while job.poll() is None and not (folder / "slow").exists():
                time.sleep(0.2)
            began = time.monotonic()
            try:
                job.wait(WITHIN)
            except subprocess.TimeoutExpired:
                job.terminate()
        cause = json.loads((folder / "run" / "report.json").read_text())["findings"][0]
    lines = [place["line"] for place in cause["locations"]]
    right = (cause["code"], lines, cause["ranks"]) == ("job-slowed", [line], [1] if ranks > 1 else [])
    said = "right" if right else f"WRONG, at lines {lines}"
    print(
        f"{seed} {kind} +{extra:.2f} s: {said} after {time.monotonic() - began:.0f} s: {cause['summary']}", flush=True
    )
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at_once", type=int, default=10)
    with ThreadPoolExecutor(parser.parse_args().at_once) as pool:
        right = sum(pool.map(is_found, range(30)))
    return int(not verdict(f"{right} of 30 slowdowns got the right line within {WITHIN:.0f} s", right >= 28))


if __name__ == "__main__":
    sys.exit(main())
