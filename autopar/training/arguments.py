"""A call's arguments, split into arrays to trace and the rest, which is compiled in."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from autopar.errors import AutoparError
from autopar.frontends.base import abstract
from autopar.sharding.partial_array import PartialArray, is_partial

_ARRAYS = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | PartialArray


@dataclass(frozen=True)
class Arguments:
    arrays: list[Any]
    types: list[jax.ShapeDtypeStruct]
    structure: Any
    # The other leaves, by position. Types are kept, since 1 == 1.0 == True.
    others: tuple[tuple[int, type, Any], ...]

    @property
    def key(self) -> Hashable:
        return self.structure, self.others, tuple(self.types)

    def rebuild(self, arrays: Sequence[Any]) -> tuple[Any, Any]:
        leaves = list(arrays)
        for position, _, leaf in self.others:
            leaves.insert(position, leaf)
        return self.structure.unflatten(leaves)


def split_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Python floats are traced, so that a new learning rate compiles nothing."""
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_partial)
    arrays, types, others = [], [], []
    for position, leaf in enumerate(leaves):
        if type(leaf) is float:
            dtype = jax.typeof(leaf).dtype
            arrays.append(np.asarray(leaf, dtype))
            types.append(jax.ShapeDtypeStruct((), dtype, weak_type=True))
        elif isinstance(leaf, _ARRAYS):
            arrays.append(leaf)
            types.append(abstract(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)))
        elif isinstance(leaf, Hashable):
            others.append((position, type(leaf), leaf))
        else:
            raise AutoparError(
                f"An argument of type {type(leaf).__name__} is neither an array nor hashable. "
                "Make it a pytree, or close over it."
            )
    return Arguments(arrays, types, structure, tuple(others))
