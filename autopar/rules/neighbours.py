"""Sending between the devices that hold a factor's blocks, inside a rule's `local`."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from jax import lax

from autopar.rules.factors import Blocks


def send(blocks: Blocks, factor: str, tree: Any, pairs: Iterable[tuple[int, int]]) -> Any:
    """Move arrays along (from, to) pairs of block numbers. A device sent none gets zeros."""
    # `ppermute` counts in mesh order, whatever the order in which the axes cut the factor.
    axes = blocks.splits[factor]
    strides = {a: math.prod(blocks.sizes[later] for later in axes if later > a) for a in axes}
    offsets = ([at * strides[axis] for at in range(blocks.sizes[axis])] for axis in axes)
    ranks = [sum(parts) for parts in itertools.product(*offsets)]
    names = tuple(blocks.names[axis] for axis in sorted(axes))
    return lax.ppermute(tree, names, [(ranks[source], ranks[target]) for source, target in pairs])
