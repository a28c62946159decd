"""Rules for users' own primitives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import autopar as ap
from autopar import Partial, Replicate, Shard
from benchmarks.hlo_traffic import traffic
from support.placed import mesh_of, placed

R = Replicate()
MESH = mesh_of(2, 2)
X = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)
W = X[0, 0]
_numbers = itertools.count()


def kernel(fn, description=None):
    """A primitive that runs `fn`, and the shapes for which it is lowered."""
    primitive, shapes = Primitive(f"kernel{next(_numbers)}"), []

    def lowered(*xs, **params):
        shapes.append([x.shape for x in xs])
        return fn(*xs, **params)

    def result_type(*xs, **params):
        result = jax.eval_shape(lambda *xs: fn(*xs, **params), *xs)
        return xs[0].update(shape=result.shape, dtype=result.dtype)

    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=False))
    if description is not None:
        ap.register_spmd_rule(primitive)(lambda *xs, **params: description)
    return primitive, shapes


def run(fn, *args):
    static = ap.to_static(fn)
    result = static(*args)
    (compiled,) = static.executables.values()
    return result, traffic(compiled), static.plan


def scaled_softmax(x, w):
    return jax.nn.softmax(x * w.reshape((1,) * (x.ndim - 1) + w.shape))


def test_without_a_rule_it_is_replicated_and_the_plan_says_so():
    primitive, _ = kernel(scaled_softmax)
    y, sent, plan = run(primitive.bind, placed(X, MESH, [Shard(0), R]), W)
    np.testing.assert_allclose(y, scaled_softmax(X, W), atol=1e-6)
    assert sent == {"all_gather": X.nbytes / 2}
    assert primitive.name in "".join(plan.unknown_ops)


def test_with_a_rule_it_runs_on_blocks():
    primitive, shapes = kernel(scaled_softmax, "..._,_->..._")
    y, sent, plan = run(primitive.bind, placed(X, MESH, [Shard(1), Shard(0)]), W)
    np.testing.assert_allclose(y, scaled_softmax(X, W), atol=1e-6)
    assert (shapes, sent, list(plan.unknown_ops)) == ([[(2, 3, 8), (8,)]], {}, [])
    spec = ap.DistTensorSpec(X.shape, MESH, [0, -1, 1])
    _, (result,) = ap.get_spmd_rule(primitive).infer_forward(spec, ap.DistTensorSpec((8,), MESH))
    assert result.dims_mapping == [0, -1, -1]


def test_a_dim_that_does_not_divide_is_padded():
    primitive, shapes = kernel(scaled_softmax, "..._,_->..._")
    y, _, _ = run(lambda x: primitive.bind(ap.reshard(x, MESH, [Shard(1)] * 2), W), X)
    np.testing.assert_allclose(y, scaled_softmax(X, W), atol=1e-6)
    assert shapes == [[(4, 2, 8), (8,)]]


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_reduced_dim(kind):
    def fn(x):
        return getattr(jnp, kind)(jnp.cos(x) - 2, -1)

    primitive, shapes = kernel(fn, {"dims": "...k->...", kind: "k"})
    y, sent, _ = run(primitive.bind, placed(X, MESH, [R, Shard(2)]))
    np.testing.assert_allclose(y, fn(X), rtol=1e-6)
    assert (shapes, sent) == ([[(4, 6, 4)]], {"all_reduce": y.nbytes})
    # Padding would be counted, so a reduced dim that does not divide is not split.
    y, _, _ = run(lambda x: primitive.bind(ap.reshard(x, MESH, [R, Shard(2)])), X[..., :7])
    np.testing.assert_allclose(y, fn(X[..., :7]), rtol=1e-6)


def test_a_linear_kernel_takes_pieces():
    primitive, _ = kernel(jnp.matmul, {"dims": "...k,k->...", "sum": "k", "linear": [0, 1]})
    y, sent, _ = run(primitive.bind, placed(X, MESH, [Partial(), R]), W)
    np.testing.assert_allclose(y, X @ W, atol=1e-5)
    assert sent == {"all_reduce": y.nbytes}


def test_the_rule_sees_shapes_and_parameters():
    primitive, _ = kernel(jnp.cumsum)

    @ap.register_spmd_rule(primitive)
    def along(x, *, axis):
        dims = "".join("_" if dim == axis else "abc"[dim] for dim in range(x.ndim))
        return f"{dims}->{dims}"

    spec = ap.DistTensorSpec(X.shape, MESH, [0, 1, -1])
    _, (result,) = ap.get_spmd_rule(primitive.name).infer_forward(spec, axis=1)
    assert result.dims_mapping == [0, -1, -1]


def test_a_pallas_kernel():
    from jax.experimental import pallas

    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def call(x):
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(double, out, interpret=True)(x)

    y, sent, _ = run(kernel(call, "...->...")[0].bind, placed(X, MESH, [Shard(0), Shard(2)]))
    np.testing.assert_array_equal(y, 2 * X)
    assert not sent


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (["abk,k->ab"], "Return dims such as"),
        ("abk->ab", "each of the op's 2 operands"),
        ("ak,k->ab", "does not fit the operand"),
        ("a1k,k->ab", "with letters and '_'"),
        ("aak,k->aa", "repeats a letter"),
        ("abk,k->ba", "is both"),
        ("abk,k->ab", "A result lacks 'k'"),
        ("a__,_->ab", "No operand has 'b'"),
        ({"dims": "ab_,_->ab", "sum": "b"}, "leave it out"),
        ({"dims": "abk,k->ab", "summ": "k"}, "Did you mean 'sum'"),
        ({"dims": "ab_,_->ab", "linear": [2]}, "by position, below 2"),
    ],
)
def test_a_malformed_rule(description, message):
    primitive, _ = kernel(jnp.matmul, description)
    with pytest.raises(ap.AutoparError, match=f"{primitive.name}.*{message}"):
        ap.trace(primitive.bind, X, W)


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (jnp.sin, "takes a jax.extend.core.Primitive"),
        (jax.lax.sin_p, "already has a rule"),
        (jax.lax.scan_p, "already has a rule"),
    ],
)
def test_what_cannot_be_registered(primitive, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.register_spmd_rule(primitive)
