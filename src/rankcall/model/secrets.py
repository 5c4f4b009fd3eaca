"""What counts as a secret. Everything that rankcall prints, stores or sends passes through here."""

import functools
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Literal, TypeVar, get_origin, get_type_hints

import msgspec

T = TypeVar("T")

HIDDEN = "<redacted>"
SHORTEST = 6  # A shorter value ("1", "true") under a secret's name would blank out ordinary text.

# Whole words only, so that TOKENIZERS_PARALLELISM, max_tokens and pad_token stay readable.
_NAME = re.compile(
    r"(?:^|[-_.])(?:secrets?|password|passwd|passphrase|pass|credentials?|cookie|authorization|auth|signature|sig|dsn"
    r"|webhook|rankcall_notify|(?:api|access|private|secret|account|license)[-_]?key"
    r"|(?<!pad[-_])(?<![be]os[-_])(?<!unk[-_])(?<!mask[-_])(?<!per[-_])token)(?:$|[-_.])|[-_]key$|password$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"(?<=://)[^/\s@]{1,512}(?=@)")
_KNOWN_FORMS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|xox[abp]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16})|(?<=Bearer )[\w.~+/=-]{8,}"
)
_NAMED = re.compile(r"""(?<![\w.-])(?:(--[\w.-]{1,80}) +(?!-)|([\w.-]{1,80})(?:=| = (?=["'])|["']: ?))""")
_VALUE = re.compile(r"""(?P<quote>["'])[^"'\n]*(?P=quote)|[^\s&"',;)]+""")


def is_secret(name: str) -> bool:
    """Whether a variable, flag or key of this name holds a secret."""
    return _NAME.search(name) is not None


def redact(text: str, environ: Mapping[str, str] | None = None) -> str:
    """Hides what looks like a secret, and the values of the secret variables in `environ`."""
    for name, value in (environ or {}).items():
        if len(value) >= SHORTEST and value in text and is_secret(name):
            text = text.replace(value, HIDDEN)
    text = _KNOWN_FORMS.sub(HIDDEN, _URL_USER.sub(HIDDEN, text))
    kept, position = [], 0
    for named in _NAMED.finditer(text):
        if named.end() >= position and is_secret(named[1] or named[2]) and (found := _VALUE.match(text, named.end())):
            kept += [text[position : named.end()], HIDDEN]
            position = found.end()
    return "".join(kept) + text[position:]


def redact_variable(name: str, value: str) -> str:
    return HIDDEN if is_secret(name) else redact(value)


def secret_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """The secrets on a command line, by flag, in the form that `redact` takes as `environ`."""
    found = {}
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        name, equals, value = argument.partition("=")
        if is_secret(name) and (equals or (name.startswith("-") and not following.startswith("-"))):
            found[name] = value if equals else following
    return found


def redact_arguments(arguments: Sequence[str], environ: Mapping[str, str] | None = None) -> list[str]:
    secrets = secret_arguments(arguments)
    return [HIDDEN if word in secrets.values() else redact(word, {**(environ or {}), **secrets}) for word in arguments]


def redact_all(value: T, environ: Mapping[str, str] | None = None) -> T:
    """A copy of a struct in which every text is redacted, and valid UTF-8 even if it came from an odd file name."""
    secrets = {name: text for name, text in (environ or {}).items() if is_secret(name)}

    def clean(part: object) -> object:
        if isinstance(part, msgspec.Struct):
            cleaned = {name: clean(getattr(part, name)) for name in _free_fields(type(part))}
            return msgspec.structs.replace(part, **cleaned)
        if isinstance(part, dict):
            return {key: clean(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return type(part)(map(clean, part))
        if isinstance(part, str) and not isinstance(part, Enum):
            return redact(part, secrets).encode(errors="replace").decode()
        return part

    # Converting gives tuples and lists one form, so that a copy equals one that came over the wire.
    return msgspec.convert(msgspec.to_builtins(clean(value)), type(value))


@functools.cache
def _free_fields(kind: type) -> list[str]:
    """Those that are not limited to words of our own. A secret may well be such a word: `--config_key default`."""
    return [name for name, hint in get_type_hints(kind).items() if get_origin(hint) is not Literal]
