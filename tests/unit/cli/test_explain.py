import os

import msgspec
import pytest

from rankcall.cli.explain import main
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.record.folder import RunFolder

from support.log_messages import STEPS, torchrun_fails, traceback
from support.logs import HERE, explain

PORT_TAKEN = HERE / "composed" / "port-taken.log"


def test_code_gives_its_page(capsys):
    assert main(["port-in-use"]) == 0
    assert "port-in-use" in capsys.readouterr().out.splitlines()[0]


def test_no_argument_lists_the_codes(capsys):
    assert main([]) == 0
    assert {code.value for code in Code} <= set(capsys.readouterr().out.split())


def test_near_miss_gets_a_suggestion():
    with pytest.raises(Refusal) as refusal:
        main(["colective_mismatch"])
    assert refusal.value.status == 2
    assert "collective-mismatch" in refusal.value.finding.fix


def test_healthy_log_says_so(capsys):
    main([str(HERE / "composed" / "ok-fp16-overflow-at-start.log")])
    assert capsys.readouterr().out.startswith("No failure found in ")


def test_shared_run_folder_gives_the_node_that_knows_the_cause(tmp_path, capsys):
    cause = Finding(code=Code.RANK_CRASHED, summary="rank 3 raised KeyError", ranks=[3], fix="Mend it.")
    RunFolder(tmp_path, "gpu-b").write("report.json", msgspec.json.encode(Report(outcome="failed", findings=[cause])))
    RunFolder(tmp_path, "gpu-a").write("report.json", msgspec.json.encode(Report()))
    main([str(tmp_path)])
    assert capsys.readouterr().out.startswith("error[rank-crashed]: rank 3 raised KeyError")
    assert explain(tmp_path / "report.json").findings[0].summary == cause.summary


def test_damaged_run_folder_is_refused_by_name(tmp_path):
    (tmp_path / "report.json").write_text('{"outcome": ')
    with pytest.raises(Refusal, match=r"report\.json cannot be read"):
        main([str(tmp_path)])


def test_secrets_and_escape_sequences_reach_no_output(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    token = "hf_" + "a" * 30
    error = "ValueError: \x1b]0;title\x07\x1b(0 bad 0123456789abcdef at https://me:hunter22@example.org "
    error += f"{'x' * 110} {token}"  # The summary is cut in the middle of the token.
    log, page = tmp_path / "job.log", tmp_path / "page.html"
    log.write_text(STEPS + traceback(error, 1, source=f"login('{token}')") + torchrun_fails(1, 1))
    main([str(log), "--html", str(page)])
    main([str(log), "--json"])
    shown = capsys.readouterr().out + page.read_text()
    assert "ValueError" in shown
    assert not [secret for secret in ("hf_a", "hunter22", "0123456789abcdef", "\x1b") if secret in shown]


def test_html_does_not_overwrite_a_log_that_a_glob_put_after_it(tmp_path):
    (log := tmp_path / "node0.log").write_text(STEPS)
    with pytest.raises(Refusal, match="would overwrite"):
        main(["--html", str(log), str(PORT_TAKEN)])
    assert log.read_text() == STEPS


def test_file_name_that_is_not_utf8_is_no_obstacle(tmp_path):
    (log := tmp_path / os.fsdecode(b"job-\xff.log")).write_bytes(PORT_TAKEN.read_bytes())
    assert explain(log, "--html", tmp_path / "page.html").outcome == "failed"
