"""Preflight between nodes, in three rounds: compare them, try the backends' addresses, and try other addresses."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct, field, structs

from rankcall.diagnose.host import checklist
from rankcall.diagnose.host.consistency import Comparison
from rankcall.diagnose.network.faults import PathVerdict
from rankcall.diagnose.network.in_use import setting
from rankcall.diagnose.network.matrix import PathMap
from rankcall.model import backends
from rankcall.model.finding import Check
from rankcall.model.hosts import Result, Traits, not_checked
from rankcall.model.network import Dial, Dialled, Offer
from rankcall.preflight import connectivity
from rankcall.preflight.exchange import Exchange
from rankcall.preflight.local_checks import SURVEY_TIMEOUT, Survey

# Linux sends a lost SYN again after a second, so one lost packet does not fail a path.
FIRST_TIMEOUT = 2.3
SECOND_TIMEOUT = 1.3
SLACK = 5


class Entry(Struct, frozen=True):
    results: Mapping[str, Result]
    traits: Traits
    offer: Offer | None


class Orders(Struct, frozen=True):
    dials: Sequence[Dial] = ()


class Outcomes(Struct, frozen=True):
    dialled: Sequence[Dialled]


class Closing(Struct, frozen=True):
    rows: Sequence[Check]
    addresses: Mapping[str, str] = field(default_factory=dict)  # By backend, the address that the node must switch to.


async def check_together(exchange: Exchange, survey: Survey) -> dict[str, str]:
    judge, offer = _Judge(exchange, survey.flag_names), survey.offer or Offer(adverts={})
    endpoints = [endpoint for advert in offer.adverts.values() for endpoint in (*advert.chosen, *advert.others)]
    password = os.urandom(connectivity.PASSWORD_BYTES)
    closing = None
    # The listeners stay open until the last round has ended, since only then has every node done its dialling.
    async with connectivity.listening(endpoints if len(exchange.plan.members) > 1 else [], password) as ports:
        offer = structs.replace(offer, ports=ports, password=password, main_address=exchange.main_address)
        orders = await exchange.round(Entry(survey.results, survey.traits, offer), judge.open, Orders, SURVEY_TIMEOUT)
        if orders is not None:
            outcomes = Outcomes(await connectivity.dial_all(orders.dials, FIRST_TIMEOUT))
            orders = await exchange.round(outcomes, judge.follow_up, Orders, connectivity.MAX_DIAL_TIME + SLACK)
        if orders is not None:
            outcomes = Outcomes(await connectivity.dial_all(orders.dials, SECOND_TIMEOUT))
            closing = await exchange.round(outcomes, judge.close, Closing, connectivity.MAX_DIAL_TIME + SLACK)
    if closing is None:
        own = {**survey.results, "other nodes": not_checked("no answer from the main node")}
        table = {name: {0: result} for name, result in own.items()}
        exchange.tabulate(
            *checklist.rows(table, [exchange.plan.members[exchange.node].host], exchange.plan.policy.ignore)
        )
        return {}
    exchange.tabulate(*closing.rows)
    # Only a name of this node's own interfaces goes into the ranks' environment, whatever the answer says.
    return {
        backends.of(backend).interface_variable: setting(backend, other)
        for backend, advert in offer.adverts.items()
        for other in advert.others
        if other.address == closing.addresses.get(backend) and not advert.by_user
    }


class _Judge:
    """The main node's side. It publishes before it answers, so every node has the findings when its round ends."""

    def __init__(self, exchange: Exchange, flag_names: Mapping[str, str]) -> None:
        self._exchange, self._flag_names = exchange, flag_names
        self._hosts = [member.host for member in exchange.plan.members]
        self._table: dict[str, dict[int, Result]] = {}
        self._paths = PathMap({})

    def open(self, entries: Mapping[int, Entry]) -> dict[int, Orders]:
        table = self._table
        for node, entry in sorted(entries.items()):
            for name, result in entry.results.items():
                table.setdefault(name, {})[node] = result
        if len(self._hosts) > 1:
            comparison = Comparison({n: entry.traits for n, entry in entries.items()}, self._hosts, self._flag_names)
            table.update(comparison.results())
            for name, finding, nodes in comparison.shared_hardware():
                for node in nodes:
                    result = table.setdefault(name, {}).get(node, Result(""))
                    table[name][node] = Result(result.detail, [*result.findings, finding])
        if absent := [node for node in range(len(self._hosts)) if node not in entries]:
            table["all checks"] = dict.fromkeys(absent, not_checked("the node gave no answer in time"))
        self._exchange.publish(*checklist.findings(table, self._hosts))
        self._paths = PathMap({node: entry.offer for node, entry in entries.items() if entry.offer})
        dials = self._paths.first_dials()
        return {node: Orders(dials.get(node, ())) for node in entries}

    def follow_up(self, entries: Mapping[int, Outcomes]) -> dict[int, Orders]:
        self._record(entries)
        dials = self._paths.second_dials()
        return {node: Orders(dials.get(node, ())) for node in entries}

    def close(self, entries: Mapping[int, Outcomes]) -> dict[int, Closing]:
        self._record(entries)
        verdict = PathVerdict(self._paths, self._exchange.plan.members)
        self._exchange.publish(*verdict.findings)
        for backend in backends.ALL:
            known = self._paths.adverts.get(backend.name, {})
            unknown = not_checked("no GPU is in use" if backend.on_gpus else "its address could not be worked out")
            if known or len(self._hosts) > 1:
                self._table[f"{backend.title} path"] = {
                    node: verdict.result(backend.name, node) if node in known else unknown
                    for node in self._paths.offers
                }
        rows = checklist.rows(self._table, self._hosts, self._exchange.plan.policy.ignore)
        repairs = verdict.repairs.items()
        return {node: Closing(rows, {b: own[node].address for b, own in repairs if node in own}) for node in entries}

    def _record(self, entries: Mapping[int, Outcomes]) -> None:
        for node, entry in entries.items():
            self._paths.record(node, entry.dialled)
