"""Asks NCCL's RAS service what it finds wrong. From NCCL 2.24 each rank listens for such questions on localhost."""

import re
import socket
from collections.abc import Collection, Mapping

import psutil

DEFAULT_PORT = 28028
TIMEOUT = 4.0  # Seconds. NCCL is told to wait one for ranks that do not answer.
MAX_REPORT_BYTES = 1 << 20
MAX_LINES = 3


def complaints(pids: Collection[int], environ: Mapping[str, str]) -> list[str]:
    """What RAS says of the job of these processes. Nothing if it is off, or if another job might answer."""
    port = environ.get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    try:
        address = _our_listener(pids, int(port) if port.isdigit() else DEFAULT_PORT)
        if address is None:
            return []
        with socket.create_connection(address, TIMEOUT) as connection:
            connection.sendall(b"timeout 1\nstatus\n")
            with connection.makefile("rb") as answer:
                return parse(answer.read(MAX_REPORT_BYTES).decode(errors="replace"))
    except (OSError, psutil.Error):
        return []


def _our_listener(pids: Collection[int], port: int) -> tuple[str, int] | None:
    """NCCL binds with SO_REUSEPORT, so every listener on the port must be one of our ranks."""
    sockets = psutil.net_connections("tcp")
    listeners = [row for row in sockets if row.status == psutil.CONN_LISTEN and row.laddr and row.laddr.port == port]
    if not listeners or any(row.pid not in pids for row in listeners):
        return None
    address = listeners[0].laddr.ip if listeners[0].laddr else ""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port


def parse(report: str) -> list[str]:
    """One line for each item under the report's headings Errors and Warnings (ras/client_support.cc)."""
    body = re.sub(r"^Warnings\n=+\n", "\n", report.partition("\nErrors\n======\n")[2], flags=re.MULTILINE)
    items = ([line.strip() for line in item.strip().splitlines()] for item in body.split("\n\n"))
    return [f"{lines[0]}: {'; '.join(lines[1:5])}"[:400] for lines in items if len(lines) > 1][:MAX_LINES]
