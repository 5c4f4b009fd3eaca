"""`rankcall explain --replay`: finds a run's recordings, and has today's rules judge them."""

from collections.abc import Sequence
from pathlib import Path

from rankcall.agent import event_log
from rankcall.coordinator.replay import Adapt, Replayed, replay
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.plan import Plan
from rankcall.record import folder
from rankcall.wire.events import Began


def replay_run(paths: Sequence[Path], adapt: Adapt = lambda view: view) -> Replayed:
    """`paths` are the run folders of one job. The main node's recording counts most, unless it names no cause."""
    recordings = []
    for path in paths:
        plan = folder.load(path, "plan.json", Plan)
        for found in sorted(path.glob(f"nodes/*/{folder.EVENTS}")):
            events = event_log.read(found.parent)
            began = next((event for event in reversed(events) if isinstance(event, Began)), None)
            if began and (not plan or began.plan.run_id == plan.run_id):  # The folder may have been used before.
                recordings.append(((began.judge, -len(began.plan.members)), events))
    results = [
        result for _, events in sorted(recordings, key=lambda pair: pair[0]) if (result := replay(events, adapt))
    ]
    if not results:
        raise Refusal(
            Finding(
                code=Code.CONFIG_INVALID,
                summary=f"{words.listing([str(path) for path in paths], 3)} holds no recording",
                evidence=["The main node records a run, from the end of its roll call. Release 0.1 recorded none."],
                fix="Name the main node's run folder, or leave out --replay to see the stored report.",
            )
        )
    return next((each for each in results if each.judged and each.report.outcome == "failed"), results[0])
