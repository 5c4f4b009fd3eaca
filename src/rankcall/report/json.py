"""A report as JSON."""

import msgspec

from rankcall.model.finding import Report


def encode(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=2) + b"\n"
