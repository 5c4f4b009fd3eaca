"""Holds each test's `fires` and `spares` marks to the findings that it really drew.

A finding is drawn when rankcall's code hands it to the test's (as a result, in a call, or in a Refusal), renders it, or
writes it to a report.json that lies in the test's folder or that the test reads. Findings that a rule only considers
do not count, and neither do those that the test makes itself.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import msgspec
import pytest

import rankcall
from rankcall.model.finding import Finding, Refusal
from rankcall.model.ranks import JobSnapshot
from rankcall.report import json as json_report
from rankcall.report import terminal

from support import ROOT

PRODUCT, TESTS = os.path.dirname(rankcall.__file__) + os.sep, f"{ROOT / 'tests'}{os.sep}"
OUTLETS = {Refusal.__init__.__code__, terminal.render.__code__, json_report.encode.__code__}
# A healthy job that is slow enough draws a notice under one of these codes, so only the error counts against `spares`.
WAITS = {
    "node-missing", "main-unreachable", "main-address-not-local", "name-unresolvable", "rank-left-early", "node-lost",
}  # fmt: skip
watching = []  # The Drawn of the test that is running, if it has marks.


class Drawn:
    def __init__(self):
        self.codes, self.errors, self.reports, self.ran = set(), set(), set(), False

    def trace_call(self, frame, event, _):
        code = frame.f_code
        if code in OUTLETS or (code.co_filename.startswith(TESTS) and _called_from(frame, PRODUCT)):
            self.take([frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]])
        elif code.co_filename.startswith(PRODUCT) and _called_from(frame, TESTS):
            self.ran, frame.f_trace_lines = True, False
            return self.trace_return
        return None

    def trace_return(self, frame, event, result):
        if event == "return":
            self.take(result)

    def note(self, code, severity):
        self.codes.add(code)
        if severity == "error":
            self.errors.add(code)

    def take(self, value):
        if isinstance(value, Finding):
            self.note(value.code.value, value.severity.value)
        elif isinstance(value, msgspec.Struct) and not isinstance(value, JobSnapshot):
            self.take(msgspec.structs.astuple(value))
        elif isinstance(value, list | tuple | dict):
            for part in value.values() if isinstance(value, dict) else value:
                self.take(part)

    def read_reports(self, folder):
        for path in {*self.reports, *(folder.rglob("report.json") if folder else ())}:
            with contextlib.suppress(OSError, ValueError, LookupError):
                report = json.loads(Path(path).read_bytes())
                causes = [attempt["cause"] for attempt in report.get("attempts", ())]
                for finding in [*report["findings"], *causes]:
                    self.note(finding["code"], finding["severity"])
                self.ran = True


def _called_from(frame, folder):
    return frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(folder)


def _note_report(event, arguments):
    if watching and event == "open" and str(arguments[0]).endswith("report.json"):
        watching[0].reports.add(os.path.abspath(arguments[0]))


sys.addaudithook(_note_report)


def complaints(fires, spares, drawn, one_of=False):
    """`one_of`: the marks stand on a parametrized function, each of whose cases need draw only one of the codes."""
    if (missing := fires - drawn.codes) and not (one_of and missing < fires):
        yield f"it is marked as firing {sorted(missing)}, and drew {sorted(drawn.codes)}"
    if wrong := spares & (drawn.errors | (drawn.codes - WAITS)):
        yield f"it is marked as sparing {sorted(wrong)}, and drew that"
    if spares and not drawn.ran:
        yield "it is marked `spares`, and neither called rankcall nor left a report"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    fires, spares = ({code for mark in item.iter_markers(name) for code in mark.args} for name in ("fires", "spares"))
    if not (fires or spares) or sys.gettrace():  # A debugger or a coverage tool has the trace function.
        return (yield)
    drawn = Drawn()
    watching.append(drawn)
    sys.settrace(drawn.trace_call)
    try:
        result = yield
    finally:
        sys.settrace(None)
        watching.clear()
    drawn.read_reports(item.funcargs.get("tmp_path"))
    if found := list(complaints(fires, spares, drawn, one_of=hasattr(item, "callspec"))):
        pytest.fail(f"The test passed, but {'; '.join(found)}.", pytrace=False)
    return result
