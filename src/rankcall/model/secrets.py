"""What counts as a secret. Everything that rankcall prints, stores or sends passes through here.

A secret is found in three ways: by the name that it stands under, by its own form, or by being equal to the value of
a secret variable or argument.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints
from urllib.parse import quote, unquote

import msgspec

T = TypeVar("T")

HIDDEN = "<redacted>"
SHORTEST = 6  # A shorter value ("1", "true") under a secret's name would blank out ordinary text.

# These three match a name that is written in lower case, with an underscore between its words.
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:secrets?|password|passwd|passphrase|pass|credentials?|cookie|authorization|auth|signature|sig|dsn"
    r"|webhook|token)(?:$|_)|(?:secret|password|passwd|token|_pwd|_pat)$"
    r"|(?:api|access|private|secret|account|license|wandb|encryption|signing)_?keys?(?:$|_)"
)
# A tokenizer's tokens, and settings that only say where or what kind a secret is.
_ORDINARY_NAME = re.compile(
    r"(?:^|_)(?:pad|[be]os|unk|mask|sep|cls|per|special|image|start|stop|end)_?token(?:$|_)"
    r"|_(?:file|path|dir|sock|type|length|size|limit|count|ids)$"
)
# `--input_key text` names a column, and `--service_key 9f8Kq2...` does not. The value decides.
_KEY_NAME = re.compile(r"key$|(?:^|_)login$")
_WORD = r"(?:[a-z]{1,14}|[A-Z]{1,8}|(?:[A-Z][a-z]{2,14})+)\d{0,3}|\d{1,4}"
_WORDS = re.compile(rf"[_./-]*(?:(?:{_WORD})(?:[_./-]+|$))*")
_RANDOM = re.compile(r"[\w+/=.~-]{8,}")

# A password may hold an @ or a slash, so the last @ ends it. `host:80/a@b` has a port and a path.
_URL_USER = re.compile(r"""(?<=://)(?:[^/\s@:]{0,128}:(?!\d{1,5}[/"',])\S{1,512}|[^/\s]{1,512})(?=@)""")
_KNOWN_FORMS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|xox[abp]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}|eyJ[\w-]{8,4096}\.eyJ[\w-]{8,}\.[\w-]*)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?:(?<=hooks\.slack\.com/)|(?<=/api/webhooks/)|(?<=api\.telegram\.org/bot))[\w/:-]{8,}"
    r"|(?:(?<= -u )|(?<= --user ))[\w.@-]{1,64}:(?!\d+\b)[^\s\"']+"  # As curl takes a login.
    r"|(?<=PRIVATE KEY-----)(?:[\w+/=\s\\]){16,}"
)
_QUOTE = r"""\\?["']"""
_NAMED = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{1,80})(?=(?P<separator>"
    rf"=(?!=)|(?:{_QUOTE}\]|: [\w |\[\]]{{1,30}}?)? ?= ?(?=[bfr]?{_QUOTE})|{_QUOTE}: ?"  # Assignments and dictionaries.
    rf"|(?P<listed>{_QUOTE}, ?)(?={_QUOTE})|(?P<colon>: )|(?P<spaced> +(?!-)|\((?={_QUOTE}))))"
)
_VALUE = re.compile(
    rf"""[bfr]?(?P<quote>{_QUOTE})(?P<quoted>(?:\\.|[^\\\n])*?)(?:(?P=quote)|$)|\(["'][^)\n]{{0,512}}\)"""
    r"""|(?:(?:Basic|Bearer|[Tt]oken) )?(?P<bare>[^\s&"',;)]+)""",
    re.MULTILINE,
)


def is_secret(name: str, value: str = "") -> bool:
    """Whether a variable, flag or key of this name holds a secret."""
    kind = _kind_of_name(name)
    if kind == "key":
        return _RANDOM.fullmatch(value) is not None and (len(value) > 80 or not _WORDS.fullmatch(value))
    return kind == "secret" or (kind == "notify" and "://" in value)


@functools.lru_cache(maxsize=4096)
def _kind_of_name(name: str) -> Literal["secret", "key", "notify", "ordinary"]:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).strip("_").lower()
    if _ORDINARY_NAME.search(words):
        return "ordinary"
    if _SECRET_NAME.search(words):
        return "secret"
    return "key" if _KEY_NAME.search(words) else "notify" if words.endswith("notify") else "ordinary"


