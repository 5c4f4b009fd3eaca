"""What is known of a job once its flags, variables and config file are read."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from rankcall.config.accelerate_file import ConfigFile
from rankcall.config.given import Given
from rankcall.config.strategy import Strategy
from rankcall.model.request import Dialect


class Job(Struct, frozen=True):
    dialect: Dialect
    given: Given
    environ: Mapping[str, str]
    config: ConfigFile | None
    strategy: Strategy
    count_devices: Callable[[], int]

    @property
    def follows_accelerate(self) -> bool:
        return self.dialect in ("accelerate", "launch")
