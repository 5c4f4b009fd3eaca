"""Makes docs/reference.md from the flag tables: `python -m rankcall.config.reference > docs/reference.md`."""

from collections.abc import Iterable, Iterator

from rankcall.config.flags import dialects
from rankcall.config.flags.flag import Flag
from rankcall.config.resolve.ssh_env import NEEDED, OF_THIS_LOGIN, PER_HOST
from rankcall.config.sources import accelerate_file

_INTRODUCTION = """\
# Reference: flags and keys

<!-- Made from the flag tables: python -m rankcall.config.reference > docs/reference.md -->

Flags take `-` or `_` alike, and everything after the program is the program's. `rankcall check` and `rankcall test`
take the flags of `rankcall launch`. Each of rankcall's own flags is also a variable: `--join_timeout` is
`RANKCALL_JOIN_TIMEOUT`. Under `rankcall torchrun`, so is each of torchrun's: `--nnodes` is `PET_NNODES`.
[Moving from another launcher](launchers.md) has the order of precedence, and [Limits](limits.md) the largest inputs.
"""


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_flag_tables(), *_keys(), *_forwarded()])


def _flag_tables() -> Iterator[str]:
    for title, table in dialects.GROUPS["launch"].items():
        takers = [dialect for dialect, groups in dialects.GROUPS.items() if title in groups]
        commands = [f"`rankcall {dialects.COMMANDS[dialect]}`" for dialect in takers]
        yield f"## Flags: {title}\n\nTaken by {', '.join(commands)}.\n\n| Flag | Default | Meaning |\n|---|---|---|"
        yield from map(_row, table)
        yield ""


def _row(flag: Flag) -> str:
    spelt = ", ".join(f"`{spelling}{' VALUE' if flag.parse else ''}`" for spelling in flag.spellings)
    default = f"`{flag.default}`" if flag.parse and flag.default is not None else ""
    return f"| {spelt} | {default} | {flag.description} |"


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _keys() -> Iterator[str]:
    yield "## Keys of a config file\n\nA key means what the flag of its name means.\n\n| Where | Keys |\n|---|---|"
    yield f"| top level | {_code(accelerate_file.KEYS)} |"
    for section, (_, table) in accelerate_file.SECTIONS.items():
        yield f"| `{section}` | {_code(flag.name for flag in table)} |"
    yield f"| accepted, and not used | {_code(accelerate_file.FOR_OTHER_PLATFORMS)} |\n"


def _forwarded() -> Iterator[str]:
    yield f"## Variables forwarded over ssh\n\nForwarded: {_code(NEEDED)}.\n"
    yield f"From a PBS or LSF batch script, all are forwarded but {_code(OF_THIS_LOGIN)} and those below.\n"
    yield f"Kept on their own host, unless `--forward_env` names one exactly: {_code(PER_HOST)}.\n"


if __name__ == "__main__":
    print(reference(), end="")
