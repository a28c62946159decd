"""What a forward task keeps for its backward task."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import autopar as ap
from support.one_device import assert_same_run, train_nnx
from support.pipelines import make, mesh_of, piped
from support.tiny import linear

ROWS, WIDTH = 3, 8
BATCHES = list(np.random.default_rng(0).normal(size=(2, 4 * ROWS, WIDTH)).astype(np.float32))


class Gated(nnx.Module):
    def __init__(self, gate):
        self.blocks = nnx.List([linear(WIDTH, WIDTH) for _ in range(2)])
        self.gate = gate

    def __call__(self, x):
        for block in self.blocks:
            x = self.gate(block(jnp.tanh(x)) / 8)
        return x


def activations_kept(gate):
    """By the last stage, for one microbatch, in a run that matches one device's."""
    trainer = make(
        Gated(gate),
        mesh_of(pp=2),
        piped(),
        loss=lambda model, x: ap.mean(model(x)),
        batch=BATCHES[0],
    )
    expected = train_nnx(Gated(gate), lambda model, x: model(x).mean(), optax.sgd(0.1), BATCHES)
    assert_same_run(trainer, BATCHES, expected)
    kept = jax.tree.leaves(trainer.executables["forward_1"].out_info)
    return sum(x.shape == (ROWS, WIDTH) for x in kept)


def test_products_of_a_kept_value_are_not_kept():
    assert activations_kept(lambda x: x * (x * 0.5) * (x + 1) * (x - 2)) == 1


def test_a_value_that_must_equal_its_maximum_is_kept():
    @jax.custom_vjp
    def peak(x):
        return x.max(-1, keepdims=True)

    peak.defvjp(
        lambda x: (peak(x), (x, peak(x))), lambda kept, g: (jnp.where(jnp.equal(*kept), g, 0),)
    )
    assert activations_kept(lambda x: x * peak(x * x + x)) == 2
