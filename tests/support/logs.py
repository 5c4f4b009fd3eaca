"""Sample logs, and the way the tests run `explain` on them."""

import contextlib
import csv
import io

import msgspec

from rankcall.cli.explain import main
from rankcall.model.finding import Report

from support import DATA

HERE = DATA / "logs"
EXPECTED = list(csv.DictReader((HERE / "composed" / "expected.tsv").read_text().splitlines(), delimiter="\t"))


def explain(*paths):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["--json", *map(str, paths)]) == 0
    return msgspec.json.decode(printed.getvalue(), type=Report)


def explain_text(folder, *texts):
    """Each text is one node's log."""
    paths = [folder / f"node{index}.log" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return explain(*paths)


def verdict(report):
    """The code and the ranks of the cause, or None for a healthy job."""
    errors = [finding for finding in report.findings if finding.is_error]
    assert (report.outcome == "failed") == bool(errors)
    return (report.findings[0].code.value, list(report.findings[0].ranks)) if errors else None
