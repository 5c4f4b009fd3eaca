"""A value that knows where it came from."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

T = TypeVar("T", covariant=True)


class Origin(Struct, frozen=True, omit_defaults=True):
    """`name` is the flag, key or variable as the user spelt it; for a derived value, how it was worked out."""

    kind: Literal["flag", "file", "variable", "scheduler", "derived", "default"]
    name: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        if self.kind == "file":
            return f"{self.name} in {self.file}" + (f":{self.line}" if self.line else "")
        if self.kind in ("variable", "scheduler"):
            return f"variable {self.name}"
        return self.name or "the default"


DEFAULT = Origin("default")


class Setting(Struct, Generic[T], frozen=True):
    value: T
    origin: Origin = DEFAULT

    def __str__(self) -> str:
        return f"{self.value} ({self.origin})"

    @property
    def given(self) -> bool:
        """Whether the user or their scheduler chose the value."""
        return self.origin.kind not in ("default", "derived")
