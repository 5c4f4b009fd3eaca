"""Facts are typed and worded last: no diagnosis may depend on the text of a finding."""

import sys

import pytest
from msgspec import structs

from rankcall.logs.parse import inputs
from rankcall.logs.rules import judge
from rankcall.model.finding import Finding

from support import log_messages as m
from support.logs import HERE

SAMPLES = [*HERE.glob("composed/*.log"), *HERE.glob("torchrun/*"), *HERE.glob("dumps/*")]
# A status, an abort and a kill with no word from the rank, which differ only in how sure the rules may be.
SILENT_ENDS = [m.STEPS + m.torchrun_fails(1, status) for status in (3, -6, -9, -11)] + [m.deepspeed_fails(-9)]


class Reworded(Finding, frozen=True):
    """A finding that loses its words as soon as any rule has made it."""

    def __post_init__(self):
        structs.force_setattr(self, "summary", "?")
        structs.force_setattr(self, "fix", "?")
        structs.force_setattr(self, "evidence", ["?"] * len(self.evidence))


def diagnose(material):
    report, _ = judge(material.parsed, material.recorded)
    facts = [(f.code, f.severity, f.certainty, f.ranks, f.nodes, f.locations) for f in report.findings]
    return (report.outcome, facts), report.findings


@pytest.mark.parametrize("sample", [*SAMPLES, *SILENT_ENDS], ids=lambda sample: getattr(sample, "name", "silent"))
def test_rewording_every_finding_changes_no_diagnosis(sample, tmp_path, monkeypatch):
    if isinstance(sample, str):
        (tmp_path / "job.log").write_text(sample)
    material = inputs.read([str(tmp_path if isinstance(sample, str) else sample)])
    expected, _ = diagnose(material)
    for name, module in list(sys.modules.items()):
        if name.startswith("rankcall.") and getattr(module, "Finding", None) is Finding:
            monkeypatch.setattr(module, "Finding", Reworded)
    reworded, findings = diagnose(material)
    assert reworded == expected
    assert all(isinstance(finding, Reworded) for finding in findings)
