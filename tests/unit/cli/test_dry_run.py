import re

from rankcall.cli.main import main


def test_a_dry_run_shows_origins_and_each_ranks_environment_and_starts_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANKCALL_JOIN_TIMEOUT", "5m")
    (tmp_path / "s.py").write_text("open('ran', 'w')")
    (tmp_path / "c.yaml").write_text(
        "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 4\nmain_process_ip: a\n"
    )
    assert (
        main(
            [
                "launch",
                "--dry_run",
                "--config_file",
                "c.yaml",
                "--machine_rank",
                "1",
                "s.py",
                "--api_key",
                "hunter2hunter2",
            ]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert re.search(r"nodes +2 +num_machines in c.yaml:2\n +node_rank +1 +--machine_rank\n", shown)
    assert re.search(r"join_timeout +5m +variable RANKCALL_JOIN_TIMEOUT", shown)
    assert re.findall(r"^  RANK=(\d)", shown, re.MULTILINE) == ["2", "3"]
    assert "hunter2" not in shown and not (tmp_path / "ran").exists()


def test_a_dry_run_over_ssh_lists_the_hosts_and_the_names_of_what_is_forwarded(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hunter2hunter2")
    assert main(["launch", "--dry_run", "--cpu", "--hosts", "a,b", "s.py"]) == 0
    shown = capsys.readouterr().out
    assert "node 1  b" in shown and "HF_TOKEN" in shown and "hunter2" not in shown
