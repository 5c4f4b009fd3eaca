"""Turns a YAML or JSON file into keys and texts that know their lines.

Values stay text and each key's own parser gives them a type, so a bare `no` or a quoted number needs no special
case. JSON is read as the YAML that it is.
"""

import re
from typing import Any, NamedTuple

import yaml

from rankcall.config.errors import invalid, quoted, tolerated
from rankcall.model.finding import Finding, Refusal
from rankcall.model.secrets import is_secret

DEEPEST = 16
MAX_VALUES = 10_000  # With every alias written out, and a long text counted once for each 100 characters.
_FIXES = (
    ("\t", "Use spaces in place of tabs."),
    ("^```", "Delete the lines with ```, which belong to the page that this was copied from."),
    (r"^\s*(//|/\*)", "Delete the comment, or start it with #."),
    ("", "Correct that line or the one before: `key: value`, evenly indented."),
)


class Item(NamedTuple):
    value: "str | dict[str, Item] | None"  # A list becomes text with commas; None is YAML's null.
    line: int


class _BoundedLoader(yaml.SafeLoader):
    """Stops at the limits while it reads, before an alias bomb or deep nesting can cost anything."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > DEEPEST:
            raise self._too_much(f"it is nested more than {DEEPEST} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias of a node that has no size yet points into itself.
        self._values += self._sizes.get(node, MAX_VALUES) if is_alias else _own_size(node)
        self._sizes.setdefault(node, self._values - before)
        if self._values > MAX_VALUES:
            raise self._too_much(f"it holds more than {MAX_VALUES:,} values, counting aliases")
        return node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # PyYAML gives a version to `int`, and an escape to `chr`, unchecked.
            raise self._too_much("a number or a backslash escape is out of range") from None

    def _too_much(self, problem: str) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


def _own_size(node: yaml.Node) -> int:
    return 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)


def read_document(path: str, text: str, warnings: list[Finding]) -> dict[str, Item]:
    text = text.replace("\xa0", " ")  # What is pasted from a web page has no-break spaces.
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which PyYAML refuses.
    try:
        loader = _BoundedLoader(text)
        root = loader.get_single_node()
        value = _value(root, loader, path, warnings) if root else None
    except yaml.YAMLError as error:
        raise _unreadable(path, text, error) from None
    if not isinstance(value, dict) or not value:
        raise invalid(
            f"the config file {path} holds no settings",
            "It needs lines such as `distributed_type: MULTI_GPU`. `rankcall config` writes one.",
        )
    return value


def _value(node: yaml.Node, loader: _BoundedLoader, path: str, warnings: list[Finding]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return ",".join(item.value if isinstance(item, yaml.ScalarNode) else "..." for item in node.value)
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key is not a plain name", problem_mark=key.start_mark)
        line = key.start_mark.line + 1
        if key.value in lines:
            summary = f"the key {quoted(key.value)} in {path}:{line} repeats line {lines[key.value]}; the last stands"
            warnings.append(tolerated(invalid(summary, "Delete one of the two.")))
        lines[key.value] = line
    loader.flatten_mapping(node)  # type: ignore[arg-type]
    return {
        str(key.value): Item(_value(value, loader, path, warnings), key.start_mark.line + 1)
        for key, value in node.value
    }


def _unreadable(path: str, text: str, error: yaml.YAMLError) -> Refusal:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line, problem = error.problem_mark.line, ", ".join(filter(None, [error.context, error.problem]))
    else:
        line, problem = text.count("\n", 0, getattr(error, "position", 0)), "it holds a control character"
    written = "".join(text.splitlines()[line : line + 1])
    key, _, value = (part.strip("\"' \t") for part in written.partition(":"))
    shown = written.strip() and not is_secret(key, value)
    nearby = "\n".join(text.splitlines()[max(line - 1, 0) : line + 1])
    fix = next(fix for sign, fix in _FIXES if re.search(sign, nearby, re.MULTILINE))
    return invalid(
        f"the config file {path}:{line + 1} cannot be read: {problem}",
        fix,
        *([f"Line {line + 1} is {quoted(written)}."] if shown else []),
    )
