import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap
from autopar import Partial, Replicate, Shard
from benchmarks.hlo_traffic import traffic
from support.placed import assembled, mesh_of, placed

R, P = Replicate(), Partial()
MESH = mesh_of(2, 2)
A, B, C = np.random.default_rng(0).normal(size=(3, 4, 8)).astype(np.float32)


@pytest.mark.parametrize(
    ("partials", "kind", "kept"),
    [
        (([1], [1]), "sum", [1]),
        (([1], [1]), "avg", [1]),
        (([0], [1]), "sum", []),
        (([1], []), "sum", []),
        (([1], [1]), "max", []),
    ],
)
def test_inference(partials, kind, kept):
    first = ap.DistTensorSpec([16] * 3, MESH, [0, -1, -1], partials[0], kind)
    second = ap.DistTensorSpec([16] * 3, MESH, [-1, -1, -1], partials[1], kind)
    inputs, outputs = ap.get_spmd_rule("add_n").infer_forward(first, second)
    assert inputs + outputs == [ap.DistTensorSpec([16] * 3, MESH, [0, -1, -1], kept, kind)] * 3


def test_reverse_inference():
    whole, split = (ap.DistTensorSpec((4, 8), MESH, dims) for dims in ([-1, -1], [1, 0]))
    inputs, outputs = ap.get_spmd_rule("add_n").infer_reverse([whole] * 3, [split])
    assert inputs + outputs == [split] * 4


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        ([Shard(0), P], [R, P], [Shard(0), P]),
        ([R, Partial("avg")], [Shard(1), Partial("avg")], [Shard(1), Partial("avg")]),
        ([Shard(0), P], [P, R], [Shard(0), R]),
        ([R, P], [R, Partial("avg")], [R, R]),
        ([R, Partial("max")], [R, Partial("max")], [R, R]),
        ([Shard(0), R], [R, Shard(1)], [Shard(0), Shard(1)]),
    ],
    ids=str,
)
def test_eager(first, second, merged):
    total = ap.add_n([placed(A, MESH, first), placed(B, MESH, second)])
    assert ap.placements_of(total) == merged
    np.testing.assert_allclose(assembled(total, MESH), A + B, atol=1e-5)


def test_three_products_are_reduced_once():
    mesh = mesh_of(4)
    xs = [ap.shard_tensor(x, mesh, [Shard(1)]) for x in (A, B, C)]
    ws = [ap.shard_tensor(x.T, mesh, [Shard(0)]) for x in (B, C, A)]
    static = ap.to_static(lambda xs, ws: ap.add_n([x @ w for x, w in zip(xs, ws)]))
    np.testing.assert_allclose(static(xs, ws), A @ B.T + B @ C.T + C @ A.T, atol=1e-5)
    (compiled,) = static.executables.values()
    assert traffic(compiled) == {"all_reduce": 2 * (4 * 4 * 4) * 3 / 4}


def test_under_grad_and_vmap():
    gradient = jax.grad(lambda a: (ap.add_n([a, B, a]) * C).sum())(A)
    np.testing.assert_allclose(gradient, 2 * C)
    mapped = jax.jit(jax.vmap(lambda a: ap.add_n([B[0], a]), in_axes=0))(A)
    np.testing.assert_allclose(mapped, A + B[0])


def test_dtypes_promote_as_in_addition():
    assert ap.add_n([jnp.ones((), jnp.bfloat16), 2.0]).dtype == jnp.bfloat16
    assert ap.add_n([np.arange(3), np.full(3, 0.5)]).tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize(
    ("terms", "message"),
    [([], "an empty one"), (A, "a list of tensors"), ([A, A[0]], "one shape"), ([A > 0], "bools")],
)
def test_refusals(terms, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.add_n(terms)
