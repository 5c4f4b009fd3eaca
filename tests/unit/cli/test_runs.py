import shutil

from rankcall.cli.main import main
from rankcall.model.status import MAX_POINTS, StepTimes
from rankcall.record import history

from support import DATA


def test_runs_of_release_0_1_are_listed_and_a_damaged_one_hides_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert main(["explain", "last"]) == 2 and "no run is recorded" in capsys.readouterr().err
    home = history.home({"XDG_STATE_HOME": str(tmp_path)})
    for name in ("20260103-120000-aaaaaa", "20260103-120000-bbbbbb"):  # Two nodes of one job, with one home folder.
        shutil.copytree(DATA / "run-format-1", home / name)
    (home / "20260102-120000-cccccc").mkdir()
    (home / "20260102-120000-cccccc" / "report.json").write_text("{")
    (home / "20260104-120000-dddddd").symlink_to(tmp_path / "deleted")
    assert main(["runs"]) == 0
    _, stored, damaged = capsys.readouterr().out.splitlines()
    assert "failed" in stored and "collective-mismatch: rank 0 called all_gather" in stored and "unreadable" in damaged
    (home / "20260103-120000-aaaaaa" / "nodes" / "a" / "events").mkdir(parents=True)
    assert history.find("last", {"XDG_STATE_HOME": str(tmp_path)}).name.endswith("aaaaaa")
    assert main(["explain", "last"]) == 0 and "error[collective-mismatch]" in capsys.readouterr().out


def test_step_times_of_a_long_run_stay_few_and_span_it():
    times = StepTimes()
    for at in range(5, 500_000, 5):
        times.add(at, 0.1 if at < 250_000 else 0.3)
    assert MAX_POINTS / 2 <= len(times.points) <= MAX_POINTS
    assert times.points[0][0] < 2000 and times.points[-1][0] > 498_000
    assert (times.points[0][1], times.points[-1][1]) == (0.1, 0.3)
