"""Attention over a sequence that is split, for a model to call by itself."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.ops.attention import chain
from autopar.ops.attention.op import attention
from autopar.ops.attention.tiles import wide_type
from autopar.sharding.cpu_ordering import keep_collectives_in_order
from autopar.sharding.dispatch import no_ambient_mesh, throttle
from autopar.sharding.layout import Layout
from autopar.sharding.mesh import MeshLike, ProcessMesh, as_mesh, axis_of
from autopar.sharding.tensors import locate, move


def ring_attention(
    q: Any, k: Any, v: Any, *, mesh: MeshLike, mesh_dim: str = "cp", causal: bool = False
) -> jax.Array:
    """softmax(q k / sqrt(head_dim)) v over [batch, seq, heads, head_dim], split on the sequence.

    k and v may have fewer heads than q, each serving a run of its heads. Tokens go in and come out
    in their usual order. Splits of the batch and the heads on other mesh dims are kept.

    >>> x = np.ones((1, 8, 2, 4))
    >>> out = ring_attention(x, x, x, mesh=ProcessMesh([0, 1], ["cp"]), causal=True)
    >>> ap.placements_of(out)
    [Shard(1)]
    """
    mesh = as_mesh(mesh)
    axis = axis_of(mesh, mesh_dim)
    check_operands(q, k, v, causal, "ring_attention")
    attend = partial(_split_attention, mesh=mesh, axis=axis, causal=bool(causal))
    if any(isinstance(x, jax.core.Tracer) for x in (q, k, v)):
        if jax.default_backend() == "cpu":
            keep_collectives_in_order()
        typed = jax.typeof(q).sharding
        if typed.mesh.explicit_axes:  # as from jax.make_mesh; constraints need Auto axes
            with jax.sharding.use_abstract_mesh(typed.mesh):
                return jax.sharding.auto_axes(attend, out_sharding=typed.spec)(q, k, v)
        return attend(q, k, v)
    with no_ambient_mesh():
        out = attend(*(_on_mesh(x, mesh, axis) for x in (q, k, v)))
    throttle(out)
    return out


def check_operands(q: Any, k: Any, v: Any, causal: bool, name: str) -> None:
    shapes = [list(jnp.shape(x)) for x in (q, k, v)]
    if any(len(shape) != 4 or 0 in shape for shape in shapes):
        problem = "Each must be [batch, seq, heads, head_dim]"
    elif not all(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in (q, k, v)):
        problem = "They must be floats"
    elif k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "k must have the batch and head_dim of q, and the batch, seq and heads of v"
    elif q.shape[2] % k.shape[2]:
        problem = "The heads of q, on dim 2, must be a multiple of those of k"
    elif causal and q.shape[1] != k.shape[1]:
        problem = "Causal attention needs as many queries as keys, on dim 1"
    else:
        return
    raise AutoparError(f"{name} got q, k and v of shapes {shapes}. {problem}.")


def _on_mesh(x: Any, mesh: ProcessMesh, axis: int) -> jax.Array:
    here, layout = locate(x) or (None, None)
    layout = layout if layout is not None and here == mesh else Layout.replicated(4)
    return move(x, mesh, layout.with_state(axis, 1).dividing(x.shape, tuple(mesh.shape)))


@partial(jax.jit, static_argnames=("mesh", "axis", "causal"))
def _split_attention(q: Any, k: Any, v: Any, mesh: ProcessMesh, axis: int, causal: bool) -> Any:
    # Naming the devices makes plain jit use them, even for NumPy operands. A dry run has none.
    exists = max(mesh.process_ids) < jax.device_count()
    outline = AbstractMesh(tuple(mesh.shape), tuple(mesh.dim_names), (AxisType.Auto,) * mesh.ndim)
    devices = mesh.jax_mesh if exists else outline
    free = PartitionSpec.UNCONSTRAINED
    split = NamedSharding(devices, PartitionSpec(free, mesh.dim_names[axis], free, free))
    q, k, v = jax.lax.with_sharding_constraint((q, k, v), split)
    return jax.lax.with_sharding_constraint(plain_attention(q, k, v, causal, (mesh, axis)), split)


def plain_attention(q: Any, k: Any, v: Any, causal: bool, ring: Any = None) -> jax.Array:
    """Return the attention op, with the usual scale and at most a causal mask."""
    wide = wide_type(jnp.result_type(q, k, v))
    scale = chain.literal(q.shape[-1] ** -0.5, wide)
    scores, positions = (
        chain.Node("mul", (chain.SCORES, scale), (("out_dtype", None),), lax.mul_p),
        [],
    )
    if causal:
        is_seen = chain.in_band(chain.CAUSAL, chain.operand(0), chain.operand(1))
        scores = chain.select(is_seen, chain.literal(-np.inf, wide), scores)
        tokens = jnp.arange(q.shape[1], dtype=jnp.int32)
        positions = [tokens.reshape(1, 1, -1, 1), tokens.reshape(1, 1, 1, -1)]
    return attention((q, k, v), chain.Chain(scores), positions, ring=ring)
