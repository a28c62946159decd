"""`to_static`: one device's numbers, and the collectives that its plan lists."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import autopar as ap
from autopar import Partial, Replicate, Shard
from benchmarks.hlo_traffic import traffic
from support.placed import mesh_of, placed

R = Replicate()
MESH = mesh_of(2, 4)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32) / 2


X, UP, DOWN = normal(8, 12), normal(12, 16), normal(16, 12)


def close(got, expected):
    check = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)  # noqa: E731
    jax.tree.map(check, got, expected)


def check_plan_against_hlo(static):
    listed = Counter()
    for collective in static.plan.collectives:
        listed[collective.kind] += collective.bytes
    assert listed
    assert traffic(list(static.executables.values())[-1]) == listed


def mlp(weights, x):
    return jnp.tanh(x @ weights[0]) @ weights[1]


def tensor_parallel(up, down):
    return ap.shard_tensor(up, MESH, [R, Shard(1)]), ap.shard_tensor(down, MESH, [R, Shard(0)])


def batch(x):
    return ap.shard_tensor(x, MESH, [Shard(0), R])


def test_a_gan_step_with_two_optimizers():
    optimizers = {"generator": optax.adam(1e-2, eps=1e-3), "critic": optax.sgd(0.1, momentum=0.9)}

    def step(params, states, key, real):
        key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, real.shape)

        def score(params, x):
            return jax.nn.log_sigmoid(mlp(params["critic"], x)).mean()

        losses = {
            "critic": lambda p: score(p, mlp(p["generator"], noise)) - score(p, real),
            "generator": lambda p: -score(p, mlp(p["generator"], noise)),
        }
        params, states = dict(params), dict(states)
        for name, loss in losses.items():
            updates, states[name] = optimizers[name].update(
                jax.grad(loss)(params)[name], states[name]
            )
            params[name] = optax.apply_updates(params[name], updates)
        return params, states, key

    def train(step, place_weights, place_batch):
        params = {"generator": place_weights(UP, DOWN), "critic": place_weights(-UP, DOWN[:, :1])}
        states = {name: optimizers[name].init(params[name]) for name in params}
        state = params, states, jax.random.key(0)
        for _ in range(4):
            state = step(*state, place_batch(X))
        return state[:2]

    static = ap.to_static(step)
    params, states = train(static, tensor_parallel, batch)
    close((params, states), train(jax.jit(step), lambda *ws: ws, lambda x: x))
    assert ap.placements_of(params["generator"][0]) == [R, Shard(1)]
    assert ap.placements_of(states["generator"][0].mu[1]) == [R, Shard(0)]
    assert static.plan.placements["0.critic.1"] == [R, Shard(0)]
    assert len(static.executables) == 1
    check_plan_against_hlo(static)


def scanned(weights, x):
    return lax.scan(lambda x, _: (mlp(weights, x), None), x, length=3)[0]


def fully_sharded_gradients(weights, x):
    gradients = jax.grad(lambda ws: mlp(ws, x).var())(weights)
    return [ap.reshard(g, MESH, [Shard(0), Shard(1)]) for g in gradients]


def own_collectives(weights, x):
    total = ap.local_map(lambda x: lax.psum(x, "a"), [R, R], [Shard(0), R], MESH)
    return total(mlp(weights, x)), lax.top_k(x, 2), jnp.fft.rfft(x)


@pytest.mark.parametrize("fn", [mlp, scanned, fully_sharded_gradients, own_collectives])
def test_the_plan_lists_what_is_sent(fn):
    static = ap.to_static(fn)
    close(static(tensor_parallel(UP, DOWN), batch(X)), jax.jit(fn)((UP, DOWN), X))
    check_plan_against_hlo(static)


def test_what_compiles_again():
    traces = []

    @ap.to_static
    def scaled(x, rate, *, power=1):
        traces.append(power)
        return rate * x**power

    x = batch(X)
    close([scaled(x, 0.5), scaled(x, 2.0), scaled(x, 2.0, power=2)], [X / 2, 2 * X, 2 * X**2])
    assert traces == [1, 2]
    assert ap.placements_of(scaled(ap.reshard(x, MESH, [R, Shard(1)]), 1.0)) == [R, Shard(1)]
    assert list(scaled.executables) == ["scaled", "scaled_2", "scaled_3"]
    with jax.default_matmul_precision("highest"):
        scaled(x, 0.5)
    assert traces == [1, 2, 1]


@pytest.mark.parametrize("scale", [2.0, jnp.asarray(2.0), np.float32(2), 2], ids=repr)
def test_weak_types_promote_as_under_jit(scale):
    x = batch(X.astype(jnp.bfloat16))
    assert ap.to_static(jnp.multiply)(x, scale).dtype == jax.jit(jnp.multiply)(x, scale).dtype


def test_odd_arguments_and_results():
    def fn(x, empty, scalar, nothing, name):
        return {name: x, "again": x, "empty": empty * 2, "sum": empty.sum() + scalar, "one": 1}

    empty = ap.shard_tensor(np.zeros((0, 8), np.float32), MESH, [Shard(0), Shard(1)])
    scalar = placed(np.float32(3), MESH, [Partial(), Partial("max")])
    results = ap.to_static(fn)(batch(X), empty, scalar, None, "x")
    close(results, {"x": X, "again": X, "empty": np.zeros((0, 8)), "sum": 3, "one": 1})
    assert ap.to_static(lambda x: None)(batch(X)) is None


def test_a_dim_that_does_not_divide_is_split_inside():
    static = ap.to_static(lambda x: jnp.tanh(ap.shard_tensor(x, MESH, [R, Shard(0)]) @ UP))
    close(static(X[:7]), np.tanh(X[:7] @ UP))
    assert "f32[2,16]" in static.executables["<lambda>"].as_text()


def test_the_default_mesh_and_jaxs_own_constraints():
    sharding = ap.to_named_sharding(MESH, [R, Shard(0)], 2)
    ap.set_mesh(MESH)
    try:
        y = ap.to_static(lambda x: 2 * lax.with_sharding_constraint(x, sharding))(X)
    finally:
        ap.set_mesh(None)
    assert y.sharding == sharding


def test_a_method():
    class Scaler:
        @ap.to_static
        def double(self, x):
            return 2 * x

    close(Scaler().double(batch(X)), 2 * X)


def loss(weights, x):
    return jnp.square(mlp(weights, x)).mean()


def test_grad_goes_through_the_engine():
    static = ap.to_static(loss)
    weights = [ap.reshard(w, MESH, [Shard(1 - i), Shard(i)]) for i, w in enumerate((UP, DOWN))]
    for _ in range(2):
        value, gradients = jax.value_and_grad(static)(weights, batch(X))
    close((value, gradients), jax.value_and_grad(loss)([UP, DOWN], X))
    assert [*map(ap.placements_of, gradients)] == [*map(ap.placements_of, weights)]
    assert list(static.executables) == ["loss_forward", "loss_linear_transposed"]
    assert traffic(static.executables["loss_linear_transposed"])["reduce_scatter"]


def test_a_depthwise_conv_gradient_beside_an_idle_axis():
    """XLA's own partitioner, in jax 0.10, makes it 4 times too large."""

    def depthwise(kernel, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, 6)
        return jnp.square(y).mean()

    kernel, x = normal(3, 3, 1, 6), normal(2, 12, 48, 6)
    expected = jax.grad(depthwise)(kernel, x)
    close(jax.grad(ap.to_static(depthwise))(kernel, batch(x)), expected)
    close(ap.to_static(jax.grad(depthwise))(kernel, batch(x)), expected)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def squashed(x):
    y = lax.scan(lambda x, _: (jax.checkpoint(jnp.sin)(x), None), x, length=2)[0]
    return jnp.tanh(y.sum(0))


