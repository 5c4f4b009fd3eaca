"""Checks what a job will use before its ranks start, and repairs what is safe. It never stops a job."""

from collections.abc import Mapping, Sequence

from rankcall.diagnose.host import checklist, env_typos
from rankcall.model.finding import Finding
from rankcall.model.request import Request
from rankcall.preflight.exchange import Exchange
from rankcall.preflight.local_checks import Survey


def before_roll_call(request: Request, environ: Mapping[str, str], host: str) -> Sequence[Finding]:
    """Checks the variables at once: preflight never runs if the nodes fail to meet, which is when users set them."""
    if request.options.policy.no_preflight:
        return []
    return checklist.findings({"variables": {0: env_typos.misspelt({**environ, **request.exports})}}, [host])


async def preflight(exchange: Exchange, request: Request, environ: Mapping[str, str]) -> Mapping[str, str]:
    """Publishes its findings, tabulates its rows, and returns the variables to add to this node's ranks."""
    survey = Survey(exchange.plan, exchange.node, request, environ)
    await survey.take()
    if len(exchange.plan.members) > 1 or survey.offer:
        from rankcall.preflight.cluster_checks import check_together

        return await check_together(exchange, survey)
    table, hosts = {name: {0: result} for name, result in survey.results.items()}, [exchange.plan.members[0].host]
    exchange.publish(*checklist.findings(table, hosts))
    exchange.tabulate(*checklist.rows(table, hosts, exchange.plan.policy.ignore))
    return {}
