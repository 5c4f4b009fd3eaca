"""The page, as headless Chromium shows it. Set RANKCALL_SCREENSHOTS to a folder to keep pictures of it."""

import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import threading
from html import unescape
from pathlib import Path

import msgspec
import pytest

from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Report
from rankcall.model.measurements import Device, Measurements, Pair, Point, Stage, Workaround

from support.log_messages import STEPS, labelled, torchrun_fails, traceback, watchdog
from support.logs import HERE, explain

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
FLAGS += "--disable-component-update --hide-scrollbars" + " --no-sandbox" * (os.geteuid() == 0)
# The page allows no script, so a page around it measures it.
FRAME = """<body style="margin:0"><iframe src="page.html" style="width:1200px;height:1500px;border:0" onload="
const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
document.querySelector('output').textContent = JSON.stringify({
  sections: all('section').map((node) => node.id), cause: texts('#cause h2')[0],
  tags: all('*').map((node) => node.localName),
  cells: all('.grid .cell').length, nodes: all('.node').length, guilty: texts('.grid .fault'),
  parted: texts('td.parted'), folds: texts('#stacks summary b'), bad: all('.matrix .slow').map((node) => node.title),
  points: all('circle').length, width: page.documentElement.scrollWidth, height: page.body.scrollHeight,
})"></iframe><output hidden></output>"""


@pytest.fixture
def browse(tmp_path, request):
    """`browse(*inputs)` explains them as a page, and gives what the browser made of it."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    site, asked = tmp_path / "site", []
    site.mkdir()
    (site / "index.html").write_text(FRAME)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site))
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def look(*inputs):
        explain(*inputs, "--html", site / "page.html")
        picture = Path(os.environ.get("RANKCALL_SCREENSHOTS", tmp_path), f"{request.node.name}.png")
        command = [CHROMIUM, *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1200,1500"]
        command += ["--dump-dom", f"--screenshot={picture}", f"http://127.0.0.1:{server.server_port}/"]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
        seen = json.loads(unescape(re.search(r"<output[^>]*>(.*)</output>", dom, re.S)[1]))
        assert set(asked) <= {"/", "/page.html", "/favicon.ico"}
        assert not set(seen["tags"]) & {"script", "img", "link", "a", "iframe", "object"}
        assert seen["width"] <= 1200
        return seen

    yield look
    server.shutdown()
    server.server_close()


def test_four_ranks_show_cause_grid_parting_and_stacks(browse):
    seen = browse(HERE / "torchrun" / "gather-on-main-only", HERE / "dumps" / "gather-on-main-only")
    assert seen["sections"] == ["cause", "ranks", "timeline", "stacks"]
    assert "all_gather" in seen["cause"]
    assert (seen["cells"], seen["nodes"], seen["guilty"]) == (4, 2, ["0"])
    assert [text[:7] for text in seen["parted"]] == ["all_gat", "barrier"]
    assert seen["folds"] == ["rank 0", "ranks 1-3"]


def test_a_thousand_ranks_fit_on_two_screens(browse, tmp_path):
    def node(index):
        ranks = range(8 * index, 8 * index + 8)
        lines = "".join(watchdog(rank, 9317, "BROADCAST" if rank == 613 else "ALLREDUCE", 4096) for rank in ranks)
        return labelled(f"{index}: ", lines + torchrun_fails(0, -6, ranks=8, first=ranks[0], host=f"gpu-{index:03}"))

    (log := tmp_path / "slurm-7.out").write_text(STEPS + "".join(map(node, range(128))))
    seen = browse(log)
    assert (seen["cells"], seen["nodes"], seen["guilty"]) == (1024, 128, ["613"])
    assert len(seen["parted"]) == 2
    assert seen["height"] < 1800


def test_log_text_stays_text(browse, tmp_path):
    attack = '</style></h2>"><img src=/leak onerror=alert(1)><script>fetch("/leak")</script>{{ 7 * 7 }}'
    (log := tmp_path / "<b>.log").write_text(traceback(f"ValueError: {attack} {'x' * 900}", 1, source=attack))
    assert attack in browse(log)["cause"]


@pytest.mark.parametrize("world", [4, pytest.param(1024, marks=pytest.mark.slow)])
def test_measurements_show_curve_and_slow_pair(browse, tmp_path, world):
    sizes = [4**power for power in range(1, 14)]
    rates = [size / (2e-5 + size / 11e9) for size in sizes]
    links = [(source, (source + step) % world) for source in range(world) for step in {1, 2, world // 2 + 1}]
    measured = Measurements(
        ranks=world,
        nodes=max(2, world // 8),
        devices=world,
        backend="nccl",
        placement=[Device(rank, f"gpu-{rank // (2 if world == 4 else 8)}", "cuda:0") for rank in range(world)],
        stages=[Stage("start", "passed"), Stage("bandwidth", "failed", "one link is slow")],
        sweep=[Point(size, size / rate, rate, 1.5 * rate) for size, rate in zip(sizes, rates, strict=True)],
        pairs=[Pair(*link, "slow", 1e8) if link == (1, 2) else Pair(*link, "passed", 11e9) for link in links],
        workarounds=[Workaround("NCCL_IB_DISABLE=1", True, 2e9)],
    )
    cause = Finding(code=Code.LINK_SLOW, summary="the link from rank 1 to rank 2 is slow", ranks=[1, 2], fix="Mend it.")
    (run := tmp_path / "run").mkdir()
    (run / "report.json").write_bytes(msgspec.json.encode(Report(outcome="failed", findings=[cause])))
    (run / "measurements.json").write_bytes(msgspec.json.encode(measured))
    seen = browse(run)
    assert seen["sections"] == ["cause", "ranks", "stages", "bandwidth", "pairs"]
    assert (seen["cells"], seen["points"], seen["bad"]) == (world, len(sizes), ["1 to 2: slow, 100 MB/s"])
