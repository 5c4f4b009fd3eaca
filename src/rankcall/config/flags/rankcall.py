"""rankcall's own flags. Each is also a variable: `--join_timeout` is `RANKCALL_JOIN_TIMEOUT`."""

from rankcall.config.flags.flag import Flag, Table
from rankcall.config.values import code, duration, several, text, time_limit, urls

OWN: Table = (
    Flag("join_timeout", duration, "How long nodes wait for each other, in seconds or as 90s, 10m, 2h.", default=900),
    Flag("hang_timeout", time_limit, "How long an unproven stall may last before the job is stopped. Off by default."),
    Flag("notice_after", duration, "How long ranks may wait before rankcall says for whom: 5s, or 30s if it works."),
    Flag("collective_timeout", time_limit, "The timeout of every process group, whichever library makes it."),
    Flag(
        "on_finding",
        text,
        "A command that gets the report on standard input at each new warning or error.",
        secret=True,
    ),
    Flag(
        "notify",
        urls,
        "URLs that get a message when the job fails, restarts, finishes, stays stalled or trains wrongly.",
        secret=True,
    ),
    Flag("metrics_file", text, "A file in which the job's state is kept up to date, in Prometheus's text format."),
    Flag("python", text, "The interpreter of the ranks."),
    Flag("run_dir", text, "Where the run is recorded. Nodes may share it."),
    Flag("keep_dumps", None, "Keep each rank's raw Flight Recorder dumps in the run folder, for explain --replay."),
    Flag("ignore", several(code), "Finding codes, with commas, that neither print nor stop the job."),
    Flag("stop_on", several(code), "Finding codes, with commas, whose warning becomes an error and stops the job."),
    Flag("job_id", text, "Keeps look-alike jobs apart. By default the scheduler's job id, or rdzv_id."),
    Flag("no_preflight", None, "Skip the checks before the ranks start."),
    Flag("no_probe", None, "Do not load the probe into the ranks."),
    Flag("dry_run", None, "Show each setting, its origin and each rank's environment, and start nothing."),
)

FORWARD_ENV = Flag("forward_env", several(text), "More variables to forward over ssh: names or patterns, with commas.")
HOSTS = Flag("hosts", several(text), "Start an agent on each of these hosts over ssh. The first is the main node.")
