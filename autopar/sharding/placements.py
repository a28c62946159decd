"""What one mesh dim does to a tensor: split it, copy it, or hold terms of it."""

from dataclasses import dataclass, field
from numbers import Integral

from autopar.errors import AutoparError

REDUCE_TYPES = ("sum", "avg", "max", "min")


class Placement:
    """Base of `Shard`, `Replicate` and `Partial`. A tensor has one per mesh dim."""


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """Split tensor dim `dim`, which may be negative.

    Mesh dims that split the same tensor dim do so in mesh order, the first making the coarsest
    cut. `shard_order` gives another order: the lowest cuts first.
    """

    dim: int
    shard_order: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.dim, Integral):
            raise AutoparError(f"Shard takes a tensor dim such as Shard(0), not {self.dim!r}.")

    def __repr__(self) -> str:
        order = "" if self.shard_order is None else f", shard_order={self.shard_order}"
        return f"Shard({self.dim}{order})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Keep a whole copy on each device."""


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """Hold a piece on each device; the tensor is their sum, avg, max or min."""

    reduce_type: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_type not in REDUCE_TYPES:
            raise AutoparError(
                f"Partial takes one of {', '.join(REDUCE_TYPES)}, not {self.reduce_type!r}."
            )

    def __repr__(self) -> str:
        return f"Partial({self.reduce_type!r})"
