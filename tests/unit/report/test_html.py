from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Report
from rankcall.report import html


def test_backticks_become_code_and_what_they_hold_stays_text():
    finding = Finding(code=Code.RANK_CRASHED, summary="`<b>` broke", fix="Run `a --token hunter2-hunter2`, not ` it.")
    page = html.render(Report(outcome="failed", findings=[finding]), "run")
    assert "<h2><code>&lt;b&gt;</code> broke</h2>" in page
    assert "<code>a --token &lt;redacted&gt;" in page and "hunter2" not in page
