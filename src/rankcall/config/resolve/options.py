"""rankcall's own settings, which every command takes."""

from collections.abc import Mapping, Sequence

from rankcall.config.errors import conflict
from rankcall.config.flags.rankcall import OWN
from rankcall.config.settings import Given
from rankcall.config.sources.command_line import read_flags
from rankcall.model.request import Options, Policy
from rankcall.model.words import listing


def read_options(argv: Sequence[str], environ: Mapping[str, str], prog: str) -> tuple[Options, list[str]]:
    """The leading flags and the RANKCALL_* variables, and the rest of the command line without its `--`."""
    given = Given(OWN)
    rest = read_flags(argv, {"rankcall's own": OWN}, given, prog, abbreviations=False)
    given.add_variables("RANKCALL_", OWN, environ)
    return options(given), rest


def options(given: Given) -> Options:
    ignore, stop_on = frozenset(given["ignore"] or ()), frozenset(given["stop_on"] or ())
    if both := sorted(code.value for code in ignore & stop_on):
        summary = f"{given.setting('ignore').origin} and {given.setting('stop_on').origin} both name {listing(both)}"
        raise conflict(summary, "Name each code in only one of the two.")
    return Options(
        policy=Policy(
            hang_timeout=given["hang_timeout"],
            notice_after=given["notice_after"],
            ignore=ignore,
            stop_on=stop_on,
            no_preflight=bool(given["no_preflight"]),
            max_restarts=given["max_restarts"] or 0,
        ),
        join_timeout=given["join_timeout"],
        collective_timeout=given["collective_timeout"],
        on_finding=given["on_finding"],
        notify=given["notify"] or (),
        metrics_file=given["metrics_file"],
        keep_dumps=bool(given["keep_dumps"]),
        run_dir=given["run_dir"],
        job_id=given["job_id"] or "",
        no_probe=bool(given["no_probe"]),
        dry_run=bool(given["dry_run"]),
    )
