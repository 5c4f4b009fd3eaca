"""What is known of a job once its flags, variables and config file are read."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from rankcall.config.resolve.strategy import Strategy
from rankcall.config.settings import Given
from rankcall.config.sources.accelerate_file import ConfigFile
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
