"""Random streams, running statistics, tied weights, and weights that are born sharded."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from support import one_device, tiny
from support.tiny import DP_MP, TENSOR_PLAN, WIDTH

BATCHES = tiny.batches()
ONE = ap.ProcessMesh([[0]], ["dp", "mp"])
ROWS = np.random.default_rng(0).normal(1, 2, (3, 16, WIDTH)).astype(np.float32)
SGD = optax.sgd(0.1)


class Dropping(nnx.Module):
    def __init__(self):
        self.layer, self.dropout = tiny.linear(WIDTH, 64), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, train):
        y = self.layer(x)
        return self.dropout(y), self.dropout(y)


class LinenDropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.Dense(64, kernel_init=tiny.normal, bias_init=tiny.normal, name="layer")(x)
        dropout = nn.Dropout(0.5, deterministic=not train)
        return dropout(y), dropout(y)


@pytest.mark.parametrize("model", [Dropping, LinenDropping()], ids=["nnx", "linen"])
def test_dropout_is_fresh_everywhere_and_the_same_on_any_mesh(model):
    def loss_fn(model, x, train):
        first, second = model(x, train)
        return ap.mean(first**2), jnp.stack([first != 0, second != 0], 1)

    def parallelize(mesh, seed=0):
        config = tiny.config(3, {"layer": ap.ColWiseParallel()}, accumulate_steps=2)
        return ap.parallelize(model, SGD, loss_fn, ROWS[0], mesh=mesh, config=config, seed=seed)

    trainer, single = parallelize(DP_MP), parallelize(ONE)
    kernel, bias = (np.array(trainer.params[f"layer.{name}"]) for name in ("kernel", "bias"))
    masks = []
    for x in ROWS:
        masks.append(np.asarray(trainer.step(x).aux))
        np.testing.assert_array_equal(masks[-1], single.step(x).aux)
        slope = 2 * 4 * (x @ kernel + bias) * masks[-1][:, 0] / masks[-1][:, 0].size
        kernel, bias = kernel - 0.1 * x.T @ slope, bias - 0.1 * slope.sum(0)
    one_device.assert_same_arrays(trainer.params, {"layer.kernel": kernel, "layer.bias": bias})
    # No step, microbatch, row or call repeats a mask.
    assert len(np.unique(np.reshape(masks, (-1, 64)), axis=0)) == 3 * 16 * 2
    assert np.all(trainer.evaluate([ROWS[0]]).aux)
    assert not np.array_equal(parallelize(ONE, seed=1).step(ROWS[0]).aux, masks[0])


class Normed(nnx.Module):
    def __init__(self):
        self.layer = tiny.linear(WIDTH, 8)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, train):
        return self.norm(self.layer(x))


class LinenNormed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.Dense(8, kernel_init=tiny.normal, bias_init=tiny.normal, name="layer")(x)
        return nn.BatchNorm(not train, momentum=0.5, name="norm")(y)


@pytest.mark.parametrize(
    ("model", "steps"), [(Normed, 1), (Normed, 2), (LinenNormed(), 2)], ids=["1", "2", "linen"]
)
def test_batch_norm_sees_each_whole_microbatch(model, steps):
    def loss_fn(model, x, train):
        return jnp.tanh(model(x, train) + x[:, :8]).mean()

    def normalised(params, x):
        y = x @ params["layer.kernel"] + params["layer.bias"]
        z = (y - y.mean(0)) / jnp.sqrt(y.var(0) + 1e-5)
        return z * params["norm.scale"] + params["norm.bias"], jnp.stack([y.mean(0), y.var(0)])

    @jax.jit
    @jax.grad
    def gradient(params, x):
        parts = [x[i::steps] for i in range(steps)]
        return sum(jnp.tanh(normalised(params, p)[0] + p[:, :8]).mean() for p in parts) / steps

    config = tiny.config(3, accumulate_steps=steps)
    trainer = ap.parallelize(model, SGD, loss_fn, ROWS[0], config=config)
    params, running = jax.tree.map(np.array, trainer.params), np.array([[0.0], [1.0]])
    for x in ROWS:
        trainer.step(x)
        for i in range(steps):
            running = (running + jax.jit(normalised)(params, x[i::steps])[1]) / 2
        params = jax.tree.map(lambda p, g: p - 0.1 * np.asarray(g), params, gradient(params, x))
    trainer.value_and_grad(ROWS[0])
    trainer.evaluate(iter(ROWS))
    one_device.assert_same_arrays(trainer.params, params)
    np.testing.assert_allclose(jax.tree.leaves(trainer.state.mutables), running, 1e-5, 1e-5)


class Shared(nnx.Module):
    """Two modules own one kernel, and one module has two names."""

    def __init__(self):
        self.first, self.second = tiny.linear(WIDTH, WIDTH), tiny.linear(WIDTH, WIDTH)
        self.second.kernel = self.first.kernel
        self.again = self.second

    def __call__(self, x):
        return self.again(jnp.tanh(self.second(jnp.tanh(self.first(x)))))


def squares(model, x):
    return (model(x) ** 2).mean()


def test_a_shared_parameter_stays_one():
    model, config = Shared(), tiny.config(3, {"second": ap.ColWiseParallel()})
    trainer = ap.parallelize(model, SGD, squares, ROWS[0], mesh=DP_MP, config=config)
    one_device.assert_same_run(trainer, ROWS, one_device.train_nnx(model, squares, SGD, ROWS))
    (kernel,) = (x for path, x in trainer.params.items() if path.endswith("kernel"))
    assert tiny.held(kernel) == 1 / 8
    exported = trainer.export()
    assert exported.first.kernel is exported.second.kernel


def test_styles_that_conflict_on_a_tied_weight_are_refused():
    plan = {"first": ap.ColWiseParallel(), "second": ap.RowWiseParallel()}
    with pytest.raises(ap.AutoparError, match=r"conflict on .*kernel.*\[16, 16\].*first.*second"):
        ap.parallelize(Shared(), SGD, squares, ROWS[0], mesh=DP_MP, config=tiny.config(0, plan))


def test_a_tied_head_gets_both_gradients_in_one_reduction():
    model = tiny.Tiny(layers=1, tied=True)
    config = tiny.config(0, {key: TENSOR_PLAN[key] for key in TENSOR_PLAN.keys() - {"head"}})
    trainer = ap.parallelize(model, SGD, tiny.loss_fn, BATCHES[0], mesh=DP_MP, config=config)
    expected = one_device.train_nnx(model, tiny.plain_loss, SGD, BATCHES)
    one_device.assert_same_run(trainer, BATCHES, expected)
    assert sum(c.shape in [(24, WIDTH), (WIDTH, 24)] for c in trainer.plan.collectives) == 1


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_weights_are_born_sharded_and_equal_one_devices(api, tmp_path):
    def factory():
        return nnx.Linear(WIDTH, 4096, rngs=nnx.Rngs(3))

    model = factory if api == "nnx" else nn.Dense(4096)
    before = {id(x): x for x in jax.live_arrays()}
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        trainer = ap.parallelize(
            model, optax.adam(0.1), squares, ROWS[0], config=tiny.config(3), seed=3
        )
    finally:
        jax.config.update("jax_dump_ir_to", "")
    new = [x for x in jax.live_arrays() if id(x) not in before and x.size >= WIDTH * 4096]
    assert new and all(tiny.held(x) == 1 / 8 for x in new)
    # The one program that makes such an array is partitioned.
    (text,) = (t for path in tmp_path.iterdir() if "16x4096" in (t := path.read_text()))
    assert "num_partitions = 8" in text
    whole = factory().kernel if api == "nnx" else model.init(jax.random.key(3), ROWS[0])
    np.testing.assert_allclose(trainer.params["kernel"], jax.tree.leaves(whole)[-1], atol=1e-7)


def test_the_users_model_is_never_changed():
    model = Normed()
    before = jax.tree.map(np.array, nnx.state(model))
    trainer = ap.parallelize(
        model, SGD, lambda m, x: m(x, True)[:, 0].max(), ROWS[0], mesh=ONE, config=tiny.config(0)
    )
    trainer.step(ROWS[0])
    trainer.evaluate([ROWS[0]])
    assert type(model) is Normed and not model.norm.use_running_average
    jax.tree.map(np.testing.assert_array_equal, before, nnx.state(model))


def test_a_loss_may_use_flaxs_transforms_gradients_and_parameters():
    def loss_fn(model, x):
        slope = jax.grad(lambda x: nnx.clone(model)(x).sum())(x)
        decay = sum((p**2).sum() for p in jax.tree.leaves(nnx.state(model, nnx.Param)))
        return nnx.jit(nnx.remat(squares))(model, x) + (slope**2).mean() + 0.01 * decay

    model, config = Shared(), tiny.config(3, {"first": ap.RowWiseParallel()})
    trainer = ap.parallelize(model, SGD, loss_fn, ROWS[0], mesh=DP_MP, config=config)
    one_device.assert_same_run(trainer, ROWS, one_device.train_nnx(model, loss_fn, SGD, ROWS))


def test_a_custom_gradient_is_kept():
    @jax.custom_vjp
    def reverse(x):
        return x

    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def loss_fn(model, x):
        return (reverse(model(x)) ** 2).mean()

    model = tiny.linear(WIDTH, 8)
    trainer = ap.parallelize(model, SGD, loss_fn, ROWS[0], config=tiny.config(3))
    one_device.assert_same_run(trainer, ROWS, one_device.train_nnx(model, loss_fn, SGD, ROWS))


def test_sharding_annotations_and_an_ambient_mesh_do_no_harm():
    def factory():
        return tiny.linear(WIDTH, 8, kernel_init=nnx.with_partitioning(tiny.normal, (None, "x")))

    expected = one_device.train_nnx(tiny.linear(WIDTH, 8), squares, SGD, ROWS)
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        for model in (factory, factory()):
            trainer = ap.parallelize(model, SGD, squares, ROWS[0], config=tiny.config(3))
            one_device.assert_same_run(trainer, ROWS, expected)
