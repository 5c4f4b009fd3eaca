"""Parsers for the values of flags, variables and config keys. All three arrive as text."""

import math
import re
from collections.abc import Callable

from rankcall.config.errors import nearest, suggestion
from rankcall.model.codes import Code
from rankcall.model.request import MAX_RANKS_PER_NODE, Stream

Parser = Callable[[str], object]  # A result of None means "as if not given".

MAX_NODES = 100_000
LAST_PORT = 65535

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1", "y", "t"), True),
    **dict.fromkeys(("false", "no", "off", "0", "n", "f"), False),
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_STREAMS: tuple[frozenset[Stream], ...] = (
    frozenset(),
    frozenset({"stdout"}),
    frozenset({"stderr"}),
    frozenset({"stdout", "stderr"}),
)


class BadValue(Exception):
    """`problem` continues the sentence "KEY is VALUE, which ..."."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem, self.fix = problem, fix


def text(value: str) -> str | None:
    if "\0" in value:
        raise BadValue("holds a null character", "Retype the value.")
    if re.search(r"[\ud800-\udc7f\udd00-\udfff]", value):  # The other surrogates stand for bytes of a file name.
        raise BadValue("holds a backslash escape that names no whole character", "Write the character itself.")
    return value or None


def boolean(value: str) -> bool:
    if (word := value.strip().lower()) not in _BOOLEANS:
        raise BadValue("is neither true nor false", suggestion(word, ("true", "false"), "Write true or false."))
    return _BOOLEANS[word]


def number(value: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except ValueError:
        pass
    raise BadValue("is not a number", "Write a number, such as 1.0.")


def whole(least: int, most: int = 2**53) -> Callable[[str], int]:
    def parse(value: str) -> int:
        wanted = f"a whole number from {least} to {most}" if most < 2**53 else f"a whole number, {least} or more"
        try:
            result = number(value)
        except BadValue:
            raise BadValue("is not a whole number", f"Write {wanted}.") from None
        if result != (closest := min(max(round(result), least), most)):
            raise BadValue(f"is not {wanted}", f"Write {wanted}; the nearest is {closest}.")
        return closest

    return parse


port = whole(0, LAST_PORT)
count = whole(1)
node_count = whole(1, MAX_NODES)
node_rank = whole(0, MAX_NODES - 1)
rank_count = whole(1, MAX_RANKS_PER_NODE)


def unless(unset: str, parse: Parser) -> Parser:
    """For a launcher's way of saying "not given", such as DeepSpeed's -1."""
    return lambda value: None if value.strip() == unset else parse(value)


def either(parse: Parser, *words: str) -> Parser:
    """One of `words`, or else what `parse` takes."""

    def parse_either(value: str) -> object:
        try:
            return word if (word := value.strip().lower()) in words else parse(value)
        except BadValue as error:
            raise BadValue(error.problem, f"{error.fix} It also takes: {', '.join(words)}.") from None

    return parse_either


def choice(*words: str, numbered: bool = False) -> Callable[[str], str]:
    """One of `words`, in any case. With `numbered`, its position will do, as in old FSDP configs."""
    known = {word.lower(): word for word in words}
    if numbered:
        known.update({str(position): str(position) for position in range(1, len(words) + 1)})

    def parse(value: str) -> str:
        word = value.strip().lower()
        # Tools that rewrite YAML turn a bare `no` into `false`.
        word = "no" if word in ("false", "off") and word not in known and "no" in known else word
        if word not in known:
            hint = f"Did you mean {match}? " if (match := nearest(word, words)) else ""
            raise BadValue("is not a known value", f"{hint}The choices are: {', '.join(words)}.")
        return known[word]

    return parse


def several(parse: Callable[[str], object]) -> Parser:
    """A list with commas."""
    return lambda value: tuple(parse(item.strip()) for item in value.split(",") if item.strip()) or None


def duration(value: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?([smh]?)", value.strip().lower())
    if not found:
        raise BadValue("is not a length of time", "Write seconds, or a time such as 90s, 10m or 2h.")
    return float(found[1]) * _SECONDS[found[2]]


def time_limit(value: str) -> float | None:
    return None if value.strip().lower() in ("off", "none") else duration(value) or None


def code(value: str) -> Code:
    try:
        return Code(value.lower().replace("_", "-"))
    except ValueError:
        fix = suggestion(value, [known.value for known in Code], "`rankcall explain` lists the codes.")
        raise BadValue("names no finding code", fix) from None


def urls(value: str) -> tuple[str, ...] | None:
    """Separated by spaces or commas. A URL may itself hold a comma."""
    scheme = r"[A-Za-z][\w+.-]*://"
    found = tuple(filter(None, (url.strip(",") for url in re.split(rf"\s+|,(?={scheme})", text(value) or ""))))
    if not all(re.match(scheme, url) for url in found):
        raise BadValue("is not a list of URLs", "Write each in full, with its https://, and put commas between them.")
    return found or None


def signal_name(value: str) -> str:
    import signal

    return choice(*(name for name in signal.Signals.__members__ if name not in ("SIGKILL", "SIGSTOP")))(value)


def address(value: str) -> str | None:
    """A host name or a bare IP address."""
    host = value.strip()
    host = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    if re.fullmatch(r"[\d.]+|.*:.*:.*", host):
        if _is_ip_address(host):
            return host
    elif len(host) < 255 and re.fullmatch(r"(?:\w[\w-]{0,62}(?:\.|$))*", host):
        return host or None
    mistakes = (("://", "is a URL"), ("/", "is a path"), (r"\s", "holds white space"), (r"[^:]:\d+$", "holds a port"))
    mistake = next((f"{what} and so " for sign, what in mistakes if re.search(sign, host)), "")
    raise BadValue(
        f"{mistake}is neither a host name nor an IP address",
        "Give the main node's name or address alone, such as node0 or 10.0.0.5; the port has its own setting. "
        "If a command's output filled it in, check what that command prints.",
    )


def _is_ip_address(host: str) -> bool:
    import socket

    try:
        if ":" in host:
            socket.inet_pton(socket.AF_INET6, host.partition("%")[0])
        else:
            socket.inet_aton(host)
    except (OSError, ValueError):
        return False
    return True


def endpoint(value: str) -> tuple[str, int | None] | None:
    """torchrun's `HOST`, `HOST:PORT` or `[IPV6]:PORT`."""
    if not (host := value.strip()):
        return None
    given_port = None
    if ":" in host and not host.endswith("]"):
        host, _, digits = host.rpartition(":")
        given_port = port(digits)
    if not (name := address(host)):
        raise BadValue("names no host", "Write HOST:PORT. If a variable should fill in the host, it is empty here.")
    return name, given_port


