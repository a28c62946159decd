"""Streams text from plain and JSON Lines files, the same however they were saved."""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from autopar.errors import AutoparError, suggest

MAX_RECORD_CHARS = 1 << 26
_PIECE_CHARS = 1 << 20  # A corpus may be one endless line.
# Bytes that are not UTF-8 are read as surrogates, so that the error can give their line.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def has_records(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def read_text(path: Path, *, field: str = "text", keep_blank_lines: bool = False) -> Iterator[str]:
    """A file's text in pieces of bounded size. Each line or record ends in a newline."""
    pieces = _records(path, field) if has_records(path) else _plain_lines(path, keep_blank_lines)
    return (unicodedata.normalize("NFC", piece) for piece in pieces)


def _pieces(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Line numbers and lines, of which the longer ones come in pieces of `limit` characters."""
    number = 1
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for piece in iter(functools.partial(file.readline, limit), ""):
                if _NOT_TEXT.search(piece):
                    cause = "not UTF-8 text" + (", as it holds a NUL" if "\0" in piece else "")
                    raise AutoparError(f"{path}, line {number}: {cause}. Save it as plain UTF-8.")
                yield number, piece
                number += piece.endswith("\n")
    except OSError as error:
        raise AutoparError(f"Cannot read {path}: {error.strerror}. Check data.path.") from None


def _plain_lines(path: Path, keep_blank_lines: bool) -> Iterator[str]:
    mid_line = False
    for _, piece in _pieces(path, _PIECE_CHARS):
        if mid_line or keep_blank_lines or not piece.isspace():
            yield piece
            mid_line = not piece.endswith("\n")
    if mid_line:
        yield "\n"


def _records(path: Path, field: str) -> Iterator[str]:
    for number, line in _pieces(path, MAX_RECORD_CHARS + 1):
        where = f"{path}, line {number}"
        if len(line) > MAX_RECORD_CHARS:
            raise AutoparError(f"{where}: over {MAX_RECORD_CHARS} characters. Split the record.")
        if not line.isspace() and (text := _text_of(line, field, where)):
            yield text if text.endswith("\n") else text + "\n"


def _text_of(line: str, field: str, where: str) -> str:
    expected = f'Each line must be one JSON object, such as {{"{field}": "..."}}.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"column {error.pos + 1}: not valid JSON ({error.msg})"
        raise AutoparError(f"{where}, {cause}. {expected}") from None
    except (RecursionError, ValueError):
        raise AutoparError(f"{where}: too deeply nested or too long a number. {expected}") from None
    if not isinstance(record, dict):
        raise AutoparError(f"{where}: not an object. {expected}")
    if field not in record:
        hint = suggest(field, record)
        raise AutoparError(f"{where}: no {field!r} field; data.field names another. {hint}")
    text = record[field]
    if not isinstance(text, str):
        raise AutoparError(f"{where}: {field!r} is {json.dumps(text):.40}, not text. {expected}")
    if re.search("[\ud800-\udfff]", text):
        raise AutoparError(f"{where}: {field!r} holds half a surrogate pair. Remove that escape.")
    return text
