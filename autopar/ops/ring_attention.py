"""Attention over a sequence that is split, as two ops: itself and its gradient."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from autopar._compat import lowering_device_count
from autopar.errors import AutoparError
from autopar.ops.attention_tiles import wide_type
from autopar.ops.ring import GROUP, SEQ, Ring
from autopar.rules.factors import Blocks, Dim, Exchange, Factor, Rule, Signature, declare
from autopar.rules.registry import PRIMITIVES, rule
from autopar.sharding.blocks import cut_to, pad_to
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
    return jax.lax.with_sharding_constraint(attention(q, k, v, causal, (mesh, axis)), split)


def attention(q: Any, k: Any, v: Any, causal: bool, ring: Any = None) -> jax.Array:
    """The op alone. `ring` is the mesh and axis to run it on, unless the engine places it."""
    dtype = jnp.result_type(q, k, v)
    return _attention(q.astype(dtype), k.astype(dtype), v.astype(dtype), causal, ring)


def _forward(q: Any, k: Any, v: Any, causal: bool, ring: Any) -> tuple[Any, Any]:
    out, logsumexp = forward_p.bind(
        q, k, v, causal=causal, ring=ring, preferred_element_type=q.dtype
    )
    return out, (q, k, v, out, logsumexp)


def _backward(causal: bool, ring: Any, saved: Any, cotangent: Any) -> tuple[Any, ...]:
    q, k, v, out, logsumexp = saved
    delta = (out.astype(logsumexp.dtype) * cotangent.astype(logsumexp.dtype)).sum(-1)
    # Mixed precision may narrow the multiplicands, but not the two statistics after them.
    params = {"causal": causal, "ring": ring, "preferred_element_type": q.dtype, "multiplicands": 4}
    return tuple(backward_p.bind(q, k, v, cotangent, logsumexp, delta, **params))


_attention = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(3, 4))
_attention.defvjp(_forward, _backward)


def _result_types(*avals: Any, preferred_element_type: Any, **params: Any) -> list[Any]:
    q, _, v, *rest = avals
    if rest:
        return [jax.core.ShapedArray(x.shape, preferred_element_type) for x in avals[:3]]
    out = jax.core.ShapedArray((*q.shape[:3], v.shape[3]), preferred_element_type)
    return [out, jax.core.ShapedArray(q.shape[:3], wide_type(q.dtype))]


def _on_blocks(op: Signature, blocks: Blocks, *args: Any) -> list[Any]:
    ring = Ring(blocks, op.params["causal"], op.inputs[1].shape[1], op.outputs[0].dtype)
    return ring.forward(*args) if len(args) == 3 else ring.backward(*args)


@rule("ring_attention", "ring_attention_grad")
def _declaration(op: Signature) -> Rule:
    q, k, v, *rest = op.inputs
    seq = SEQ if min(q.shape[1], k.shape[1]) > 1 else None
    by_query: list[Dim] = ["batch", seq, ("kv", GROUP), None]
    by_key: list[Dim] = ["batch", seq, "kv", None]
    inputs = [by_query, by_key, by_key, *(by_query[: aval.ndim] for aval in rest)]
    pairs = math.prod(q.shape[:3]) * k.shape[1] // (2 if op.params["causal"] else 1)
    # The gradient computes the scores again, and has two products for each of the forward pass.
    width = 3 * q.shape[3] + 2 * v.shape[3] if rest else q.shape[3] + v.shape[3]
    # All are manual: XLA cannot partition the op, as its own lowering names a mesh dim.
    factors = {
        "batch": Factor(q.shape[0], manual=True),
        SEQ: Factor(min(q.shape[1], k.shape[1]), manual=True),
        "kv": Factor(k.shape[2], even=True, manual=True),
        GROUP: Factor(q.shape[2] // k.shape[2], even=True, manual=True),
    }
    return declare(
        op,
        inputs,
        inputs[:3] if rest else [by_query, by_query[:3]],
        factors=factors,
        flops=2 * pairs * width,
        local=partial(_on_blocks, op),
        exchanges=partial(_exchanges, op),
    )


def _exchanges(op: Signature, blocks: Blocks) -> list[Exchange]:
    ring = Ring(blocks, op.params["causal"], op.inputs[1].shape[1], op.outputs[0].dtype)
    is_grad = len(op.inputs) > 3

    def held(aval: Any, by_key: bool, dtype: Any = None) -> int:
        batch, length, heads, *rest = aval.shape
        rows = ring.chunks * ring.chunk_length(-(-length // ring.ways))
        heads //= blocks.ways("kv") * (1 if by_key else blocks.ways(GROUP))
        size = math.prod([-(-batch // blocks.ways("batch")), rows, heads, *rest])
        return size * jnp.dtype(dtype or aval.dtype).itemsize

    kv = op.inputs[1:3]
    sums = [held(aval, True, wide_type(aval.dtype)) for aval in kv]
    sent = []
    if ring.ways > 1:
        for index, aval in enumerate(kv, start=1):
            # XLA unrolls a loop of one trip, and then the two passes share what it sends.
            part = (index, ("turn", ring.causal)) if ring.ways == 2 else None
            sent.append(Exchange("permute", SEQ, (ring.ways - 1) * held(aval, True), part))
            if is_grad:
                sent.append(Exchange("permute", SEQ, ring.ways * sums[index - 1]))
    if ring.ways > 1 and ring.causal:
        for index, aval in enumerate(op.inputs):
            sent.append(Exchange("permute", SEQ, held(aval, index in (1, 2)), (index, "chunks")))
        back = sum(held(aval, is_grad and index > 0) for index, aval in enumerate(op.outputs))
        sent.append(Exchange("permute", SEQ, back))
    if is_grad and (ways := blocks.ways(GROUP)) > 1:
        sent.append(Exchange("all_reduce", GROUP, 2 * sum(sums) * (ways - 1) // ways))
    return sent


def _outside_engine(params: Mapping[str, Any], devices: int, *args: Any) -> list[Any]:
    """Under plain jit only the ring's own mesh dim is known, and XLA places the others."""
    op = Signature(args, tuple(_result_types(*args, **params)), params)
    if params["ring"] is None or devices == 1:
        return _on_blocks(op, Blocks({}, (), ()), *args)
    mesh, axis = params["ring"]
    name, ways = mesh.dim_names[axis], mesh.shape[axis]
    run = jax.shard_map(
        partial(_on_blocks, op, Blocks({SEQ: (0,)}, (ways,), (name,))),
        mesh=mesh.jax_mesh,
        in_specs=PartitionSpec(None, name),
        out_specs=PartitionSpec(None, name),
        axis_names={name},
        check_vma=False,
    )
    padded = [pad_to(x, (x.shape[1] + -x.shape[1] % ways, *x.shape[2:])) for x in args]
    return [cut_to(x, aval.shape) for x, aval in zip(run(*padded), op.outputs)]


def _define(name: str) -> Primitive:
    primitive = PRIMITIVES[name] = Primitive(name)
    primitive.multiple_results = True

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        run = partial(_outside_engine, params, lowering_device_count(ctx))
        return mlir.lower_fun(run)(ctx, *args)

    def batch(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
        stacks = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims)]
        results = primitive.bind(*(jax.lax.collapse(x, 0, 2) for x in stacks), **params)
        return [x.reshape(size, -1, *x.shape[1:]) for x in results], [0] * len(results)

    primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return primitive


forward_p, backward_p = _define("ring_attention"), _define("ring_attention_grad")
