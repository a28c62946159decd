"""A training loop in plain JAX on one device. It shares no code with autopar."""

import jax
import numpy as np
import optax
from flax import nnx


def by_path(tree):
    """A pytree of parameters, NNX or Linen, keyed like `Trainer.params`."""
    return {
        ".".join(str(key.key) for key in keys if hasattr(key, "key")): np.asarray(leaf)
        for keys, leaf in jax.tree.flatten_with_path(tree)[0]
    }


def train(params, loss_of, optimizer, batches):
    """Each step's loss and the final parameters, where `loss_of(params, batch)` is a scalar."""

    @jax.jit
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = jax.jit(optimizer.init)(params), []
    for batch in batches:
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    return losses, by_path(params)


def train_nnx(model, loss_fn, optimizer, batches):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss_of(params, batch):
        return loss_fn(nnx.merge(graph, params, rest, copy=True), batch)

    return train(params, loss_of, optimizer, batches)


def train_linen(model, variables, loss_fn, optimizer, batches):
    def loss_of(params, batch):
        return loss_fn(model.bind({**variables, "params": params}), batch)

    return train(variables["params"], loss_of, optimizer, batches)


def assert_same_run(trainer, batches, expected):
    """Step through the batches, and compare with what one of the loops above returned."""
    losses, params = expected
    found = [trainer.step(batch).loss for batch in batches]
    np.testing.assert_allclose(found, losses, rtol=1e-5)
    assert_same_arrays(trainer.params, params)


def assert_same_arrays(found, expected):
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_allclose(found[path], array, rtol=1e-5, atol=1e-5, err_msg=path)