def node_range(value: str) -> int | tuple[int, int]:
    """torchrun's `N` or `MIN:MAX`."""
    first, colon, last = value.partition(":")
    least, most = node_count(first), node_count(last if colon else first)
    if least > most:
        raise BadValue("has a minimum above its maximum", f"Write {most}:{least}.")
    return least if least == most else (least, most)


def pairs(value: str) -> dict[str, str] | None:
    """torchrun's `KEY=VALUE,KEY=VALUE`."""
    items = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(key.strip() and setting.strip() for key, _, setting in items):
        raise BadValue("is not a list of pairs", "Write KEY=VALUE,KEY=VALUE.")
    return {key.strip(): setting.strip() for key, _, setting in items} or None


def streams(value: str) -> dict[int | None, frozenset[Stream]]:
    """torchrun's `3` (every rank, under the key None) or `0:1,1:2` (by local rank)."""
    if not re.fullmatch(r"[0-3]|\d{1,4}:[0-3](?:,\d{1,4}:[0-3])*", value.strip()):
        fix = "Write 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or one for each local rank: 0:1,1:3."
        raise BadValue("names no streams", fix)
    items = [item.rpartition(":") for item in value.split(",")]
    return {int(rank) if rank else None: _STREAMS[int(which)] for rank, _, which in items}


def device_list(value: str) -> str | None:
    """Numbers or UUIDs with commas; `all` is as good as nothing."""
    devices = [device.strip() for device in value.strip().strip("[]").split(",") if device.strip()]
    if [device.lower() for device in devices] in ([], ["all"]):
        return None
    if not all(re.fullmatch(r"-?[\d.]+|(?:GPU|MIG)-[\w/-]+", device) for device in devices):
        raise BadValue("is not a list of GPUs", "Write all, or numbers with commas, such as 0,1.")
    return ",".join(devices)
