"""The three things that can be said of a setting: it is wrong, it clashes with another, or it has no effect."""

from collections.abc import Iterable

from msgspec import structs

from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal, Severity
from rankcall.model.secrets import redact
from rankcall.model.setting import Origin

LONGEST_QUOTE = 80


def invalid(summary: str, fix: str, *evidence: str) -> Refusal:
    return Refusal(Finding(code=Code.CONFIG_INVALID, summary=summary, evidence=evidence, fix=fix))


def conflict(summary: str, fix: str, *evidence: str) -> Refusal:
    return Refusal(Finding(code=Code.CONFIG_CONFLICT, summary=summary, evidence=evidence, fix=fix))


def exclusive(first: Origin, second: Origin) -> Refusal:
    return conflict(f"{first} and {second} rule each other out", "Keep one of the two.")


def ignored(summary: str, fix: str, *evidence: str) -> Finding:
    return Finding(code=Code.CONFIG_IGNORED, severity=Severity.WARNING, summary=summary, evidence=evidence, fix=fix)


def tolerated(refusal: Refusal) -> Finding:
    """The same complaint as a warning, for what the original launcher lets through."""
    return refusal.finding.at(Severity.WARNING)


class NeedsOriginal(Refusal):
    """A setting that the original launcher may honour. Whoever knows the command line adds it, under `watch`."""

    def __init__(self, refusal: Refusal, lead_in: str) -> None:
        super().__init__(refusal.finding)
        self._lead_in = lead_in

    def offering(self, watch_command: str) -> Refusal:
        return Refusal(structs.replace(self.finding, fix=f"{self.finding.fix} {self._lead_in}: {watch_command}"))


def unsupported(what: object, reason: str) -> Refusal:
    refusal = invalid(f"{what} is not supported: {reason}", "Leave it out.")
    return NeedsOriginal(refusal, "Or run the original launcher under the watchdog")


def quoted(text: str) -> str:
    """The user's text, fit for a message: short, without secrets, and with control characters spelt out."""
    shown = redact(text[: 10 * LONGEST_QUOTE])
    return repr(shown if len(shown) <= LONGEST_QUOTE else shown[:LONGEST_QUOTE] + "...")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most resembles, if any does."""
    import difflib

    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:LONGEST_QUOTE].lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    match = nearest(word, known)
    return f"Did you mean {match}?" if match else otherwise