TRANSFORMS = {
    "vmap": lambda wrap, x: jax.vmap(wrap(squashed), in_axes=1)(x),
    "jvp": lambda wrap, x: jax.jvp(wrap(squashed), (x,), (X,)),
    "jacrev": lambda wrap, x: jax.jacrev(wrap(squashed))(x),
    "grad of grad": lambda wrap, x: jax.grad(
        lambda x: jax.grad(lambda x: wrap(squashed)(x).sum())(x).sum()
    )(x),
    "custom_vjp": lambda wrap, x: jax.grad(wrap(lambda x: (clip_gradient(x) ** 2).sum()))(x),
    "unused and integer results": lambda wrap, x: jax.grad(
        lambda x: wrap(lambda x, n: (n * x**2, x.argmax(), 2 * x, X))(x, np.int32(3))[0].sum()
    )(x),
    "closure": lambda wrap, x: jax.grad(lambda s: wrap(lambda x: (s * x).var())(x))(2.0),
    "jit of grad": lambda wrap, x: jax.jit(jax.grad(lambda x: wrap(squashed)(x).sum()))(x),
    "jit of constants": lambda wrap, x: jax.jit(lambda: wrap(squashed)(x))(),
    "jit of vjp": lambda wrap, x: jax.jit(jax.vjp(wrap(squashed), x)[1])(X[0]),
    "nested": lambda wrap, x: wrap(jax.grad(lambda x: wrap(squashed)(x).sum()))(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_under_transformations(transform):
    close(transform(ap.to_static, batch(X)), transform(jax.jit, X))


def test_vmap_goes_through_the_engine():
    static = ap.to_static(mlp)
    y = jax.vmap(static, (None, 0))(tensor_parallel(UP, DOWN), batch(X))
    assert ap.placements_of(y) == [Shard(0), R]
    assert list(static.executables) == ["mlp_mapped"]
    check_plan_against_hlo(static)


def test_a_gradient_whose_backward_pass_has_nothing_sharded():
    close(jax.grad(ap.to_static(lambda x: ap.reshard(x, MESH, [R, R]).sum()))(X), np.ones_like(X))


def test_grad_under_an_ambient_mesh():
    weights, x = tensor_parallel(UP, DOWN), batch(X)
    with jax.set_mesh(mesh_of(8).jax_mesh):
        gradients = jax.grad(ap.to_static(loss))(weights, x)
    close(gradients, jax.grad(loss)((UP, DOWN), X))


def test_effects_run_once():
    seen = []
    static = ap.to_static(lambda x: jax.debug.callback(seen.append, x.sum()) or x.sum())
    jax.grad(static)(batch(X))
    jax.effects_barrier()
    close(seen, [X.sum()])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ap.to_static(MESH), "takes a function"),
        (lambda: ap.to_static(jnp.sin).plan, "call the function first"),
        (lambda: ap.to_static(jnp.sin)(X), "names no mesh"),
        (lambda: ap.to_static(len)({1}), "neither an array nor hashable"),
        (lambda: ap.to_static(jnp.sin, mesh=MESH)(jax.ShapeDtypeStruct((2,), float)), "array"),
        (lambda: ap.to_static(lambda x: ap.reshard(x, mesh_of(2), [R]))(batch(X)), "one mesh"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ap.AutoparError, match=message):
        call()
