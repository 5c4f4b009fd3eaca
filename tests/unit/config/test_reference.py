from rankcall.config.reference import reference

from support import ROOT

PAGE = ROOT / "docs/reference.md"


def test_the_reference_page_is_current():
    assert PAGE.read_text() == reference(), "run: python -m rankcall.config.reference > docs/reference.md"
