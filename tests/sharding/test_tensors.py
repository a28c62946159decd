"""Placing tensors by hand: eagerly, and under jit, grad and vmap."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import autopar as ap
from autopar import Partial, Replicate, Shard
from benchmarks.hlo_traffic import traffic
from support.placed import assembled, mesh_of, pieces, placed

R, P = Replicate(), Partial()
MESH = mesh_of(2, 2)
X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(8, 6)).astype(np.float32)
TRANSFORMS = {"eager": lambda fn: fn, "jit": jax.jit, "to_static": ap.to_static}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def close(got, expected):
    np.testing.assert_allclose(ap.unshard(got), expected, rtol=1e-5, atol=1e-5)


def test_each_rank_holds_its_block():
    mesh = ap.ProcessMesh([[5, 2], [7, 0]])
    x = ap.shard_tensor(X.tolist(), mesh, [Shard(1), Shard(0)])
    assert isinstance(x, jax.Array)
    assert x.dtype == np.float32
    np.testing.assert_array_equal(ap.local_value(x, rank=2), X[2:, :4])
    np.testing.assert_array_equal(ap.local_value(x, rank=7), X[:2, 4:])
    whole = ap.unshard(x)
    assert ap.placements_of(whole) == [R, R]
    np.testing.assert_array_equal(ap.local_value(whole, rank=5), X)


def test_changing_the_source_does_not_change_the_tensor():
    source = np.zeros((64, 1024), np.float32)
    tensors = [
        ap.shard_tensor(source, MESH, [Shard(0), R]),
        ap.from_local([source], mesh_of(1), [R]),
    ]
    source += 1
    assert not any(np.any(x) for x in tensors)


@each_transform
@pytest.mark.parametrize(
    "placements", [[Shard(1), R], [P, Shard(0)], [Partial("max"), Partial("avg")]], ids=str
)
def test_from_local(placements, transform):
    held = pieces(X, MESH, placements)
    x = transform(lambda held: ap.from_local(held, MESH, placements))(held)
    close(x, X)
    if transform is not jax.jit:
        assert ap.placements_of(x) == placements


def test_from_local_is_differentiable():
    held = list(X)
    gradients = jax.grad(lambda xs: ap.from_local(xs, MESH, [P, Shard(0)]) @ jnp.arange(16.0))(held)
    close(jnp.stack(gradients), np.tile(np.arange(16).reshape(2, 8), (2, 1)))


@pytest.mark.parametrize(
    "use",
    [
        lambda p: p + 1,
        lambda p: X * p,
        lambda p: jnp.asarray(X) - p,
        lambda p: p == 0,
        lambda p: p[0],
        lambda p: p.sum(),
        np.asarray,
        jnp.tanh,
        jnp.sum,
        jax.jit(lambda p: p),
    ],
)
def test_a_partial_array_is_not_mistaken_for_its_value(use):
    with pytest.raises(ap.AutoparError, match="Reduce it first"):
        use(placed(X, MESH, [P, R]))


def moved_about(x):
    x = ap.reshard(jnp.sin(ap.shard_tensor(x, MESH, [Shard(0), R])), MESH, [P, Shard(1)])
    return ap.reshard(x, MESH, [Shard(1), Shard(0)])


@each_transform
def test_reshard_under_grad_and_vmap(transform):
    y = transform(moved_about)(X)
    assert ap.placements_of(y) == [Shard(1), Shard(0)]
    close(y, np.sin(X))
    gradient = transform(jax.grad(lambda x: (ap.unshard(moved_about(x)) * X).sum()))(X)
    assert ap.placements_of(gradient)[0] == Shard(0)
    close(gradient, np.cos(X) * X)
    mapped = transform(jax.vmap(moved_about, in_axes=1))(np.stack([X, -X, X], 1))
    assert ap.placements_of(mapped) == [Shard(2), Shard(1)]
    close(mapped, np.sin([X, -X, X]))


@each_transform
def test_unshard(transform):
    y = transform(lambda x: ap.unshard(2 * x))(ap.shard_tensor(X, MESH, [Shard(0), Shard(1)]))
    assert ap.placements_of(y) == [R, R]
    close(y, 2 * X)


@pytest.mark.parametrize("transform", [jax.jit, ap.to_static])
def test_constants_are_placed_too(transform):
    partial = placed(X, MESH, [P, R])

    def fn():
        total = (
            ap.add_n([partial, partial]) + ap.unshard(partial) + ap.reshard(partial, MESH, [R, R])
        )
        return ap.shard_tensor(X, MESH, [R, Shard(1)]), total

    x, total = transform(fn)()
    assert ap.placements_of(x) == [R, Shard(1)]
    close(total, 4 * X)


@each_transform
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_ambient_jax_mesh_does_no_harm(axis_type, transform):
    ambient = jax.make_mesh((4, 2), ("x", "y"), (axis_type,) * 2)
    x = jax.device_put(X, NamedSharding(ambient, PartitionSpec("x")))
    mesh = mesh_of(2, 4)

    def fn(x):
        return ap.reshard(ap.reshard(x, mesh, [P, Shard(0)]), mesh, [Shard(1), R])

    is_ours = transform is not jax.jit  # a user's own jit answers to the ambient mesh
    with jax.set_mesh(ambient) if is_ours else nullcontext():
        y = transform(fn)(ap.shard_tensor(x, mesh, [R, Shard(1)]))
        assert ap.placements_of(y) == [Shard(1), R]
        np.testing.assert_array_equal(ap.local_value(y, 7), X[:, 4:])


def test_inference_runs_under_jit_and_an_ambient_mesh():
    @jax.jit
    def fn(x):
        _, (spec,) = ap.infer_forward(jnp.transpose, ap.DistTensorSpec(x.shape, MESH, [0, -1]))
        return x * spec.dims_mapping.index(0)

    with jax.set_mesh(MESH.jax_mesh):
        close(fn(X), X)


def row_parallel(x, w):
    return ap.local_map(jnp.matmul, [Shard(0), P], [[Shard(0), Shard(1)], [R, Shard(0)]], MESH)(
        x, w
    )


@each_transform
def test_local_map(transform):
    y = transform(row_parallel)(X, W)
    close(y, X @ W)
    assert ap.placements_of(y) == [Shard(0), R if transform is jax.jit else P]
    loss = lambda fn: lambda x, w: jnp.sin(fn(x, w)).sum()  # noqa: E731
    gradients = transform(jax.grad(loss(row_parallel), (0, 1)))(X, W)
    jax.tree.map(close, gradients, jax.grad(loss(jnp.matmul), (0, 1))(X, W))
    close(transform(jax.vmap(row_parallel, (0, None)))(np.stack([X, -X]), W), [X @ W, -X @ W])


def test_partial_results_of_local_map_are_added_before_they_are_reduced():
    static = ap.to_static(
        lambda x, w: ap.reshard(row_parallel(x, w) + row_parallel(x * x, w), MESH, [Shard(0)] * 2)
    )
    close(static(X, W), (X + X * X) @ W)
    (compiled,) = static.executables.values()
    assert traffic(compiled) == {"reduce_scatter": 24}


def test_local_map_takes_placements_from_its_arguments_and_passes_the_rest():
    def fn(tree, name, scale):
        assert tree["x"].shape == (2, 8)
        return {"total": jax.lax.psum(tree["x"], name) * scale, "same": tree["x"]}

    mapped = ap.local_map(fn, [[Shard(0), P], [Shard(0), R]])
    results = mapped({"x": placed(X, MESH, [Shard(0), P])}, "b", scale=3)
    close(assembled(results["same"], MESH), X)
    close(assembled(results["total"], MESH), 3 * X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ap.shard_tensor(X[:3], MESH, [Shard(0), R]), "size 3.*2 shards.*Pad it to 4"),
        (lambda: ap.shard_tensor({"w": X}, MESH, [R, R]), "jax.tree.map"),
        (lambda: ap.shard_tensor([[1], [2, 3]], MESH, [R, R]), "one array of numbers"),
        (lambda: ap.shard_tensor([1, 2], MESH, [Partial("avg"), R]), "Cast it to a float"),
        (lambda: ap.from_local([1, 2, 3, 4], MESH, [Partial("avg"), P]), "Cast it to a float"),
        (lambda: ap.shard_tensor(jax.random.key(0), MESH, [P, R]), "keys cannot be Partial"),
        (lambda: ap.from_local([X] * 3, MESH, [P, P]), "needs 4 pieces"),
        (lambda: ap.from_local([X, X, X, X[0]], MESH, [P, P]), "differ in shape"),
        (lambda: ap.from_local([X, X, X, -X], MESH, [P, R]), "ranks 2 and 3 hold copies"),
        (lambda: ap.local_value(ap.shard_tensor(X, MESH, [R, R]), 4), r"ranks \[0, 1, 2, 3\]"),
        (lambda: ap.placements_of(X), "on no mesh"),
        (lambda: jax.jit(ap.placements_of)(X), "needs a concrete array"),
        (lambda: jax.vmap(ap.local_value)(X), "needs a concrete array"),
        (lambda: ap.local_map(jnp.sin, [R, R])(X), "needs a mesh"),
        (lambda: ap.local_map(jnp.add, [R, R], [[R, R]], MESH)(X, X), "1 entries.*2 leaves"),
        (lambda: ap.local_map(jnp.frexp, [R, R], mesh=MESH)(X), "1 entries.*2 leaves"),
        (lambda: jax.jit(ap.local_map(jnp.sin, [R, R], mesh=MESH))(X), "needs in_placements"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ap.AutoparError, match=message):
        call()
