"""Meshes, placements and placed tensors for tests, worked out in NumPy."""

import math

import numpy as np

import autopar as ap

REDUCERS = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}


def mesh_of(*sizes):
    return ap.ProcessMesh(np.arange(math.prod(sizes)).reshape(sizes), list("abc")[: len(sizes)])


def random_placements(rng, mesh, x, *, divide=False, partial=True):
    kinds = ["sum", "sum", "sum", "avg", "max", "min"] if partial and x.dtype.kind == "f" else []
    left, placements = list(x.shape), []
    orders = rng.sample(range(mesh.ndim), mesh.ndim)
    for size, order in zip(mesh.shape, orders):
        dims = [dim for dim, length in enumerate(left) if not divide or length % size == 0]
        roll = rng.random()
        if roll < 0.6 and dims:
            dim = rng.choice(dims)
            left[dim] //= size
            placements.append(ap.Shard(dim, shard_order=order))
        elif roll > 0.8 and kinds:
            placements.append(ap.Partial(rng.choice(kinds)))
        else:
            placements.append(ap.Replicate())
    return placements


def pieces(x, mesh, placements):
    """What each rank holds. The pieces of a partial tensor all differ from the whole."""
    rng, grid = np.random.default_rng(0), np.asarray(x)
    # Reductions run in mesh order, so the last is undone first.
    for size, placement in reversed(list(zip(mesh.shape, placements))):
        grid = _spread(grid, size, getattr(placement, "reduce_type", None), rng)
    # Noise must not make copies differ.
    for axis, placement in enumerate(placements):
        if not isinstance(placement, ap.Partial):
            grid = grid.take([0] * mesh.shape[axis], axis)
    return [grid[at][block(x.shape, mesh, placements, at)] for at in np.ndindex(*mesh.shape)]


def _spread(whole, count, kind, rng):
    noise = rng.integers(1, 4, (count, *whole.shape)).astype(whole.dtype)
    is_chosen = np.equal.outer(np.arange(count), rng.integers(count, size=whole.shape))
    if kind in ("max", "min"):
        return np.where(is_chosen, whole, whole + (noise if kind == "min" else -noise))
    if kind is None:
        return np.stack([whole] * count)
    noise -= is_chosen * noise.sum(0, dtype=whole.dtype)
    return noise + (whole if kind == "avg" else is_chosen * whole)


def block(shape, mesh, placements, at):
    """The slices that the device at these mesh coordinates holds."""
    starts, lengths = [0] * len(shape), list(shape)
    shards = [(axis, p) for axis, p in enumerate(placements) if isinstance(p, ap.Shard)]
    for axis, shard in sorted(shards, key=lambda item: item[1].shard_order or 0):
        lengths[shard.dim] //= mesh.shape[axis]
        starts[shard.dim] += at[axis] * lengths[shard.dim]
    return tuple(slice(start, start + length) for start, length in zip(starts, lengths))


def placed(x, mesh, placements):
    return ap.from_local(pieces(x, mesh, placements), mesh, placements)


def assembled(x, mesh):
    """The value that the ranks' pieces stand for, by the tensor's own placements."""
    placements = ap.placements_of(x)
    grid = np.zeros((*mesh.shape, *x.shape), x.dtype)
    for rank, at in zip(mesh.process_ids, np.ndindex(*mesh.shape)):
        grid[(*at, *block(x.shape, mesh, placements, at))] = ap.local_value(x, rank)
    for axis, placement in enumerate(placements):
        if isinstance(placement, ap.Shard):
            grid = grid.sum(axis, keepdims=True, dtype=x.dtype)
    for placement in placements:
        if isinstance(placement, ap.Partial):
            grid = REDUCERS[placement.reduce_type](grid, 0)
        else:
            np.testing.assert_array_equal(grid, np.stack([grid[0]] * len(grid)), "copies differ")
            grid = grid[0]
    return grid
