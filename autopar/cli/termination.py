"""Turning SIGTERM, which reaches each process at its own time, into one stop for all."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from autopar.comm.agreement import on_each


class Terminated(Exception):
    """Raised by the same check in every process."""


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], None]]:
    """Gives a check for all processes to make, which raises once any of them has had the signal."""
    received: list[int] = []

    def check() -> None:
        if any(on_each("the next batch", lambda: received or None)):
            raise Terminated

    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield check
    finally:
        signal.signal(signal.SIGTERM, before)