def _named_secrets(text: str) -> Iterator[re.Match[str]]:
    """The values that follow a secret's name, as in `--token X`, `token="X"` or `["--token", "X"]`."""
    position = 0
    for named in _NAMED.finditer(text):
        name, start = named["name"], named.end("separator")
        if start < position or _kind_of_name(name) == "ordinary":
            continue
        is_flag = name.startswith("-")
        if named["listed"] and not (is_flag or name.isupper()):  # A list of columns may hold "token".
            continue
        if named["spaced"] and not (is_flag or name.endswith("login")):
            continue
        if found := _VALUE.match(text, start):
            value = found["quoted"] or found["bare"] or ""
            is_prose = named["colon"] and re.fullmatch(r"[A-Za-z][a-z]*\W*", found[0]) and "pass" not in name.lower()
            if is_secret(name, value) and not is_prose:
                position = found.end()
                yield found


@functools.lru_cache(maxsize=4096)
def secret_values(name: str, value: str) -> frozenset[str]:
    """The secrets that a variable holds, as a whole or in a part, in each spelling that a message may use."""
    found = [value] if is_secret(name, value) else []
    for login in _URL_USER.findall(value):
        _, colon, password = login.partition(":")
        found += [password, unquote(password)] if colon else []
    found += [named["quoted"] or named["bare"] or "" for named in _named_secrets(value)]
    spellings = (
        spelling
        for secret in found
        if len(secret.strip()) >= SHORTEST
        for spelling in (secret.strip(), repr(secret)[1:-1], quote(secret, safe="", errors="replace"))
    )
    return frozenset(spellings)


def secrets_of(environ: Mapping[str, str]) -> set[str]:
    return {secret for name, value in environ.items() for secret in secret_values(name, value)}


def redact(text: str, environ: Mapping[str, str] | None = None) -> str:
    """Hides what looks like a secret, and the secrets that the variables in `environ` hold."""
    return hide(text, secrets_of(environ or {}))


def hide(text: str, secrets: Iterable[str]) -> str:
    """Hides what looks like a secret, and these values."""
    for secret in sorted((each for each in secrets if each[:SHORTEST] in text), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
        cut_off = text.rfind(secret[:SHORTEST])  # A long message may have been cut in the middle of a secret.
        if cut_off >= 0 and len(rest := text[cut_off:].rstrip(".…")) >= 2 * SHORTEST and secret.startswith(rest):
            text = text[:cut_off] + HIDDEN
    text = _KNOWN_FORMS.sub(HIDDEN, _URL_USER.sub(HIDDEN, text))
    kept, position = [], 0
    for found in _named_secrets(text):
        kept += [text[position : found.start()], HIDDEN]
        position = found.end()
    return "".join(kept) + text[position:]


def redact_variable(name: str, value: str) -> str:
    return HIDDEN if is_secret(name, value) else redact(value)


def secret_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """The secrets on a command line, in the form that `redact` takes as `environ`."""
    found = []
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        name, equals, value = argument.partition("=")
        if not equals and name.startswith("-") and not following.startswith("--") and following != "-":
            value = following
        if value and is_secret(name, value):
            found.append(value)
        found += sorted(secret_values("", argument))
    return {f"argument_{number}_secret": value for number, value in enumerate(found)}


def redact_arguments(arguments: Sequence[str], environ: Mapping[str, str] | None = None) -> list[str]:
    named = secret_arguments(arguments)
    secrets, whole = secrets_of({**(environ or {}), **named}), set(named.values())
    return [HIDDEN if word in whole else hide(word, secrets) for word in arguments]


def redact_all(value: T, environ: Mapping[str, str] | None = None) -> T:
    """A copy of a struct in which every text is redacted."""
    secrets = secrets_of(environ or {})
    return map_texts(value, lambda text: hide(text, secrets))


def map_texts(value: T, change: Callable[[str], str], kept: Callable[[Any, str], bool] = lambda *_: False) -> T:
    """A copy of a struct with `change` applied to its free texts, but for fields where `kept(struct, name)` holds.

    The texts become valid UTF-8, even if they came from an odd file name.
    """

    def clean(part: object) -> object:
        if isinstance(part, msgspec.Struct):
            cleaned = {name: clean(getattr(part, name)) for name in _free_fields(type(part)) if not kept(part, name)}
            return msgspec.structs.replace(part, **cleaned)
        if isinstance(part, dict):
            return {key: clean(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return type(part)(map(clean, part))
        if isinstance(part, str) and not isinstance(part, Enum):
            return change(part).encode(errors="replace").decode()
        return part

    # Converting gives tuples and lists one form, so that a copy equals one that came over the wire.
    return msgspec.convert(msgspec.to_builtins(clean(value)), type(value))


@functools.cache
def _free_fields(kind: type) -> list[str]:
    """Those that are not limited to words of our own. A secret may well be such a word: `--password default`."""

    def is_limited(hint: object) -> bool:
        return get_origin(hint) is Literal or any(map(is_limited, get_args(hint)))

    return [name for name, hint in get_type_hints(kind).items() if not is_limited(hint)]
