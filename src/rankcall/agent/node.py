"""What a command can do with a node that has joined its job: preflight, and start ranks once or more."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from rankcall.agent.workers.attempt import RankAttempt, Site
from rankcall.config.rank_env import rank_command
from rankcall.diagnose import agent_faults
from rankcall.model.finding import Finding, Refusal
from rankcall.model.plan import Seat
from rankcall.wire.background import first_of
from rankcall.wire.messages import Finished

log = logging.getLogger(__name__)

T = TypeVar("T")

PARTING_TIMEOUT = 15.0


class Launcher:
    """Every node calls the same methods in the same order. Each raises a Refusal once the job has ended for good."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.request, self.environ, self.session = site.request, site.environ, site.session
        self.journal = site.session.journal
        self.repairs: Mapping[str, str] = {}
        self._attempts = 0

    async def unless_ended(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a check, but no longer than the job lasts."""
        task = asyncio.ensure_future(work)
        await first_of(task, self.session.ended)
        if self.session.ended.done():
            task.cancel()
            raise Refusal(self.session.ended.result().cause)
        return task.result()

    async def preflight(self) -> None:
        if self.session.plan.policy.no_preflight:
            return
        from rankcall.preflight.run import preflight

        environ = {**self.environ, **self.request.exports}
        try:
            self.repairs = await self.unless_ended(preflight(self.session, self.request, environ))
        except Refusal:
            raise
        except Exception as error:
            self.session.publish(agent_faults.own_fault("checking the hosts and the network", error))

    async def part(self) -> None:
        """For work that ends without ranks: waits until every node has heard all that was published."""
        self.session.send(Finished(self.session.attempt))
        await first_of(self.session.over, self.session.ended, timeout=PARTING_TIMEOUT)

    async def attempt(
        self, command: Callable[[Seat], Sequence[str]], variables: Mapping[str, str] | None = None, last: bool = False
    ) -> Finding | None:
        """Starts the ranks, with a fresh store, and returns the cause if they fail. It is the same on every node."""
        if self._attempts:
            await self.session.next_attempt()
        self._attempts += 1
        if self.session.ended.done():
            raise Refusal(self.session.ended.result().cause)
        log.debug("attempt %d begins", self.session.attempt)
        stop = await RankAttempt(self._site, last).run(command, {**self.repairs, **(variables or {})})
        log.debug("attempt %d has ended: %s", self.session.attempt, stop.cause.code.value if stop else "ok")
        if stop and stop.final:
            raise Refusal(stop.cause)
        return stop.cause if stop else None


async def train(launcher: Launcher) -> Finding | None:
    """The work of `rankcall launch`."""
    await launcher.preflight()
    plan = launcher.session.plan
    command = partial(rank_command, launcher.request)
    for attempt in range(plan.policy.max_restarts):
        if not (cause := await launcher.attempt(command)):
            return None
        launcher.journal.retry(attempt, cause)
        launcher.journal.tell(f"starting the ranks again: restart {attempt + 1} of {plan.policy.max_restarts}")
    return await launcher.attempt(command, last=True)
