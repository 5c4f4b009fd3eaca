import msgspec
import pytest

from rankcall.model.finding import Refusal, Report
from rankcall.model.plan import Plan
from rankcall.record import history
from rankcall.record.folder import Presence, RunFolder, load, node_folders


def test_old_runs_are_pruned_but_never_a_running_one_or_a_strangers_folder(tmp_path):
    environ = {"XDG_STATE_HOME": str(tmp_path)}
    runs = [RunFolder(history.home(environ) / f"20260101-{n:06}-abcdef", "host") for n in range(history.KEPT + 3)]
    for run in runs:
        run.create()
    runs[0].announce(Presence("host", 1, "socket"))
    (history.home(environ) / "keep-me").mkdir()
    history.prune(environ)
    assert [run.path.exists() for run in runs] == [True, False, False] + [True] * history.KEPT
    assert (history.home(environ) / "keep-me").exists()


def test_host_name_cannot_lead_out_of_the_folder(tmp_path):
    assert RunFolder(tmp_path, "../../etc-node0").own.parent == tmp_path / "nodes"


def test_reused_folder_keeps_the_users_files_and_no_stale_evidence(tmp_path):
    (tmp_path / "scene.json").write_text("{}")
    (tmp_path / "notes.txt").write_text("mine")
    RunFolder(tmp_path, "host").create()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nodes", "notes.txt"]


def test_damaged_report_is_refused_by_name(tmp_path):
    (tmp_path / "report.json").write_text('{"outcome": ')
    with pytest.raises(Refusal, match=r"report\.json cannot be read"):
        load(tmp_path, "report.json", Report)


def test_nodes_of_earlier_runs_in_a_reused_folder_are_left_out(tmp_path):
    for node, run_id in [("a-refused", None), ("b-node0", "first"), ("c-node0", "second"), ("d-node1", "second")]:
        run = RunFolder(tmp_path, node)
        run.create()
        run.write("report.json", b"{}")
        if run_id:
            run.write("plan.json", msgspec.json.encode(Plan(run_id=run_id, members=[], main_port=1)))
    assert [own.name for own in node_folders(tmp_path)] == ["c-node0", "d-node1"]
