"""A run folder in format 1, from examples/hang.py on three ranks. Its files are never written again."""

import json

import msgspec
import pytest

from rankcall.cli.explain import main
from rankcall.model.finding import Report
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot
from rankcall.record.folder import load

from support import DATA

STORED = DATA / "run-format-1"


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, part in parts for leaf in leaves(part, (*path, key))}


@pytest.mark.parametrize(("name", "kind"), [("report.json", Report), ("plan.json", Plan), ("scene.json", JobSnapshot)])
def test_nothing_that_was_stored_is_lost_in_reading(name, kind):
    read = json.loads(msgspec.json.encode(load(STORED, name, kind)))
    assert leaves(json.loads((STORED / name).read_text())) <= leaves(read)


def test_stored_run_is_explained_on_the_terminal_and_as_a_page(tmp_path, capsys):
    assert main([str(STORED), "--html", str(tmp_path / "page.html")]) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert "rank 0 called all_gather while ranks 1-2 called barrier" in shown
        assert "hang.py:10" in shown
