"""A report as one self-contained page, to attach to a ticket."""

import re
from collections.abc import Mapping
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from rankcall.model import words
from rankcall.model.finding import Report
from rankcall.model.measurements import Measurements
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot
from rankcall.model.secrets import redact
from rankcall.model.status import StepTimes
from rankcall.report.html import charts, ranks
from rankcall.report.terminal import harmless

_QUOTED = re.compile(r"`([^`\n]+)`")


def render(
    report: Report,
    title: str,
    *,
    snapshot: JobSnapshot | None = None,
    plan: Plan | None = None,
    measurements: Measurements | None = None,
    steps: StepTimes | None = None,
    environ: Mapping[str, str] | None = None,
) -> str:
    """The page. Every string on it is redacted and escaped, and it has no script and no link."""

    def shown(value: object) -> object:
        # A macro's output is Markup, whose strings have been through here already.
        return harmless(redact(value, environ)) if type(value) is str else value

    def with_code(text: str) -> Markup:
        """Sets what a message has between backticks as code."""
        return Markup(_QUOTED.sub(r"<code>\1</code>", str(escape(shown(text)))))

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (resources.files(__name__) / name).read_text("utf-8")),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(ranks=words.ranks, counted=words.counted, rate=words.rate, time=words.latency)
    environment.filters.update(duration=words.duration, with_code=with_code)
    views = snapshot.ranks if snapshot else ()
    return environment.get_template("page.html").render(
        title=title,
        report=report,
        grid=ranks.grid(report, snapshot, plan, measurements),
        states=ranks.STATES,
        timelines=ranks.timelines(views),
        folds=ranks.folds(views),
        measurements=measurements,
        curve=charts.curve(measurements.sweep) if measurements else None,
        step_chart=charts.step_chart(steps) if steps else None,
        matrix=charts.matrix(measurements.pairs) if measurements else None,
    )
