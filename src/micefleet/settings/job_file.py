"""YAML as plain data, bounded in size and without YAML 1.1's surprises."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from micefleet.errors import InputError
from micefleet.limits import MAX_SETTINGS_BYTES

_MAX_DEPTH = 20
_TAG = "tag:yaml.org,2002:"
# Everything else is text, so that the levels `no`, `NULL`, `007` and `1:30` stay as they were written.
_SCALARS = {
    "null": r"~|null|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30}|[1-9][0-9]{0,2}(_[0-9]{3}){1,9})",
    "float": r"[-+]?(((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+|\.inf)",
    "timestamp": r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)?)?",
    "merge": r"<<",
}

_SLIPS = {
    rb" *\t": "is indented with a tab; use spaces",
    rb"[^#]*\xc2\xa0": "has a no-break space; use a plain one",
    rb"```": "is a Markdown fence; remove it",
    rb"[^#]*: \{date": "starts a path with {date}; put the path in quotes",
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        None: [(_TAG + name, re.compile(f"(?:{pattern})$")) for name, pattern in _SCALARS.items()]
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _check_keys(node)
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this loader or any other would take for something else."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        **yaml.SafeDumper.yaml_implicit_resolvers,
        **_Loader.yaml_implicit_resolvers,
    }


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            found = parse_yaml(file.read(MAX_SETTINGS_BYTES + 1), f"the job file {path}")
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {str(error.strerror).lower()}.") from None
    if not isinstance(found, dict):
        raise InputError(f"The job file {path} holds no settings; write lines such as `m: 5`.")
    return found


def parse_yaml(content: bytes, subject: str) -> Any:
    try:
        _check_size(content)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        cause = _problem(error, content)
    except yaml.YAMLError:
        cause = "it is not UTF-8 text; save it as UTF-8"
    except ValueError as error:
        cause = str(error)
    raise InputError(f"Cannot read {subject} as YAML: {cause}.")


def to_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _problem(error: yaml.MarkedYAMLError, content: bytes) -> str:
    """The parser notices these slips a line late at most, and in words that do not name them."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    for number, text in list(enumerate(content.splitlines()[:line], 1))[-2:]:
        for pattern, slip in _SLIPS.items():
            if re.match(pattern, text):
                return f"line {number} {slip}"
    return f"{error.problem} on line {line}"


def _check_size(content: bytes) -> None:
    """Measure the document with its aliases written out, from the parser's events, before building it."""
    too_large = ValueError(f"it is past the limit of {MAX_SETTINGS_BYTES:,} bytes, with aliases written out")
    if len(content) > MAX_SETTINGS_BYTES:
        raise too_large
    size = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    events: Iterable[Any] = yaml.parse(content, _Loader)
    for event in events:
        line = event.start_mark.line + 1
        if getattr(event, "tag", None) not in (None, _TAG + "str"):
            raise ValueError(f"line {line} has a YAML tag; write plain values")
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 1
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias on line {line} names no finished anchor")
            size += anchored[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = size - before
        if size > MAX_SETTINGS_BYTES:
            raise too_large
        if len(opened) > _MAX_DEPTH:
            raise ValueError(f"it is nested past the limit of {_MAX_DEPTH} levels")


def _check_keys(root: yaml.Node) -> None:
    """Refuse repeated keys, and make every key text: a column may be named `true` or `1.10`."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.ScalarNode) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
            continue
        names = set()
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key on line {line} is not a name; put text with braces in quotes")
            if key.value in names:
                raise ValueError(f"{key.value!r} is given again on line {line}; keep one")
            names.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
            pending.append(value)
