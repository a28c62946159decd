"""Combining the results of several batches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import AutoparError
from autopar.sharding.dispatch import no_ambient_mesh
from autopar.sharding.tensors import unshard
from autopar.step.objective import finish
from autopar.step.results import Results, Terms, map_terms


def combine(results: Sequence[Results]) -> Any:
    """Returns what `finish` would for all the batches in one. The host adds in float64."""

    def merged(*terms: Terms) -> Terms:
        if terms[0].extreme:
            return functools.reduce(Terms.plus, terms)
        return jax.tree.map(total, *terms)

    def total(*scalars: jax.Array) -> Any:
        on_host = jax.device_get([unshard(x) if x.ndim else x for x in scalars])
        exact: Any = np.sum(on_host, 0, np.float64)
        dtype = scalars[0].dtype
        overflows = jnp.issubdtype(dtype, jnp.integer) and abs(exact) > jnp.iinfo(dtype).max
        return np.asarray(exact, np.int64) if overflows else jnp.asarray(exact, dtype)

    def join(*arrays: jax.Array) -> jax.Array:
        if len({array.shape[1:] for array in arrays}) > 1:
            raise AutoparError(
                f"An array in aux has the shapes {sorted({array.shape for array in arrays})} in "
                "different batches, so they cannot be joined. Pad them alike, or reduce them."
            )
        return jnp.asarray(np.concatenate([np.asarray(unshard(array)) for array in arrays]))

    for each in results[1:]:
        results[0].check_adds_to(each)
    # An integer that every batch agrees on needs no average, which would round it.
    others = jax.device_get([each.integers for each in results])
    agreed = {i for i, x in others[0].items() if all(x == other.get(i) for other in others)}
    with no_ambient_mesh():
        loss, scalars = map_terms(merged, *((each.loss, each.scalars) for each in results))
        arrays = jax.tree.map(join, *(each.arrays for each in results))
        return finish(Results(loss, scalars, arrays, {i: results[0].integers[i] for i in agreed}))
