"""Runs torch's profiler as `ProfileKwargs` asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from rankcall.train.settings.options import ProfileKwargs


@contextmanager
def profile(options: ProfileKwargs, rank: int) -> Iterator[profiler.profile]:
    """With an `output_trace_dir`, each rank leaves `profile_<rank>.json` there."""
    arguments = options.to_dict()
    activities, schedule, folder = (arguments.pop(key) for key in ("activities", "schedule_option", "output_trace_dir"))
    if not arguments["with_modules"]:  # torch 2.16 warns of this argument, whatever its value.
        del arguments["with_modules"]
    with profiler.profile(
        activities=activities and [getattr(profiler.ProfilerActivity, name.upper()) for name in activities],
        schedule=schedule and profiler.schedule(**schedule),
        **arguments,
    ) as running:
        yield running
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        running.export_chrome_trace(str(Path(folder) / f"profile_{rank}.json"))
