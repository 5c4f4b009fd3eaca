from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Location
from rankcall.report.terminal import render


def test_error_reads_like_a_compilers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finding = Finding(
        code=Code.COLLECTIVE_MISMATCH,
        summary="rank 0 called all_gather while ranks 1-15 called barrier",
        locations=[
            Location(0, f"{tmp_path}/train.py", 88, "    gather(loss)", "gpu-a"),
            Location(1, f"{tmp_path}/train.py", 103, "wait()", ranks=range(1, 16)),
        ],
        evidence=["Both are collective #4."],
        fix="Call gather on every rank.",
    )
    assert render(finding) == (
        "error[collective-mismatch]: rank 0 called all_gather while ranks 1-15 called barrier\n\n"
        "  rank 0       gpu-a   train.py:88    gather(loss)\n"
        "  ranks 1-15           train.py:103   wait()\n\n"
        "  Both are collective #4.\n\n"
        "  fix: Call gather on every rank.\n"
        "  more: rankcall explain collective-mismatch\n"
    )


def test_guess_is_called_a_guess_and_a_host_name_stays_text():
    host = "gpu\x1b[2J\r\u202e"
    place = Location(0, host, 1, host, host)
    finding = Finding(
        code=Code.NODE_LOST, certainty=Certainty.LIKELY, summary=host, locations=[place], evidence=[host], fix=host
    )
    assert render(finding).replace("\n", "").isprintable()
    assert "(likely, not proven)" in render(finding)
