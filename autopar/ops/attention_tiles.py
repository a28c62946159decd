"""Attention of one chunk of queries to one chunk of keys, a tile of keys at a time.

No array is larger than a chunk times a tile, so memory is linear in the length. Queries are
[batch, kv_heads, group, length, dim], and keys and values [batch, kv_heads, length, dim].
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_TILE = 128

# From the offsets of a tile's keys in their chunk, to which queries see which of them.
Visible = Callable[[jax.Array], jax.Array]


class Softmax(NamedTuple):
    """For each query, over the keys so far: its top score, and sums of exp(score - peak)."""

    peak: jax.Array
    total: jax.Array
    weighted: jax.Array  # of the values


class Queries(NamedTuple):
    """What the backward pass knows of each query."""

    q: jax.Array
    cotangent: jax.Array
    logsumexp: jax.Array
    delta: jax.Array  # the product of its output and that output's cotangent


def tile_length(length: int) -> int:
    """Tiles are equal, so a chunk is padded to a multiple of this."""
    return -(-length // -(-length // MAX_TILE))


def wide_type(dtype: Any) -> Any:
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def empty_softmax(q: jax.Array, v: jax.Array) -> Softmax:
    rows, wide = q.shape[:-1], wide_type(q.dtype)
    # Finite, so that a query which has seen no key yet makes no NaN.
    peak = jnp.full(rows, jnp.finfo(wide).min, wide)
    return Softmax(peak, jnp.zeros(rows, wide), jnp.zeros((*rows, v.shape[-1]), wide))


def attend(q: jax.Array, kv: Any, visible: Visible, state: Softmax) -> Softmax:
    def step(read: Any, scores: jax.Array, start: Any, state: Softmax) -> Softmax:
        v = read(kv[1])
        peak = jnp.maximum(state.peak, scores.max(-1))
        fade, weights = jnp.exp(state.peak - peak), jnp.exp(scores - peak[..., None])
        weighted = state.weighted * fade[..., None] + _product("bhgqk,bhkd->bhgqd", weights, v)
        return Softmax(peak, state.total * fade + weights.sum(-1), weighted)

    return _over_tiles(step, q, kv[0], visible, state)


def attend_backward(queries: Queries, kv: Any, visible: Visible, dq: Any, dkv: Any) -> Any:
    """Add this pair of chunks' share to the gradients."""
    q, cotangent, logsumexp, delta = queries

    def step(read: Any, scores: jax.Array, start: Any, grads: Any) -> Any:
        (dq, dkv), (k, v) = grads, map(read, kv)
        weights = jnp.exp(scores - logsumexp[..., None])
        dweights = _product("bhgqd,bhkd->bhgqk", cotangent, v)
        dscores = weights * (dweights - delta[..., None]) * q.shape[-1] ** -0.5
        shares = (
            _product("bhgqk,bhgqd->bhkd", dscores, q),
            _product("bhgqk,bhgqd->bhkd", weights, cotangent),
        )
        dkv = tuple(
            lax.dynamic_update_slice_in_dim(grad, read(grad) + share, start, 2)
            for grad, share in zip(dkv, shares)
        )
        return dq + _product("bhgqk,bhkd->bhgqd", dscores, k), dkv

    return _over_tiles(step, q, kv[0], visible, (dq, dkv))


def _over_tiles(step: Any, q: jax.Array, k: jax.Array, visible: Visible, carry: Any) -> Any:
    tile = tile_length(k.shape[2])

    def body(index: Any, carry: Any) -> Any:
        start = index * tile
        read = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=tile, axis=2)
        scores = _product("bhgqd,bhkd->bhgqk", q, read(k)) * q.shape[-1] ** -0.5
        is_seen = jnp.broadcast_to(visible(start + jnp.arange(tile)), scores.shape)
        return step(read, jnp.where(is_seen, scores, -jnp.inf), start, carry)

    return lax.fori_loop(0, k.shape[2] // tile, body, carry)


def _product(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiplied in the dtype of `y`, which is an input's, and summed in a wide one."""
    return jnp.einsum(spec, x.astype(y.dtype), y, preferred_element_type=wide_type(y.dtype))
