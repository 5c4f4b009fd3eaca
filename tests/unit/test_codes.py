"""Keeps the finding codes, their pages and their tests in step."""

import re
from pathlib import Path

import pytest

import rankcall
from rankcall.model.codes import Code

from support import ROOT

CODES = set(map(str, Code))
PAGES = Path(rankcall.__file__).parent / "diagnose" / "pages"


def test_each_code_has_a_page_with_its_meaning_its_evidence_and_its_fix():
    assert {page.stem for page in PAGES.glob("*.md")} == CODES
    for code in CODES:
        headings = re.findall(r"^#+ .*", re.sub(r"(?s)```.*?```", "", (PAGES / f"{code}.md").read_text()), re.M)
        assert headings[:4] == [f"# {code}", "## What it means", "## How it is known", "## The fix"]


@pytest.mark.parametrize("mark", ["fires", "spares"])
def test_each_code_has_a_test_that_fires_it_and_a_look_alike_that_does_not(mark):
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    marked = re.findall(rf"pytest\.mark\.{mark}\(([^)]*)\)", source)
    assert {code for arguments in marked for code in re.findall(r'"([^"]+)"', arguments)} == CODES
