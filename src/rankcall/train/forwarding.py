"""Attributes that a facade shows but another object owns."""

from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Forwarded(Generic[T]):
    """Reads and writes `instance.<holder>.<name>`. The name defaults to the attribute's own."""

    def __init__(self, holder: str, name: str = "") -> None:
        self.holder = holder
        self.name = name

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value: T = self if instance is None else getattr(getattr(instance, self.holder), self.name)  # type: ignore[assignment]
        return value

    def __set__(self, instance: Any, value: T) -> None:
        setattr(getattr(instance, self.holder), self.name, value)
