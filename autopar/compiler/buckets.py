"""Running small all-gathers and reduce-scatters together, since each pays a fixed latency.

It is for CPUs. XLA combines all-reduces on every backend, but these two only on accelerators.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from autopar.program.ir import Op, Program, Reshard, Value
from autopar.sharding.blocks import cut_to, mesh_sizes, on_blocks, pad_to
from autopar.sharding.layout import Layout, Sizes, group_size, local_bytes
from autopar.sharding.routes import Step

# Past this, copying a tensor into a bucket costs more than the latency that it saves.
SMALL_BYTES = 2**19
BUCKET_BYTES = 2**22
# A bucket's members are all held at once, so it may take only this share of a memory limit.
_SHARE_OF_LIMIT = 1 / 16


def form_buckets(program: Program, platform: str | None, memory_limit: float = math.inf) -> Program:
    """Merge small collectives of one kind, axes and dtype that do not depend on each other."""
    if platform != "cpu" or program.mesh is None:
        return program
    sizes, capacity = tuple(program.mesh.shape), min(BUCKET_BYTES, _SHARE_OF_LIMIT * memory_limit)

    def rewrite(level: Program) -> Program:
        ops = list(level.body)
        for key in dict.fromkeys(filter(None, (_key(op, sizes) for op in ops))):
            ops = _merge(ops, key, sizes, capacity)
        return level.replace(body=tuple(ops))

    return program.rewrite(rewrite)


@partial(jax.jit, static_argnums=(1, 2))
def run_bucket(arrays: Sequence[Any], steps: Sequence[Step], mesh: jax.sharding.Mesh) -> list[Any]:
    sizes, gathers = mesh_sizes(mesh), steps[0].kind == "all_gather"
    names = tuple(mesh.axis_names[axis] for axis in steps[0].axes)
    ways = group_size(steps[0].axes, sizes)
    shapes = [x.shape[len(step.source.partial) :] for x, step in zip(arrays, steps)]
    splits = [_split_side(step) for step in steps]
    dims: list[Any] = [layout.state(steps[0].axes[0]) for layout in splits]
    blocks = [layout.local_shape(shape, sizes) for layout, shape in zip(splits, shapes)]
    ends = list(itertools.accumulate(map(math.prod, blocks)))[:-1]

    def gather(*parts: Any) -> list[Any]:
        rows = jax.lax.all_gather(jnp.concatenate([part.ravel() for part in parts]), names)
        return [
            jax.lax.collapse(jnp.moveaxis(x.reshape(ways, *block), 0, dim), dim, dim + 2)
            for x, block, dim in zip(jnp.split(rows, ends, 1), blocks, dims)
        ]

    def scatter(*pieces: Any) -> list[Any]:
        rows = [
            jnp.moveaxis(x.reshape(*block[:dim], ways, *block[dim:]), dim, 0).reshape(ways, -1)
            for x, block, dim in zip(pieces, blocks, dims)
        ]
        row = jax.lax.psum_scatter(jnp.concatenate(rows, 1), names, tiled=True)[0]
        return [x.reshape(block) for x, block in zip(jnp.split(row, ends), blocks)]

    padded = [
        pad_to(x, layout.padded_shape(shape, sizes))
        for x, layout, shape in zip(arrays, splits, shapes)
    ]
    sources, targets = [step.source for step in steps], [step.target for step in steps]
    results = on_blocks(gather if gathers else scatter, mesh, padded, sources, targets)
    return list(map(cut_to, results, shapes))


def _key(op: Op, sizes: Sizes) -> Hashable:
    """Return what the members of a bucket share, or None for an op that runs alone."""
    if not isinstance(op, Reshard) or len(op.inputs) > 1 or op.inputs[0].is_on_host:
        return None
    ((value, step),) = op.moves
    if step.kind not in ("all_gather", "reduce_scatter"):
        return None
    split = _split_side(step)
    is_plain = (
        jnp.issubdtype(value.aval.dtype, jnp.number)
        and all(kind == "sum" for _, kind in step.source.partial)
        and group_size(step.axes, sizes) > 1
        # Under a coarser cut, padding would shift the blocks.
        and (split.dividing(value.shape, sizes) == split or step.axes in split.dims)
    )
    is_small = 0 < _whole_bytes(op, sizes) <= SMALL_BYTES
    return (op.name, step.axes, value.aval.dtype, op.role) if is_plain and is_small else None


def _merge(ops: Sequence[Op], key: Hashable, sizes: Sizes, capacity: float) -> list[Op]:
    """Hold each collective back, with all that depends on it, until no more can join it."""
    done: list[Op] = []
    members: list[Reshard] = []
    waiting: list[Op] = []
    late: set[Value] = set()
    room = capacity
    for op in ops:
        # A copy from host memory that went ahead would be held until its reader ran.
        is_fetch = any(value.is_on_host for value in op.inputs)
        must_wait = op.has_effects or is_fetch or not late.isdisjoint(op.inputs)
        if isinstance(op, Reshard) and _key(op, sizes) == key:
            if must_wait or _whole_bytes(op, sizes) > room:
                done += [*_as_one(members), *waiting]
                members, waiting, late, room = [], [], set(), capacity
            members.append(op)
            room -= _whole_bytes(op, sizes)
        elif must_wait:
            waiting.append(op)
        else:
            done.append(op)
            continue
        late.update(op.outputs)
    return [*done, *_as_one(members), *waiting]


def _as_one(members: list[Reshard]) -> list[Op]:
    if len(members) < 2:
        return [*members]
    moves = [move for op in members for move in op.moves]
    bucket = Reshard.of(members[0], moves, [op.outputs[0] for op in members])
    return [bucket.with_params(paths=tuple(op.path for op in members))]


def _split_side(step: Step) -> Layout:
    return step.source if step.kind == "all_gather" else step.target


def _whole_bytes(op: Reshard, sizes: Sizes) -> int:
    (step,) = op.steps
    return local_bytes(op.inputs[0].aval, _split_side(step), sizes) * group_size(step.axes, sizes)
