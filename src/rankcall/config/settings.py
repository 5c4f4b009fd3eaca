"""The settings that a user gave, from whichever source, and the warnings that reading them has drawn."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rankcall.config import values
from rankcall.config.errors import ignored, invalid, quoted, tolerated, unsupported
from rankcall.config.flags.flag import Flag
from rankcall.model.finding import Finding, Refusal
from rankcall.model.secrets import HIDDEN
from rankcall.model.setting import Origin, Setting


class Entry(NamedTuple):
    """A value as the user wrote it."""

    flag: Flag
    text: str
    origin: Origin

    @property
    def shown(self) -> Setting[str]:
        return Setting(HIDDEN if self.flag.secret else self.text, self.origin)

    def parsed(self) -> object:
        return parse(self.flag.parse or values.boolean, self.text, self.origin, secret=self.flag.secret)


def parse(parser: values.Parser, text: str, origin: Origin, *, secret: bool = False) -> Any:
    try:
        return parser(text)
    except values.BadValue as error:
        subject = origin if secret else f"{origin} is {quoted(text)}, which"
        raise invalid(f"{subject} {error.problem}", error.fix) from None


def from_variable(environ: Mapping[str, str], parser: values.Parser, *names: str) -> Setting[Any] | None:
    """The first of a scheduler's variables that is set."""
    for name in names:
        if environ.get(name):
            origin = Origin("scheduler", name)
            return Setting(parse(parser, environ[name], origin), origin)
    return None


def derived(value: Any, how: str) -> Setting[Any]:
    return Setting(value, Origin("derived", how))


class Given:
    """Settings by key. Sources are added strongest first, so the first value for a key stands."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self.entries: dict[str, Entry] = {}
        self.warnings: list[Finding] = []
        self.used: dict[str, Setting[Any]] = {}  # All that was looked up or worked out, for --dry_run.
        self._defaults = {flag.key: flag.default for flag in flags}
        self._settings: dict[str, Setting[Any]] = {}
        self._faults: dict[str, Refusal] = {}
        self._cleared: set[str] = set()  # By a word such as `all` or `off`, which also beats the weaker sources.

    def add(self, entry: Entry, *, lenient: bool | None = None) -> None:
        """With `lenient`, a bad value is refused only if the job turns out to need it."""
        key = entry.flag.key
        if lenient is None:
            lenient = key == "main_address"  # A job on one node never looks at it.
        try:
            value = entry.parsed()
        except Refusal as fault:
            overridden = key in self.entries
            if not (lenient or overridden):
                raise
            if overridden:
                self.warn(tolerated(fault))
            else:
                self.entries[key], self._faults[key] = entry, fault
            return
        if value is None and entry.text:
            self._cleared.add(key)
        elif value is not None and key not in self.entries and key not in self._cleared:
            self.entries[key], self._settings[key] = entry, Setting(value, entry.origin)

    def add_variables(self, prefix: str, flags: Iterable[Flag], environ: Mapping[str, str]) -> None:
        for flag in flags:
            if text := environ.get(name := prefix + flag.name.upper()):
                self.add(Entry(flag, text, Origin("variable", name)))

    def find(self, key: str) -> Setting[Any] | None:
        if key in self._faults:
            raise self._faults[key]
        if key in self._settings:
            self.used[key] = self._settings[key]
        return self._settings.get(key)

    def setting(self, key: str) -> Setting[Any]:
        """The setting, or its default."""
        setting = self.find(key) or Setting(self._defaults.get(key))
        if setting.value is not None:
            self.used[key] = setting
        return setting

    def __getitem__(self, key: str) -> Any:
        return self.setting(key).value

    def commanded(self, key: str) -> Setting[Any] | None:
        """The setting if it belongs to the command, as a flag or a flag's variable, and not to a file."""
        is_commanded = key in self.entries and self.entries[key].origin.kind in ("flag", "variable")
        return self.find(key) if is_commanded else None

    def put(self, key: str, setting: Setting[Any] | None) -> None:
        """Replaces what was given; None takes it away."""
        for table in (self.entries, self._faults, self._settings, self.used):
            table.pop(key, None)
        if setting is not None:
            self._settings[key] = self.used[key] = setting

    def supply(self, key: str, setting: Setting[Any] | None) -> None:
        """Puts a scheduler's value, which beats the config file's but not a flag."""
        if setting is not None and not self.commanded(key):
            self.put(key, setting)

    def warn(self, finding: Finding) -> None:
        self.warnings.append(finding)

    def refuse_unsupported(self) -> None:
        for key, (flag, _, origin) in self.entries.items():
            if flag.refused and self[key]:
                raise unsupported(origin, flag.refused)
            if flag.ignored and self.commanded(key):
                self.warn(ignored(f"{origin} has no effect: {flag.ignored}", "Leave it out."))

    def all_warnings(self) -> list[Finding]:
        """Includes the bad values that nothing needed."""
        return [*self.warnings, *map(tolerated, self._faults.values())]
