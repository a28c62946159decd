"""The one exception type, and help with wording its messages."""

import difflib
from collections.abc import Iterable


class AutoparError(Exception):
    """A refusal. The message names the cause and the fix."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a mistyped one."""
    names = list(known)
    near = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    more = ", ..." if len(names) > 12 else ""
    return f"Known names: {', '.join(map(repr, names[:12])) or 'none'}{more}."
