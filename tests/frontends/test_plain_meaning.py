"""A user's model, loss and batch mean what they mean in plain JAX."""

from functools import partial, update_wrapper

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import autopar as ap
from support import tiny
from support.one_device import train

SGD, MESH = optax.sgd(0.1), ap.ProcessMesh([0, 1], ["dp"])
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
W = {"w": X[:4] / 2}


def make(model, loss, batch=X, optimizer=SGD, config=None, **options):
    config = {"dp_config": {}, **(config or {})}
    return ap.parallelize(model, optimizer, loss, batch, mesh=MESH, config=config, **options)


def square(p, x):
    return ((x @ p["w"]) ** 2).mean()


def assert_trains_like_plain_jax(params, loss):
    trainer, (losses, _) = make(params, loss), train(params, loss, SGD, [X] * 3)
    np.testing.assert_allclose([trainer.step(X).loss for _ in losses], losses, rtol=1e-5)


def test_what_the_loss_assigns_to_a_pytree_is_local():
    def loss(p, x):
        adapter = p.pop("adapters")
        adapter[0] = adapter[0] / 2
        p["w"], p["new"] = p["w"] + adapter[0] @ adapter[1], x
        return square(p, x)

    assert_trains_like_plain_jax({**W, "adapters": [X[:4, :2], X[:2]]}, loss)


def test_scalar_weights_train_or_are_refused_by_name():
    def loss(p, x):
        return square(p, x + p["bias"])

    assert_trains_like_plain_jax({**W, "bias": np.float32(1)}, loss)
    with pytest.raises(ap.AutoparError, match=r"'bias' is the Python number 1\.0"):
        make({**W, "bias": 1.0}, loss)
    model = nnx.Dict(bias=nnx.Param(1.0))
    _, grads = make(model, lambda m, x: (x + 3 * m.bias.get_value()).mean()).value_and_grad(X)
    np.testing.assert_allclose(grads["bias"], 3)


def moded(p, x, train, step=None):
    return square(p, x) * (2 if train else 1)


@pytest.mark.parametrize(
    "bound",
    [
        partial(moded, train=False),
        jax.jit(partial(moded, train=False)),
        update_wrapper(partial(moded, train=False), moded),
    ],
)
def test_bound_arguments_stay_bound(bound):
    np.testing.assert_allclose(make(W, bound).step(X).loss, square(W, X), rtol=1e-5)


def test_a_python_number_in_a_batch_keeps_its_type():
    def loss(p, batch):
        return square(p, batch["x"]), (batch["x"].astype(jnp.bfloat16) * batch["scale"])

    trainer = make(W, loss, {"x": X, "scale": np.float32(2)})
    for scale, dtype in [(np.float32(2), jnp.float32), (2.0, jnp.bfloat16)]:
        assert trainer.step({"x": X, "scale": scale}).aux.dtype == dtype


@pytest.mark.parametrize("key", [jax.random.PRNGKey(0), jax.random.split(jax.random.key(0), 2)])
def test_a_key_without_rows_has_none_in_a_batch_as_long_as_it(key):
    def loss(p, batch):
        own = batch["key"] if batch["key"].dtype == np.uint32 else batch["key"][1]
        return square(p, batch["x"] + jax.random.normal(own, (4,)))

    trainer = make(W, loss, {"x": X, "key": key}, config={"accumulate_steps": 2})
    last = {"x": X[:2], "key": key}
    np.testing.assert_allclose(trainer.step(last).loss, jax.jit(loss)(W, last), rtol=1e-5)


class Tower(nnx.Module):
    def __init__(self, encoder):
        self.encoder, self.head = encoder, tiny.linear(4, 4)

    def __call__(self, x):
        return self.head(self.encoder(x))


class LinenTower(nn.Module):
    encoder: nn.Module

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, kernel_init=tiny.normal, name="head")(self.encoder(x))


def towers(kind):
    if kind == "linen":
        encoder = nn.Dense(4, kernel_init=tiny.normal)
        return {"actor": LinenTower(encoder), "critic": LinenTower(encoder)}
    encoder = tiny.linear(4, 4)
    actor = partial(Tower, encoder) if kind == "built and not" else Tower(encoder)
    return {"actor": actor, "critic": Tower(encoder)}


def tower_loss(name, models, x):
    return (models[name](x) ** 2).mean()


@pytest.mark.parametrize("kind", ["built", "built and not", "linen"])
def test_each_objective_trains_a_module_that_its_model_shares(kind):
    def plain(p):
        hidden = X @ p["actor.encoder.kernel"] + p["actor.encoder.bias"]
        return ((hidden @ p["critic.head.kernel"] + p["critic.head.bias"]) ** 2).mean()

    models = towers(kind)
    losses = {name: partial(tower_loss, name) for name in models}
    trainer = make(models, losses, optimizer=dict.fromkeys(models, SGD))
    before = jax.tree.map(np.array, trainer.params)
    assert len(before) == 6
    trainer.step(X, "critic")
    for path, grad in jax.jit(jax.grad(plain))(before).items():
        np.testing.assert_allclose(trainer.params[path], before[path] - 0.1 * grad, atol=1e-6)


def test_linen_models_keep_the_weights_that_each_is_given():
    models = towers("linen")
    variables = {name: model.init(jax.random.key(0), X) for name, model in models.items()}
    variables["critic"] = jax.tree.map(lambda x: 2 * x, variables["critic"])
    found = make(models, partial(tower_loss, "critic"), variables=variables).step(X).loss
    expected = (models["critic"].apply(variables["critic"], X) ** 2).mean()
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_state_in_a_ref_is_refused_by_name():
    calls = jax.new_ref(jnp.zeros(()))

    def loss(p, x):
        calls[...] += 1
        return square(p, x)

    with pytest.raises(ap.AutoparError, match=r"jax\.Ref that was made outside"):
        make(W, loss)
    for kind in ("ref", "hijax"):
        model = nnx.with_vars(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), **{kind: True})
        with pytest.raises(ap.AutoparError, match=r"'bias' .* nnx\.with_vars"):
            make(model, lambda model, x: model(x).mean())
