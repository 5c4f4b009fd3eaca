"""Takes off what launchers, schedulers and log collectors put in front of a line, and notes who printed it."""

import re

from rankcall.logs.model import Place

MAX_PREFIXES = 6

# What the first characters of a message look like, as opposed to the second half of a wrapped line.
MESSAGE_START = (
    r"\[rank\d+\]|\[[IWEF](?:\d{3,4} | [\w.]+:\d)|[IWEF]\d{4} \d\d:|\[?\d{4}-\d\d-\d\d[ T]\d\d:|Traceback \(most"
    r'| +File "|[\w.-]+:\d+:\d+ \[\d|(?:INFO|WARNING|ERROR):|ssh: '
)
_PREFIX = re.compile(
    r"\[rank(?P<rank>\d{1,6})\]: ?"  # torch's excepthook and C++ log
    r"|\[[a-z_]{1,20}(?P<local_rank>\d{1,3})\]:"  # torchrun --tee
    r"| {0,5}(?P<task>\d{1,6}):(?: |$)"  # srun --label
    r"|\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,253}\] ?"  # kubectl logs --prefix
    r"|\[\d{1,9},(?:mpirank:)?(?P<mpi>\d{1,6})[^\]]{0,80}\]<std(?:out|err)>: ?"  # mpirun --tag-output
    r"|\(\w[^()]{0,80} pid=(?P<actor>\d{1,9})(?:, ip=(?P<ip>[\d.]{7,15}))?\) "  # Ray
    r"|(?P<service>[a-z][\w.-]{0,62}[-_]\d{1,4}) {1,40}\|(?: |$)"  # docker compose
    r"|\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-][\d:]{4,5}) (?:std(?:out|err) [FP] )?"  # kubectl --timestamps, CRI
    r"|std(?:out|err):(?: |$)"  # accelerate test
    r"|>(?: |$)"  # A quotation in mail or Markdown
    r"|`{1,3}(?=\[|Traceback )"
    r"| {1,8}(?=\[rank\d|\[pod/|[IWE]\d{4} )"  # An indented paste
)
_PDSH = re.compile(rf"(?P<host>[a-z\d][\w.-]{{0,252}}):(?: |$)(?P<message>{MESSAGE_START})?")
_BEFORE_RANK = re.compile(r".{1,120}?\s(?=\[rank\d{1,6}\]:)")  # Whatever a log collector puts there.
_ADDRESS = re.compile(r"[\d.]{7,15}")
_PROGRAMS = {"srun", "slurmstepd", "sbatch", "salloc", "wandb", "nohup", "error", "warning", "ssh", "bash"}
_HEADING = "Traceback (most recent call last):"
_NO_PREFIX = re.compile(r".*Original |\s*(?:traceback : )?|[IVW]\d{4} .*|.*\b(?:WARNING|DEBUG)\b.*")
_STAMPED_FRAME = re.compile(r'(\[?\d{4}-\d\d-\d\d.{1,100}?)  File "')
_SECTION = re.compile(r"==> (.{1,300}) <==$")  # What head and tail print between files.
_LOGGER_PID = re.compile(r"[IWE]\d{4} [\d:.]{8,15} +(\d{1,9}) |[\w.-]{1,253}:(\d{1,9}):\d+ \[")
_STREAM = re.compile(r"(?:[._-]?(?:std)?(?:out|err))?(?:\.(?:log|txt))?(?:\.gz)?$")
_RANK_FILE = re.compile(r"(?:^|[/_.-])rank[_-]?(\d{1,6})(?:\.\w+)*$")  # DeepSpeed's --enable_each_rank_log
_LOCAL_RANK_FOLDER = re.compile(r"(.*attempt_\d+)/(\d{1,3})/[^/]+$")  # torchrun's --log_dir


class Prefixes:
    """Reads the lines of one file. It keeps state, since a pdsh prefix looks like any `word: ` until it is known."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._hosts: set[str] = set()
        self._custom: re.Pattern[str] | None = None
        self._enter(file)

    def _enter(self, name: str) -> None:
        folder, ranked = _LOCAL_RANK_FOLDER.match(name), _RANK_FILE.search(name)
        # A node's standard output and standard error are one source.
        self._source = folder[1] if folder else _STREAM.sub("", name, count=1) or name
        self._local_rank = int(folder[2]) if folder else None
        self._rank = int(ranked[1]) if ranked and "node" not in name.rpartition("/")[2] else None

    def split(self, number: int, line: str) -> tuple[Place, str]:
        if line.startswith("==> ") and (section := _SECTION.match(line)):
            self._enter(section[1])
        found: dict[str, str] = {}
        for _ in range(MAX_PREFIXES):
            if prefix := _PREFIX.match(line):
                if prefix.lastgroup:
                    found.update((name, value) for name, value in prefix.groupdict().items() if value)
            elif not found.keys() & {"host", "rank"} and (prefix := self._pdsh(line)):
                found["host"] = prefix["host"]
                line = line[len(prefix["host"]) + 2 :]
                continue
            elif "rank" in found or "[rank" not in line or not (prefix := _BEFORE_RANK.match(line)):
                break
            line = line[prefix.end() :]
        line = self._without_custom(line)
        return self._place(number, found, line), line

    def _without_custom(self, line: str) -> str:
        """Any other prefix shows itself in front of a traceback's heading or frame, and is then known by its shape.

        A traceback that a logger prints as a warning or less ended nothing, and is left with its prefix.
        """
        prefix = line.removesuffix(_HEADING) if line.endswith(_HEADING) else ""
        if not self._custom and '  File "' in line and (frame := _STAMPED_FRAME.match(line)):
            prefix = frame[1]
        if 0 < len(prefix) <= 120 and prefix[-1] in " \t]:|" and not _NO_PREFIX.fullmatch(prefix):
            self._custom = re.compile(r"\d{1,20}".join(map(re.escape, re.split(r"\d+", prefix))))
        found = self._custom.match(line) if self._custom else None
        return line[found.end() :] if found else line

    def _pdsh(self, line: str) -> re.Match[str] | None:
        prefix = _PDSH.match(line)
        if not prefix or (host := prefix["host"]) in _PROGRAMS or host.endswith(("Error", "Exception")):
            return None
        if prefix["message"] or _ADDRESS.fullmatch(host):
            self._hosts.add(host)
        return prefix if host in self._hosts else None

    def _place(self, number: int, found: dict[str, str], message: str) -> Place:
        logger = _LOGGER_PID.match(message)
        pid = int(logger[1] or logger[2]) if logger else None
        if not found:
            return Place(self._file, number, self._source, "", None, self._rank, self._local_rank, pid)
        host = found.get("host") or found.get("pod") or found.get("service") or found.get("ip", "")
        label = " ".join(filter(None, [host, found.get("task"), found.get("actor")]))
        rank = found.get("rank") or found.get("mpi")
        return Place(
            self._file,
            number,
            f"{self._source} {label}" if label else self._source,
            host,
            int(found["task"]) if "task" in found else None,
            int(rank) if rank else self._rank,
            int(found["local_rank"]) if "local_rank" in found else self._local_rank,
            pid,
            "actor" in found,
        )
