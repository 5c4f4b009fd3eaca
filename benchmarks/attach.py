"""How long `rankcall attach` takes to name a hang on two hosts, under plain torchrun.

    python benchmarks/attach.py

It needs root, for its test hosts, and sshd. Exits 1 if the target is missed.
"""

import sys
import tempfile
from pathlib import Path

from rig import cluster, scenarios, verdict

from support.lab import attaching
from support.servers import Site

# In the last two, attach waits for a host that is silent, or whose ssh stalls.
HANGS = ("gather-on-main-only", "rank-stuck", "cable-cut", "switch-drops-jumbo-frames")
TRIES = 3
TARGET = 10.0


def meets_target(name: str) -> bool:
    scenario = next(row for row in scenarios.SCENARIOS if row.name == name)
    with tempfile.TemporaryDirectory() as folder, cluster.cluster(Path(folder), scenario.nodes) as hosts:
        site = Site(hosts, Path(folder))
        site.set_up_ssh()
        attaching.start(scenario, site)
        answers = [attaching.attach(site, attaching.all_hosts(site)) for _ in range(TRIES)]
    right = sum(bool(report) and report["findings"][0]["code"] == scenario.error for report, _ in answers)
    longest = max(seconds for _, seconds in answers)
    figure = f"{name}: right in {right} of {TRIES} tries, the longest taking {longest:.1f} s (target: {TARGET:.0f} s)"
    return verdict(figure, right == TRIES and longest <= TARGET)


if __name__ == "__main__":
    sys.exit(sum(map(meets_target, HANGS)) < len(HANGS))
