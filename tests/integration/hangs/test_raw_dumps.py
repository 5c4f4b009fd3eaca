"""`--keep_dumps` stores what the recorders held, and a replay parses that afresh."""

import gzip
import json
import subprocess

from support import ROOT


def test_a_replay_takes_the_kept_dumps_through_the_parser(tmp_path):
    def replayed():
        return json.loads(subprocess.check_output(["rankcall", "explain", "--replay", "--json", tmp_path]))["findings"]

    launch = ["rankcall", "torchrun", "--keep_dumps", "--run_dir", tmp_path, "--nproc_per_node", "2"]
    assert subprocess.run([*launch, ROOT / "examples" / "hang.py"]).returncode == 1
    live = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    assert replayed()[0] == live and "all_gather" in live["summary"]
    for path in tmp_path.glob("nodes/*/dumps/*"):
        text = gzip.decompress(path.read_bytes())
        assert json.loads(text)["torch"].startswith("2.")
        path.write_bytes(gzip.compress(text.replace(b"gloo:all_gather", b"gloo:broadcast")))
    assert "broadcast" in replayed()[0]["summary"]
