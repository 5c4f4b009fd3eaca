"""Checks what a job will use before its ranks start, and repairs what is safe. It never stops a job."""

from collections.abc import Mapping, Sequence

from rankcall.diagnose import checklist, variables
from rankcall.model.finding import Finding
from rankcall.model.request import Request
from rankcall.trials.survey import Survey
from rankcall.trials.team import Team


def before_roll_call(request: Request, environ: Mapping[str, str], host: str) -> Sequence[Finding]:
    """For a node that is kept waiting: its user may be setting debug variables, and preflight may never come."""
    if request.options.policy.no_preflight:
        return []
    return checklist.findings({"variables": {0: variables.misspelt({**environ, **request.exports})}}, [host])


async def preflight(team: Team, request: Request, environ: Mapping[str, str]) -> Mapping[str, str]:
    """Publishes its findings, tabulates its rows, and returns the variables to add to this node's ranks."""
    survey = Survey(team.plan, team.node, request, environ)
    await survey.take()
    if len(team.plan.members) > 1 or survey.offer:
        from rankcall.trials.together import check_together

        return await check_together(team, survey)
    table, hosts = {name: {0: result} for name, result in survey.results.items()}, [team.plan.members[0].host]
    team.publish(*checklist.findings(table, hosts))
    team.tabulate(*checklist.rows(table, hosts, team.plan.policy.ignore))
    return {}
