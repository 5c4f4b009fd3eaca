"""Each folder of tests/data/recordings is a real run's recording. tests/support/keep_recording.py adds one."""

import json

import pytest

from rankcall.cli.main import main

from support.keep_recording import RECORDINGS, clean, verdict


@pytest.mark.parametrize("folder", sorted(RECORDINGS.glob("*/")), ids=lambda folder: folder.name)
def test_recording_replays_to_its_expected_verdict(folder, capsys):
    expected = json.loads((folder / "expected.json").read_text())
    assert main(["explain", "--replay", "--json", str(folder)]) == 0
    found = verdict(json.loads(capsys.readouterr().out))
    assert set(expected.pop("warnings", ())) <= set(found["warnings"])
    assert {key: found.get(key) for key in expected} == expected


def test_cleaning_keeps_only_what_the_rules_read():
    text = "gpu-7: /home/ann/env/lib/python3.12/site-packages/torch/a.py, /home/ann/run.py and /dev/shm on gpu-70"
    assert clean(text, {"gpu-7": "node0"}) == (
        "node0: /venv/lib/python3/site-packages/torch/a.py, /job/run.py and /dev/shm on gpu-70"
    )


def test_folder_without_a_recording_is_refused_with_the_reason(tmp_path, capsys):
    assert main(["explain", "--replay", str(tmp_path)]) == 2
    assert "holds no recording" in capsys.readouterr().err
