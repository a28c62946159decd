"""A repair for reduce-scatters between CPU processes.

Gloo's own can overwrite a large block while it is being sent, in silence (jax-ml/jax#40830). An
all-to-all sends the same bytes. The repair is in the lowering, since a model's own `shard_map`
has reduce-scatters too, if only as the gradients of its all-gathers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from autopar._compat import lower_untyped, reduce_scatter_primitives, wrap_lowering


def repair_reduce_scatters() -> None:
    """Repair them for the rest of the process, if it is one of several."""
    if jax.distributed.is_initialized():
        _wrap_once()


@functools.cache
def _wrap_once() -> None:
    for primitive, reduce in reduce_scatter_primitives().items():
        wrap_lowering(primitive, functools.partial(_lower, reduce))


def _lower(
    reduce: Callable[..., Any], stock: Callable[..., Any], ctx: Any, x: Any, **params: Any
) -> Any:
    if tuple(ctx.module_context.platforms) != ("cpu",) or not ctx.avals_in[0].size:
        return stock(ctx, x, **params)
    dim, groups = params["scatter_dimension"], params.get("axis_index_groups")

    def by_all_to_all(piece: Any) -> Any:
        blocks = piece.reshape(*piece.shape[:dim], params["axis_size"], -1, *piece.shape[dim + 1 :])
        received = lax.all_to_all(
            blocks, params["axis_name"], dim, dim, axis_index_groups=groups, tiled=True
        )
        return reduce(received, (dim,)).reshape(ctx.avals_out[0].shape)

    return lower_untyped(by_all_to_all, ctx, x)
