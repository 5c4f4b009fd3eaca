"""DeepSpeed's hostfile, and the filters that pick hosts and slots from it."""

import re
from collections.abc import Mapping

from rankcall.config import values
from rankcall.config.errors import conflict, exclusive, invalid, quoted, suggestion
from rankcall.config.settings import parse
from rankcall.config.sources.text_file import read_text
from rankcall.model.request import MAX_RANKS_PER_NODE, Host
from rankcall.model.setting import Origin, Setting

_LINE = re.compile(r"(\S+)\s+slots\s*=\s*(\S*?)(?:[\s#,;].*)?", re.IGNORECASE)


def host_name(text: str) -> str:
    """A destination for ssh. A leading hyphen would make it an option."""
    if not re.fullmatch(r"(?:\w[\w.+-]{0,63}@)?[\w:][\w.:%+-]{0,252}", text):
        raise values.BadValue("is not a host name", "Write a name, an address or an alias from ~/.ssh/config.")
    return text


def read_hostfile(path: str) -> dict[str, Setting[int]]:
    """Each host's number of slots, in the file's order."""
    slots: dict[str, Setting[int]] = {}
    for number, written in enumerate(read_text(path, "the hostfile").splitlines(), 1):
        if not (line := written.strip()) or line.startswith("#"):
            continue
        if not (found := _LINE.fullmatch(line)):
            raise invalid(f"{path}:{number} is {quoted(line)}, which is not a hostfile line", "Write HOST slots=N.")
        name = parse(host_name, found[1], Origin("file", "the host", path, number))
        if name in slots:
            summary = f"{path}:{number} names {name} again, after line {slots[name].origin.line}"
            raise invalid(summary, "Give each host one line.")
        if len(slots) == values.MAX_NODES:
            raise invalid(f"the hostfile {path} has more than {values.MAX_NODES:,} hosts", "Check the path.")
        origin = Origin("file", "slots", path, number)
        slots[name] = Setting(parse(values.whole(0, MAX_RANKS_PER_NODE), found[2], origin), origin)
    if not any(count.value for count in slots.values()):
        raise invalid(f"the hostfile {path} names no host with a slot", "Write a line `HOST slots=N` for each host.")
    return slots


def select(slots: Mapping[str, Setting[int]], include: Setting[str] | None, exclude: Setting[str] | None) -> list[Host]:
    """The hosts that a filter leaves, in the file's order."""
    if include and exclude:
        raise exclusive(include.origin, exclude.origin)
    if not (chosen := include or exclude):
        return [Host(name, count) for name, count in slots.items() if count.value]
    named = _read_filter(chosen, slots)
    hosts = []
    for name, count in slots.items():
        if named.get(name):
            devices = sorted(named[name] if include else set(range(count.value)) - named[name])
            hosts += [Host(name, Setting(len(devices), chosen.origin), devices)] if devices else []
        elif (name in named) == bool(include) and count.value:
            hosts.append(Host(name, count))
    if not hosts:
        raise conflict(f"{chosen.origin} is {quoted(chosen.value)}, which leaves no slot", "Leave at least one.")
    return hosts


def _read_filter(chosen: Setting[str], slots: Mapping[str, Setting[int]]) -> dict[str, set[int]]:
    """`a@b:0,2` as slots by host; an empty set stands for all."""
    named: dict[str, set[int]] = {}
    for part in chosen.value.split("@"):
        name, colon, numbers = part.strip().partition(":")
        if name not in slots:
            fix = suggestion(name, slots, "Name hosts of the hostfile; without one, localhost.")
            raise invalid(f"{chosen.origin} names {quoted(name)}, which is not among the hosts", fix)
        origin = Origin("flag", f"a slot of {name} in {chosen.origin}")
        slot = values.whole(0, slots[name].value - 1)
        named.setdefault(name, set())
        if colon:
            named[name].update(parse(slot, number, origin) for number in numbers.split(","))
    return named
