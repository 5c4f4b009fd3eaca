"""`RANKCALL_DEBUG=1`: shows what the launcher does. Its modules log with `logging.getLogger(__name__).debug`."""

import logging
import socket
from collections.abc import Mapping

from rankcall.model.secrets import redact
from rankcall.report.terminal import harmless


class _Redacting(logging.Formatter):
    def __init__(self, secrets: Mapping[str, str]) -> None:
        super().__init__(f"%(asctime)s {socket.gethostname()} %(process)d %(name)s: %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return harmless(redact(super().format(record), self._secrets))


def enable(secrets: Mapping[str, str]) -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("rankcall")
    handler.setFormatter(_Redacting(secrets))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
