"""The logs in tests/data/logs: composed ones, and what torchrun really printed."""

import pytest

from rankcall.model.finding import Certainty

from support.logs import EXPECTED, HERE, explain, verdict

TORCHRUN = {
    "two-nodes": None,
    "both-rank-zero": ("duplicate-node-rank", []),
    "two-workers-one-rank": ("duplicate-node-rank", []),
    "third-node-never-starts": ("node-missing", []),
    "main-port-taken": ("port-in-use", []),
    "main-address-is-a-path": ("config-invalid", []),
    "main-name-unknown": ("name-unresolvable", []),
    "main-address-of-nobody": ("main-unreachable", []),
    "main-port-filtered": ("main-unreachable", []),
    "ports-differ": ("main-unreachable", []),  # The main node does not print its port.
    "own-name-is-loopback": ("wrong-interface", []),
    "own-name-is-docker-bridge": ("wrong-interface", []),
    "interface-set-to-loopback": ("wrong-interface", []),
    "rank-raises": ("rank-crashed", [3]),
    "rank-segfaults": ("rank-crashed", [1]),
    "rank-killed": ("rank-killed", [2]),
    "ctrl-c": ("interrupted", []),
    "small-shm-overflows": ("shm-too-small", [1]),
    "gather-on-main-only": ("collective-mismatch", [0]),
    "uneven-batches": ("collective-mismatch", [2]),
    "shapes-differ": ("collective-mismatch", []),  # Rank 3 aborted on what rank 2 had sent, and is not at fault.
    "models-differ": ("model-mismatch", [3]),
    "rank-returns-early": ("rank-left-early", [1]),
    "rank-stuck": ("rank-stuck", [2]),
    "cable-cut": ("cause-unknown", []),
}


@pytest.mark.parametrize("row", EXPECTED, ids=lambda row: row["file"])
def test_composed_log_gets_its_label(row):
    report = explain(HERE / "composed" / row["file"])
    if row["accepted_codes"] == "none":
        assert (report.outcome, report.findings) == ("ok", [])
        return
    code, ranks = verdict(report)
    assert code in row["accepted_codes"].split()
    assert ranks == ([] if row["culprit_rank"] == "-" else [int(row["culprit_rank"])])
    if row["log_strength"] != "proves":
        assert report.findings[0].certainty is Certainty.LIKELY
        assert "Likely causes, in order:" in report.findings[0].evidence
    else:
        assert report.findings[0].certainty is Certainty.PROVEN


@pytest.mark.parametrize("name", TORCHRUN)
def test_torchruns_real_output_is_explained(name):
    assert verdict(explain(HERE / "torchrun" / name)) == TORCHRUN[name]


@pytest.mark.parametrize("name", ["rank-raises", "rank-killed", "gather-on-main-only", "models-differ", "ctrl-c"])
def test_nodes_that_share_a_file_without_labels_are_told_apart(tmp_path, name):
    merged = tmp_path / "slurm-7.out"
    merged.write_bytes(b"".join(path.read_bytes() for path in sorted((HERE / "torchrun" / name).iterdir())[::-1]))
    assert verdict(explain(merged)) == TORCHRUN[name]


@pytest.mark.parametrize("name", ["rank-raises", "rank-killed", "small-shm-overflows", "models-differ"])
def test_bystanders_node_alone_accuses_nobody(name):
    assert verdict(explain(HERE / "torchrun" / name / "node0.log")) == ("cause-unknown", [])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gather-on-main-only", ("collective-mismatch", [0])),
        ("uneven-batches", ("collective-mismatch", [2])),
        ("rank-returns-early", ("rank-stuck", [1])),  # A dump does not show that its rank has exited.
    ],
)
def test_real_recorder_dumps_are_explained(name, expected):
    assert verdict(explain(HERE / "dumps" / name)) == expected


def test_dumps_prove_what_the_logs_only_suggest():
    logs, dumps = HERE / "torchrun" / "gather-on-main-only", HERE / "dumps" / "gather-on-main-only"
    assert explain(logs).findings[0].certainty is Certainty.LIKELY
    cause = explain(logs, dumps).findings[0]
    assert (cause.code.value, cause.certainty, list(cause.ranks)) == ("collective-mismatch", Certainty.PROVEN, [0])
