"""Transitions between placements: their values, and what the compiled program sends."""

import itertools
import random
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap
from autopar import Partial, Replicate, Shard
from autopar.sharding.layout import layout_from_placements
from autopar.sharding.routes import route
from benchmarks.hlo_traffic import traffic
from support.placed import assembled, mesh_of, placed, random_placements

R, P = Replicate(), Partial()
STATES = [R, Shard(0), Shard(1), *map(Partial, ["sum", "avg", "max", "min"])]
X = np.random.default_rng(0).integers(-50, 50, (8, 16)).astype(np.float32)


def planned(mesh, source, target, x=X):
    """The bytes of each kind of collective on the route."""
    ends = [layout_from_placements(placements, mesh, x.ndim) for placements in (source, target)]
    sent = Counter()
    for step in route(*ends, x.shape, tuple(mesh.shape)):
        sent[step.kind] += round(step.sent(x.shape, tuple(mesh.shape)) * x.itemsize)
    return +sent


def check_in_one_program(mesh, transitions, x=X):
    static = ap.to_static(
        lambda xs: [ap.reshard(x, mesh, target) for x, (_, target) in zip(xs, transitions)]
    )
    results = static([placed(x, mesh, source) for source, _ in transitions])
    for result, (source, target) in zip(results, transitions):
        assert layout_from_placements(ap.placements_of(result), mesh, x.ndim) == (
            layout_from_placements(target, mesh, x.ndim)
        )
        np.testing.assert_allclose(assembled(result, mesh), x, 1e-6, 1e-5, True, (source, target))
    (compiled,) = static.executables.values()
    assert traffic(compiled).total() == sum(planned(mesh, *t, x).total() for t in transitions)


