"""The syntax of NCCL_SOCKET_IFNAME and NCCL_IB_HCA."""

import re


def selects(setting: str, name: str, port: int | None = None) -> bool:
    """Whether a list of `prefix[:port]` takes in a device. A leading `^` turns it round; `=` asks for whole names."""
    excludes = setting.startswith("^")
    exact = setting.removeprefix("^").startswith("=")
    wanted = [entry.split(":") for entry in setting.removeprefix("^").removeprefix("=").split(",")]
    matches = [
        (name == prefix if exact else name.startswith(prefix)) and (port is None or _port(rest) in (None, port))
        for prefix, *rest in wanted
        if prefix
    ]
    return (any(matches) or not matches) != excludes


def _port(fields: list[str]) -> int | None:
    if not fields or not fields[0]:
        return None
    digits = re.match(r"[0-9]{1,9}", fields[0])
    return int(digits[0]) if digits else 0  # NCCL reads it with atoi.
