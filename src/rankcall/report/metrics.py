"""A job's state in Prometheus's text format, for `--metrics_file`."""

from collections import Counter

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from rankcall.model.finding import Report
from rankcall.model.status import JobStatus

# A field of Pace, and what its metric means.
_BY_RANK = {
    "steps": "Optimizer steps of this attempt.",
    "steps_per_second": "Optimizer steps a second, over the last 4 s or more.",
    "collectives_per_second": "Collectives a second, over the last 4 s or more, until the first optimizer step.",
    "waiting_share": "Share of the last 4 s or more spent waiting inside torch.distributed.",
    "seconds_since_progress": "Seconds since the last optimizer step or call of torch.distributed.",
}


def write(path: str, run: str, report: Report, status: JobStatus | None) -> None:
    """Replaces the file atomically. `run` labels every series, so that several jobs' files can share a collector."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"rankcall_{name}", meaning, ["run", *labels], registry=registry)

    gauge("info", "Always 1.", "program", "job_id").labels(run, report.program, report.job_id).set(1)
    gauge("updated_timestamp_seconds", "When this file was written.").labels(run).set_to_current_time()
    gauge("running", "1 until the job has ended.").labels(run).set(report.ended is None)
    gauge("failed", "1 once the job has failed.").labels(run).set(report.outcome == "failed")
    gauge("restarts", "Attempts that failed and were followed by another.").labels(run).set(len(report.attempts))
    findings = gauge("findings", "Findings in the report.", "code", "severity")
    for (code, severity), count in Counter((each.code.value, each.severity.value) for each in report.findings).items():
        findings.labels(run, code, severity).set(count)
    for name, meaning in _BY_RANK.items():
        by_rank = gauge(f"rank_{name}", meaning, "rank")
        for pace in status.ranks if status else ():
            if (value := getattr(pace, name)) is not None:
                by_rank.labels(run, pace.rank).set(value)
    write_to_textfile(path, registry)