def test_every_transition_on_one_mesh_dim(capfd):
    check_in_one_program(mesh_of(4), [([a], [b]) for a, b in itertools.product(STATES, STATES)])
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize("count", [25, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sizes", [(2, 4), (2, 2, 2), (2, 1, 2)], ids=str)
def test_drawn_transitions_on_several_mesh_dims(sizes, count, capfd):
    rng, mesh = random.Random(count), mesh_of(*sizes)
    x = np.arange(512, dtype=np.float32).reshape(8, 8, 8)
    ends = [random_placements(rng, mesh, x) for _ in range(2 * count)]
    check_in_one_program(mesh, list(zip(ends[:count], ends[count:])), x)
    assert "rematerialization" not in capfd.readouterr().err


def test_uneven_transitions_never_gather_everything(capfd):
    rng, mesh = random.Random(0), mesh_of(2, 4)
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    paths = [[random_placements(rng, mesh, x) for _ in range(4)] for _ in range(10)]

    def walk(x, path):
        for placements in path:
            x = 2 * ap.reshard(x, mesh, placements)
        return ap.unshard(x)

    for result in ap.to_static(lambda x: [walk(x + i, p) - 16 * i for i, p in enumerate(paths)])(x):
        np.testing.assert_allclose(result, 16 * x, rtol=1e-6)
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("source", "target", "sent"),
    [
        ([R, R], [Shard(0), Shard(1)], {}),
        ([R, Shard(0)], [R, P], {}),
        ([R, Shard(0)], [R, R], {"all_gather": 384}),
        ([R, Shard(0)], [R, Shard(1)], {"all_to_all": 96}),
        ([Shard(1), Shard(0)], [Shard(1), Shard(1)], {"all_to_all": 48}),
        ([R, P], [R, R], {"all_reduce": 768}),
        ([R, P], [R, Shard(1)], {"reduce_scatter": 384}),
        ([R, P], [Shard(0), R], {"all_reduce": 384}),  # slices before it reduces
        ([Shard(0), R], [R, Shard(1)], {"all_gather": 64}),  # and before it gathers
        ([Shard(0), Shard(0)], [Shard(0, shard_order=1), Shard(0, shard_order=0)], {"permute": 64}),
    ],
    ids=str,
)
def test_the_cheapest_route(source, target, sent):
    mesh = mesh_of(2, 4)
    static = ap.to_static(lambda x: ap.reshard(x, mesh, target))
    x = placed(X, mesh, source)
    for result in (static(x), ap.reshard(x, mesh, target)):
        assert ap.placements_of(result) == target
        np.testing.assert_array_equal(assembled(result, mesh), X)
    (compiled,) = static.executables.values()
    assert traffic(compiled) == sent == planned(mesh, source, target)


def test_under_plain_jit_a_split_moves_without_a_whole_copy(capfd):
    mesh = mesh_of(2, 4)
    x = ap.shard_tensor(X, mesh, [Shard(0), R])
    compiled = jax.jit(lambda x: ap.reshard(x, mesh, [R, Shard(1)])).lower(x).compile()
    assert ap.placements_of(compiled(x)) == [R, Shard(1)]
    assert traffic(compiled) == {"all_gather": 64}
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("target", [R, Shard(0)], ids=str)
@pytest.mark.parametrize("kind", ["max", "min"])
def test_a_nan_on_any_rank_survives(kind, target, dtype):
    mesh = mesh_of(4)
    pieces = np.random.default_rng(0).normal(size=(4, 8))
    pieces[range(4), range(4)] = np.nan, -np.nan, np.nan, -np.nan
    pieces[:, 4], pieces[1, 5], pieces[2, 5] = -np.inf, np.inf, -np.inf
    result = ap.reshard(ap.from_local(pieces.astype(dtype), mesh, [Partial(kind)]), mesh, [target])
    expected = getattr(np, kind)(pieces, 0).astype(dtype)
    np.testing.assert_array_equal(np.float32(result), np.float32(expected))


@pytest.mark.parametrize(
    "x",
    [
        np.float32(3),
        np.zeros((0, 4), np.float32),
        np.arange(8, dtype=np.int8),
        np.arange(8).astype(jnp.bfloat16),
        np.arange(8, dtype=np.complex64) * 1j,
        np.arange(8) % 3 == 0,
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_odd_shapes_and_dtypes(x):
    mesh, partial = mesh_of(2, 2), Partial("max" if x.dtype == bool else "sum")
    first, last = (Shard(0), Shard(-1)) if x.ndim else (R, R)
    y = x
    for placements in ([first, R], [partial, partial], [last, first], [first, partial], [R, last]):
        y = ap.reshard(y, mesh, placements)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
    np.testing.assert_array_equal(y, x)


def test_keys():
    mesh, keys = mesh_of(2, 2), jax.random.split(jax.random.key(0), (4, 2))
    moved = ap.reshard(ap.shard_tensor(keys, mesh, [Shard(0), R]), mesh, [Shard(1), Shard(0)])
    assert ap.local_value(moved, 3).shape == (2, 1)
    np.testing.assert_array_equal(jax.random.key_data(ap.unshard(moved)), jax.random.key_data(keys))


@pytest.mark.parametrize("ids", [[[4, 5], [6, 7]], [[3, 2], [1, 0]], [[1, 2, 5, 7]]], ids=str)
def test_to_another_mesh(ids):
    mesh, other = mesh_of(2, 2), ap.ProcessMesh(ids, ["x", "y"])
    for source, target in [([Shard(0), P], [R, Shard(1)]), ([R, Shard(1)], [Shard(0), P])]:
        moved = ap.reshard(placed(X, mesh, source), other, target)
        assert ap.placements_of(moved) == target
        np.testing.assert_array_equal(assembled(moved, other), X)


def test_many_reshards_that_nobody_awaits():
    mesh = mesh_of(8)
    x = ap.shard_tensor(X, mesh, [Shard(0)])
    for turn in range(100):
        x = ap.reshard(x, mesh, [Shard(turn % 2)])
    np.testing.assert_array_equal(x, X)
