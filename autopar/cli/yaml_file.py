"""Reads YAML that people wrote, within limits on its size and nesting."""

import re
from pathlib import Path
from typing import Any

import yaml

from autopar.errors import AutoparError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded


class _Loader(yaml.SafeLoader):
    """Also reads 3e-4 as a number, which YAML 1.1 alone does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def read_yaml(path: Path) -> tuple[Any, dict[str, int]]:
    """A file's value, and the line of each dotted key in it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise AutoparError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise AutoparError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a config.")
    return _parse(content, str(path))


def parse_value(text: str, source: str) -> Any:
    """A value from the command line. Only brackets, braces or quotes make it a YAML document,
    so that `a #1.txt` stays as it was typed."""
    if text.startswith(("[", "{", "'", '"')):
        return _parse(text, source)[0]
    loader = _Loader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))
    if tag.endswith((":null", ":bool", ":int", ":float")):
        return _parse(text, source)[0]
    return text


def _parse(content: bytes | str, source: str) -> tuple[Any, dict[str, int]]:
    try:
        _check_nesting(content, source)
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = _key_lines(root, source)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise AutoparError(f"{source}{line}: not valid YAML: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = f", line {len(content[: error.position + 1].splitlines())}"
        raise AutoparError(f"{source}{line}: {error.reason}. Save it as UTF-8 text.") from None
    except ValueError as error:  # such as a date with a month 13
        raise AutoparError(f"{source}: {error}. Put quotes around a value that is text.") from None


def _too_deep(source: str, mark: Any) -> AutoparError:
    return AutoparError(
        f"{source}, line {mark.line + 1}: nested deeper than {MAX_DEPTH}, the limit for a config."
    )


def _check_nesting(content: bytes | str, source: str) -> None:
    """Looks at the events, because building the nodes recurses."""
    depth = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(source, event.start_mark)


def _key_lines(root: yaml.Node, source: str) -> dict[str, int]:
    """Walks through aliases too, and refuses what they make too large, and repeated keys."""
    lines: dict[str, int] = {}
    pending: list[tuple[yaml.Node, tuple[str, ...]]] = [(root, ())]
    values = 0
    while pending:
        node, path = pending.pop()
        if len(path) > MAX_DEPTH:
            raise _too_deep(source, node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            continue
        values += len(node.value)
        if values > MAX_VALUES:
            raise AutoparError(f"{source}: over {MAX_VALUES} values, the limit for a config.")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, (*path, str(index))) for index, item in enumerate(node.value)]
            continue
        seen = set()
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise AutoparError(f"{source}, line {line}: a key must be text. Put it in quotes.")
            if key.value in seen:
                raise AutoparError(
                    f"{source}, line {line}: {key.value!r} is given twice. Keep one."
                )
            seen.add(key.value)
            lines[".".join((*path, key.value))] = line
            pending.append((value, (*path, key.value)))
    return lines
