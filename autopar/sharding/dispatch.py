"""Two precautions around every call to the devices."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import jax

# The CPU backend of jax 0.10 deadlocks once about 32 multi-device calls are queued.
MAX_IN_FLIGHT = 8
_in_flight: deque[jax.Array] = deque()


@contextmanager
def no_ambient_mesh() -> Iterator[None]:
    """Shield our tracing and our eager ops from a user's `jax.set_mesh`."""
    if jax.sharding.get_abstract_mesh().empty:
        yield
    else:
        with jax.set_mesh(None):
            yield


def throttle(result: jax.Array) -> None:
    """Note a result of the call just made, and wait if too many calls are unfinished."""
    _in_flight.append(result)
    while _in_flight:
        oldest = _in_flight[0]
        if not oldest.is_deleted() and not oldest.is_ready():
            if len(_in_flight) <= MAX_IN_FLIGHT:
                return
            oldest.block_until_ready()
        _in_flight.popleft()
