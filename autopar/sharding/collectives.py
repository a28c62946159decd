"""One step of a reshard as JAX code."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from autopar.sharding.blocks import constrain, cut_to, identity_of, mesh_sizes, on_blocks, pad_to
from autopar.sharding.layout import group_size
from autopar.sharding.routes import Step


def lower_step(x: Any, step: Step, mesh: jax.sharding.Mesh) -> Any:
    """`x` in `step.target`. A change among splits and copies needs only a constraint."""
    if step.source.partial != step.target.partial:
        return _change_partial(x, step, mesh)
    if step.kind in ("all_to_all", "permute"):
        return _exchange(x, step, mesh)
    return constrain(x, step.target, mesh)


def _scatter_pieces(piece: Any, names: tuple[str, ...], dim: int, reduce_type: str) -> Any:
    """Inside `shard_map`: this device's block of `dim`, reduced over the named axes."""
    if reduce_type not in ("max", "min"):
        return jax.lax.psum_scatter(piece, names, scatter_dimension=dim, tiled=True)
    cut = (*piece.shape[:dim], jax.lax.axis_size(names), -1, *piece.shape[dim + 1 :])
    received = jax.lax.all_to_all(piece.reshape(cut), names, dim, dim, tiled=True)
    return _reduce(received, (dim,), reduce_type)


def _exchange(x: Any, step: Step, mesh: jax.sharding.Mesh) -> Any:
    """XLA gathers everything to move blocks of unequal lengths, so they are padded first."""
    sizes, shape = mesh_sizes(mesh), x.shape[len(step.source.partial) :]
    multiples = map(math.lcm, step.source.ways(sizes), step.target.ways(sizes))
    even = tuple(length + -length % multiple for length, multiple in zip(shape, multiples))
    if even != shape:
        padded = constrain(pad_to(x, even), step.source, mesh)
        x = cut_to(constrain(padded, step.target, mesh), shape)
    return constrain(x, step.target, mesh)


@partial(jax.jit, static_argnums=(1, 2))
def _change_partial(x: Any, step: Step, mesh: jax.sharding.Mesh) -> Any:
    if step.kind == "make_partial":
        return constrain(_make_partial(x, step, mesh), step.target, mesh)
    sizes = mesh_sizes(mesh)
    kinds = {axis: kind for axis, kind in step.source.partial if axis in step.axes}
    reduce_type = kinds[step.axes[0]]
    if step.kind == "reduce_scatter" and group_size(step.axes, sizes) > 1 and x.size:
        result = _reduce_scatter(x, step, mesh, reduce_type)
    else:
        stacked = [i for i, (axis, _) in enumerate(step.source.partial) if axis in step.axes]
        # As one dim, or XLA would reduce over each mesh axis in turn, and send more.
        pieces = jax.lax.collapse(jnp.moveaxis(x, stacked, range(len(stacked))), 0, len(stacked))
        result = _reduce(pieces, (0,), reduce_type)
    averaged = group_size([axis for axis, kind in kinds.items() if kind == "avg"], sizes)
    return constrain(result / averaged if averaged > 1 else result, step.target, mesh)


def _reduce(x: Any, dims: tuple[int, ...], reduce_type: str) -> Any:
    if reduce_type not in ("max", "min"):
        return jax.lax.reduce_sum(x, dims)  # jnp.sum would widen what is sent
    reduce = jnp.max if reduce_type == "max" else jnp.min
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize == 1:
        return reduce(x, dims)
    # An all-reduce of floats can drop a NaN. These integers sort as the floats do, and the
    # extreme ones read back as NaN.
    integer = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

    def mirror_negatives(bits: Any) -> Any:
        return jnp.where(bits < 0, bits ^ integer.max, bits)

    ranks = mirror_negatives(jax.lax.bitcast_convert_type(x, integer.dtype))
    ranks = jnp.where(jnp.isnan(x), integer.max if reduce_type == "max" else integer.min, ranks)
    return jax.lax.bitcast_convert_type(mirror_negatives(reduce(ranks, dims)), x.dtype)


def _reduce_scatter(x: Any, step: Step, mesh: jax.sharding.Mesh, reduce_type: str) -> Any:
    """Constraints would give an all-reduce and a slice, at twice the bytes."""
    sizes, shape = mesh_sizes(mesh), x.shape[len(step.source.partial) :]
    names = tuple(mesh.axis_names[axis] for axis in step.axes)
    dim = step.target.state(step.axes[0])
    assert isinstance(dim, int)

    def scatter(piece: Any) -> list[Any]:
        return [_scatter_pieces(piece, names, dim, reduce_type)]

    padded = pad_to(x, step.target.padded_shape(shape, sizes))
    (result,) = on_blocks(scatter, mesh, [padded], [step.source], [step.target])
    return cut_to(result, shape)


def _make_partial(x: Any, step: Step, mesh: jax.sharding.Mesh) -> Any:
    (axis,), sizes = step.axes, mesh_sizes(mesh)
    before, kind = step.source.state(axis), str(step.target.state(axis))
    name, ways, shape = mesh.axis_names[axis], sizes[axis], x.shape[len(step.source.partial) :]
    if isinstance(before, str):
        return x * ways if kind == "avg" else x / ways

    def piece(block: Any) -> list[Any]:
        index, fill = jax.lax.axis_index(name), identity_of(kind, block.dtype)
        if before is None:
            return [jnp.where(index == 0, block, fill) if kind == "sum" else block]
        length = block.shape[before]
        room = jnp.full((*block.shape[:before], length * ways, *block.shape[before + 1 :]), fill)
        block = block * ways if kind == "avg" else block
        return [jax.lax.dynamic_update_slice_in_dim(room, block, index * length, before)]

    padded = pad_to(x, step.source.padded_shape(shape, sizes))
    (result,) = on_blocks(piece, mesh, [padded], [step.source], [step.target])
    return cut_to(result, shape)
