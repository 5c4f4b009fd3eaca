"""rankcall's own settings, which every command takes."""

from collections.abc import Mapping, Sequence

from rankcall.config.flags.rankcall import OWN
from rankcall.config.settings import Given
from rankcall.config.sources.command_line import read_flags
from rankcall.model.request import Options, Policy


def read_options(argv: Sequence[str], environ: Mapping[str, str], prog: str) -> tuple[Options, list[str]]:
    """The leading flags and the RANKCALL_* variables, and the rest of the command line without its `--`."""
    given = Given(OWN)
    rest = read_flags(argv, {"rankcall's own": OWN}, given, prog, abbreviations=False)
    given.add_variables("RANKCALL_", OWN, environ)
    return options(given), rest


def options(given: Given) -> Options:
    return Options(
        policy=Policy(
            hang_timeout=given["hang_timeout"],
            notice_after=given["notice_after"],
            ignore=frozenset(given["ignore"] or ()),
            no_preflight=bool(given["no_preflight"]),
            max_restarts=given["max_restarts"] or 0,
        ),
        join_timeout=given["join_timeout"],
        collective_timeout=given["collective_timeout"],
        on_finding=given["on_finding"],
        run_dir=given["run_dir"],
        job_id=given["job_id"] or "",
        no_probe=bool(given["no_probe"]),
        dry_run=bool(given["dry_run"]),
    )
