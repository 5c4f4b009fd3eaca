"""Splits a command line into the launcher's flags and the program.

argparse only lays out the help. Its parser also looks at the script's arguments, drops a `--` among them, and does
not say how a flag was spelt.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from rankcall.config.errors import NeedsOriginal, conflict, invalid, quoted, suggestion, tolerated
from rankcall.config.flags.dialects import OWN, Groups, by_name
from rankcall.config.flags.flag import Flag
from rankcall.config.settings import Entry, Given
from rankcall.model.setting import Origin


def read_flags(
    argv: Sequence[str],
    groups: Groups,
    given: Given,
    prog: str,
    *,
    abbreviations: bool,
    operands: str = "PROGRAM [ARGUMENT ...]",
) -> list[str]:
    """Adds the leading flags to `given`, and returns the rest: the program and its arguments."""
    flags = by_name(groups)
    entries: dict[str, Entry] = {}
    words = list(reversed(argv))
    while words and words[-1].startswith("-") and words[-1] != "-":
        if (word := words.pop()) == "--":
            break
        if word in ("-h", "--help"):
            _show_help(groups, prog, operands)
        spelling, text = _split(word)
        flag = _look_up(spelling, flags) or _guess(spelling, flags, given, prog, abbreviations)
        if text is None:
            text = "true" if flag.parse is None else _next_value(spelling, words)
        entry = Entry(flag, text, Origin("flag", spelling))
        entries[flag.key] = _combined(entries[flag.key], entry) if flag.key in entries else entry
    for entry in entries.values():
        given.add(entry)
    return words[::-1]


def _split(word: str) -> tuple[str, str | None]:
    if re.fullmatch(r"-[A-Za-z][^=].*", word) and not re.match(r"-[a-z]+[-_][a-z]{2}[\w-]*(=|$)", word):
        return word[:2], word[2:]  # As in `-t3`; but `-num_processes` is a long flag that lost a hyphen.
    spelling, equals, text = word.partition("=")
    return spelling, text if equals else None


def _name(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _look_up(spelling: str, flags: Mapping[str, Flag]) -> Flag | None:
    name = _name(spelling)
    if spelling.startswith("--") != (len(name) > 1):
        return None
    return flags.get("megatron_lm_*" if name.startswith("megatron_lm_") else name)


def _guess(spelling: str, flags: Mapping[str, Flag], given: Given, prog: str, abbreviations: bool) -> Flag:
    """torchrun and deepspeed take any unambiguous start of a flag, and `--nnode` is common in the wild."""
    own = by_name(OWN)
    matches = {flag for name, flag in flags.items() if name.startswith(_name(spelling)) and name not in own}
    if abbreviations and spelling.startswith("--") and len(matches) == 1:
        flag = matches.pop()
        given.warn(tolerated(invalid(f"{spelling} is taken as short for --{flag.name}", f"Write --{flag.name}.")))
        return flag
    known = [f"--{name}" for name in flags if len(name) > 1]
    otherwise = f"See `{prog} --help`. The script's own arguments go after the script."
    refusal = invalid(f"{prog} has no flag {quoted(spelling)}", suggestion(f"--{_name(spelling)}", known, otherwise))
    raise NeedsOriginal(refusal, "If your release of the launcher has this flag, run it under the watchdog")


def _next_value(spelling: str, words: list[str]) -> str:
    if not words or re.match(r"--\w[^ ]*$", words[-1]):
        raise invalid(f"{spelling} has no value", "Give it one. If a shell variable should, it is empty here.")
    return words.pop()


def _combined(earlier: Entry, later: Entry) -> Entry:
    """Of a repeated flag the last stands, as under argparse, except that rankcall's own lists add up."""
    if later.flag.name in ("ignore", "stop_on", "notify", "forward_env"):
        return later._replace(text=f"{earlier.text},{later.text}")
    if earlier.flag != later.flag and earlier.parsed() != later.parsed():
        raise conflict(
            f"{earlier.origin} is {quoted(earlier.text)} but {later.origin} is {quoted(later.text)}",
            "They are two names for one setting: keep one.",
        )
    return later


def _show_help(groups: Groups, prog: str, operands: str) -> NoReturn:
    import argparse

    parser = argparse.ArgumentParser(
        prog,
        usage=f"%(prog)s [flags] {operands}",
        description="Flags take - or _ alike."
        + (" Everything after the program is the program's." if operands else ""),
        conflict_handler="resolve",
    )
    standing = by_name(groups)
    for title, table in groups.items():
        group = parser.add_argument_group(title)
        for flag in (flag for flag in table if standing[flag.name] is flag):
            if flag.parse is None:
                group.add_argument(*flag.spellings, action="store_true", help=flag.description)
            else:
                group.add_argument(*flag.spellings, metavar="VALUE", help=flag.description)
    parser.print_help()
    parser.exit()
