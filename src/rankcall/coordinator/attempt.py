"""What the supervisor knows of one start of the ranks. A restart begins afresh."""

from collections.abc import Sequence

from rankcall.coordinator.job_progress import JobProgress
from rankcall.coordinator.job_slowdown import SlowdownWatch
from rankcall.coordinator.job_stall import StallWatch
from rankcall.coordinator.training import TrainingJudge
from rankcall.coordinator.watchdog import Watchdog
from rankcall.model.plan import Plan
from rankcall.model.ranks import RankView
from rankcall.wire import messages
from rankcall.wire.messages import Stop


class Attempt:
    def __init__(self, number: int, plan: Plan) -> None:
        self.number = number
        self.watchdog, self.training = Watchdog(plan.policy), TrainingJudge(plan)
        self.progress, self.stall, self.slowdown = JobProgress(), StallWatch(plan), SlowdownWatch(plan.world)
        self.failed: list[int] = []  # Ranks, in the order that we heard of them.
        self.failed_at = self.judge_at = 0.0
        self.status_due: float | None = None  # When we stop waiting for a leaving rank's exit status.
        self.finished: dict[int, Sequence[RankView]] = {}
        self.ready: set[int] = set()  # For the next attempt.
        self.latest: dict[int, RankView] = {}  # The last view of each rank that has only waited or idled since.
        # A signal that waits for a snapshot before it is passed on, and how long the ranks had been idle when it came.
        self.signal: tuple[messages.Leaving, float] | None = None
        self.stop: Stop | None = None
        self.over = False

    def hear_beat(self, node: int, beat: messages.Beat, now: float) -> None:
        self.watchdog.heard(beat.progress, now)
        self.stall.heard(node, beat.idleness, now)
        if lap := self.progress.heard(beat.progress, now):
            self.slowdown.completed(lap)
        if self.latest and not beat.idleness and not any(progress.gone for progress in beat.progress):
            for progress in beat.progress:
                if not progress.waiting:
                    self.latest.pop(progress.rank, None)

    def wants_snapshot(self, now: float) -> bool:
        return self.watchdog.wants_snapshot(now) or self.stall.wants_snapshot(now) or self.slowdown.is_due

    def before_signal(self, view: RankView) -> RankView:
        """A scheduler signals ranks and launcher at once. An earlier view holds for a rank that has not moved since."""
        earlier, progress = self.latest.get(view.rank), self.progress.of(view.rank)
        unmoved = earlier and progress and earlier.moves == progress.moves
        return earlier if earlier and unmoved and (view.ending or not view.stack) else view
