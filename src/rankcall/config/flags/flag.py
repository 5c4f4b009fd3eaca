"""One row of a flag table."""

from msgspec import Struct

from rankcall.config.values import Parser


class Flag(Struct, frozen=True):
    name: str  # With underscores; hyphens are taken too. It is also the key in a config file.
    parse: Parser | None = None  # None for a switch.
    help: str = ""
    setting: str = ""  # What it sets, where the launchers have different names for one thing; else `name`.
    default: object = None
    aliases: tuple[str, ...] = ()  # One letter makes a short option.
    variable: str = ""  # The variable that hands the value on to the ranks.
    refused: str = ""  # Why rankcall cannot honour it.
    secret: bool = False  # Its value is never shown, and reaches other nodes as a variable.
    ignored: str = ""  # Why it has no effect, where that deserves a warning.

    @property
    def key(self) -> str:
        return self.setting or self.name

    @property
    def spellings(self) -> list[str]:
        return [f"-{name}" if len(name) == 1 else f"--{name}" for name in (self.name, *self.aliases)]

    @property
    def description(self) -> str:
        if self.refused or self.ignored:
            return f"Refused: {self.refused}." if self.refused else f"Ignored with a warning: {self.ignored}."
        return self.help or f"Handed to the ranks as {self.variable}."


Table = tuple[Flag, ...]
