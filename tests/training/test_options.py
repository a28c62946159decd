"""`recompute` and `amp`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from support import one_device, tiny

BATCHES = tiny.batches()
SGD = optax.sgd(0.1, momentum=0.9)


def parallelize(model, loss_fn=tiny.loss_fn, **options):
    config = tiny.config(3, tiny.TENSOR_PLAN, **options)
    return ap.parallelize(model, SGD, loss_fn, BATCHES[0], mesh=tiny.DP_MP, config=config)


def lowered_text(trainer):
    """The step before XLA's CPU backend widens its dots and drops its barriers."""
    executable = trainer._runner("step", trainer._example).executable
    return executable.jitted.lower(*executable.input_types).as_text()


def test_recompute_at_least_halves_what_8_layers_save():
    trainers = {
        mode: parallelize(tiny.Tiny(8), recompute=mode) for mode in ("none", "dots", "full")
    }
    saved = {mode: trainer.plan.memory["saved activations"] for mode, trainer in trainers.items()}
    assert saved["full"] < saved["dots"] < saved["none"]
    assert saved["full"] <= saved["none"] / 2
    tanhs = {mode: lowered_text(t).count("stablehlo.tanh") for mode, t in trainers.items()}
    assert tanhs == {"none": 8, "dots": 16, "full": 16}
    assert lowered_text(trainers["full"]).count("optimization_barrier") >= 8


@pytest.mark.parametrize("mode", ["full", pytest.param("dots", marks=pytest.mark.slow)])
def test_recompute_changes_no_number_even_with_dropout(mode):
    plain, recomputing = (parallelize(tiny.Tiny(dropout=0.3), recompute=m) for m in ("none", mode))
    losses = [plain.step(batch).loss for batch in BATCHES]
    one_device.assert_same_run(recomputing, BATCHES, (losses, plain.params))


def test_recompute_needs_blocks():
    with pytest.raises(ap.AutoparError, match="repeated blocks, and this model has none"):
        config = tiny.config(0, recompute="full")
        ap.parallelize(tiny.Tiny(layers=0), SGD, tiny.loss_fn, BATCHES[0], config=config)


def test_amp_narrows_every_dot_and_nothing_that_is_stored():
    model = tiny.Tiny(layers=1, dtype=jnp.float32)
    trainer = parallelize(model, amp="bfloat16")
    dots = re.findall(
        r"dot_general .* : \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>", lowered_text(trainer)
    )
    assert dots and set(dots) == {("bf16", "bf16")}
    loss = trainer.step(BATCHES[0]).loss
    (expected,), params = one_device.train_nnx(model, tiny.plain_loss, SGD, BATCHES[:1])
    assert loss.dtype == jnp.float32 and 0 < abs(loss - expected) < 2e-2
    for path, x in trainer.params.items():
        assert x.dtype == jnp.float32
        np.testing.assert_allclose(x, params[path], atol=2e-3)


@functools.cache
def half_precision():
    def loss_fn(model, batch):
        return (model(batch["x"]) ** 2).mean() * batch["gain"][0]

    batch = {"x": np.full((8, 4), 0.5, np.float32), "gain": np.ones(8, np.float32)}
    model, config = tiny.linear(4, 8), tiny.config(3, amp="float16")
    return ap.parallelize(model, SGD, loss_fn, batch, config=config), batch, model, loss_fn


def test_float16_scales_the_loss_so_that_small_gradients_survive():
    trainer, batch, model, loss_fn = half_precision()
    batch = batch | {"gain": batch["gain"] * 1e-6}
    expected = one_device.by_path(nnx.jit(nnx.grad(loss_fn))(model, batch))
    found = trainer.value_and_grad(batch)[1]
    assert not np.float16(expected["kernel"] / 8).any()
    np.testing.assert_allclose(found["kernel"], expected["kernel"], rtol=2e-2)


def test_a_float16_overflow_skips_the_update_and_halves_the_scale():
    trainer, batch, *_ = half_precision()
    before = jax.tree.map(np.array, trainer.state)
    trainer.step(batch | {"gain": batch["gain"] * 1e6})
    after = jax.tree.map(np.array, trainer.state)
    jax.tree.map(np.testing.assert_array_equal, before.params, after.params)
    jax.tree.map(np.testing.assert_array_equal, before.opt_state, after.opt_state)
    assert after.loss_scale.scale == before.loss_scale.scale / 2
    trainer.step(batch)
    assert np.all(trainer.params["kernel"] != after.params["kernel"].get_value())
