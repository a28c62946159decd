"""The collectives as XLA programs on a mesh of one device per rank."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autopar import _compat

REDUCE_OPS = ("sum", "avg", "max", "min", "prod")
_AXIS = "ranks"


@dataclass(frozen=True)
class Collective:
    kind: str
    op: str = "sum"
    root: int = 0  # the source's place on the mesh


def run(
    collective: Collective, devices: tuple[jax.Device, ...], blocks: list[jax.Array]
) -> dict[jax.Device, jax.Array]:
    """Runs on the blocks that this process holds, and returns the result on each one's device.

    Blocks have at least one dim, and they are seen as one array joined along dim 0.
    """
    rows, *rest = blocks[0].shape
    shape = (rows * len(devices), *rest)
    dtype = blocks[0].dtype
    with jax.enable_x64(dtype.itemsize >= 8):
        if not blocks[0].size:  # XLA refuses to gather or cut nothing
            if collective.kind in ("all_reduce", "reduce_scatter"):
                _, dtype = _widen(blocks[0], collective.op)
            return {block.device: block.astype(dtype) for block in blocks}
        sharding, program = _compile(collective, devices, shape, dtype)
        whole = jax.make_array_from_single_device_arrays(shape, sharding, blocks)
        result = program(whole).block_until_ready()
        return {shard.device: shard.data for shard in result.addressable_shards}


@functools.lru_cache(maxsize=1024)
def _compile(
    collective: Collective, devices: tuple[jax.Device, ...], shape: tuple[int, ...], dtype: np.dtype
) -> tuple[NamedSharding, jax.stages.Compiled]:
    spec = PartitionSpec(_AXIS)
    sharding = NamedSharding(Mesh(np.array(devices), (_AXIS,)), spec)

    def body(x: jax.Array) -> jax.Array:
        if collective.kind == "all_reduce":
            return _all_reduce(x, collective.op, len(devices) == 2 and devices[0].platform == "cpu")
        if collective.kind == "reduce_scatter":
            return _reduce_scatter(x, collective.op)
        return _move(x, collective)

    mapped = jax.shard_map(body, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    with _compat.no_source_locations(), jax.numpy_dtype_promotion("standard"):
        argument = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        return sharding, jax.jit(mapped, out_shardings=sharding).lower(argument).compile()


def _move(x: jax.Array, collective: Collective) -> jax.Array:
    """Moves values as unsigned integers, which keeps every bit of NaNs, -0.0 and subnormals."""
    dtype = x.dtype
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        x = x.view(f"uint{8 * dtype.itemsize}")
    root = collective.root
    match collective.kind:
        case "broadcast":
            x = lax.psum(jnp.where(lax.axis_index(_AXIS) == root, x, jnp.zeros_like(x)), _AXIS)
        case "all_gather":
            x = lax.all_gather(x, _AXIS, tiled=True)
        case "all_to_all":
            x = lax.all_to_all(x, _AXIS, 0, 0, tiled=True)
        case "scatter":
            x = _own_blocks(x)[root]
        case "send":
            x = lax.ppermute(x, _AXIS, [(root, 1 - root)])
    return x.view(dtype)


def _all_reduce(x: jax.Array, op: str, cpu_pair: bool) -> jax.Array:
    wide, dtype = _widen(x, op)
    if op in ("sum", "avg") and cpu_pair:
        # A swap sends the same bytes as Gloo's ring, and copies them less often.
        total = wide + lax.ppermute(wide, _AXIS, [(0, 1), (1, 0)])
    elif op in ("sum", "avg"):
        total = lax.psum(wide, _AXIS)
    elif op == "prod":
        total = lax.all_gather(wide, _AXIS).prod(0, dtype=wide.dtype)
    else:
        total = (lax.pmax if op == "max" else lax.pmin)(wide, _AXIS)
        if jnp.issubdtype(dtype, jnp.floating):  # pmax and pmin can drop a NaN
            total = jnp.where(lax.pmax(jnp.isnan(x).astype(jnp.uint8), _AXIS) > 0, jnp.nan, total)
    return _finish(total, op, dtype)


def _reduce_scatter(x: jax.Array, op: str) -> jax.Array:
    wide, dtype = _widen(x, op)
    if op in ("sum", "avg"):
        total = lax.psum_scatter(wide, _AXIS, tiled=True)
    else:
        combine = {"max": jnp.maximum, "min": jnp.minimum, "prod": jnp.multiply}[op]
        total = functools.reduce(combine, list(_own_blocks(wide)))
    return _finish(total, op, dtype)


def _own_blocks(x: jax.Array) -> jax.Array:
    """This rank's block of dim 0 from every rank, stacked."""
    ranks = lax.axis_size(_AXIS)
    return lax.all_to_all(x.reshape(ranks, x.shape[0] // ranks, *x.shape[1:]), _AXIS, 0, 0)


def _widen(x: jax.Array, op: str) -> tuple[jax.Array, np.dtype]:
    """`x` in the dtype to reduce in, and the dtype of the result."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return (x.astype(jnp.float32) if x.dtype.itemsize < 4 else x), x.dtype
    if op == "avg":
        x = x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)
    elif x.dtype == jnp.bool_:
        if op != "sum":
            return x.astype(jnp.uint8), x.dtype
        x = x.astype(jnp.int32)
    return x, x.dtype


def _finish(total: jax.Array, op: str, dtype: np.dtype) -> jax.Array:
    return (total / lax.axis_size(_AXIS) if op == "avg" else total).astype(dtype)
