"""Sizes that do not divide."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from autopar.models import Llama, LlamaConfig, llama_plan
from benchmarks.hlo_traffic import traffic
from support import one_device, tiny

ADAM = optax.adamw(1e-2, eps=1e-5)


def test_a_vocabulary_of_50257_is_stored_padded_and_never_gathered():
    model, batches = tiny.Tiny(layers=0, vocab=50257), tiny.batches(rows=4, vocab=50257)
    batches[0]["ids"][0, 0] = batches[0]["labels"][0, 0] = 50256
    plan = {"embed": ap.RowWiseParallel(), "head": ap.ColWiseParallel()}
    trainer = ap.parallelize(model, ADAM, tiny.loss_fn, batches[0], config=tiny.config(plan=plan))
    expected = one_device.train_nnx(model, tiny.plain_loss, ADAM, batches)
    one_device.assert_same_run(trainer, batches, expected)
    stored = trainer.state.params["embed"]["embedding"][...]
    assert (stored.shape, tiny.held(stored)) == ((50264, tiny.WIDTH), 1 / 8)
    assert traffic(trainer.executables["step"]).total() < 10_000
    assert "stored as [50264, 16]" in str(trainer.plan)


@pytest.mark.parametrize("steps", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_last_batches_of_13_rows_and_of_one(steps):
    def loss_fn(model, batch):
        return tiny.token_losses(model, batch).mean()

    model = tiny.Tiny(layers=1, vocab=23)
    batches = [tiny.batches(1, rows, vocab=23)[0] for rows in (16, 13, 1)]
    config = tiny.config(3, tiny.TENSOR_PLAN, accumulate_steps=steps)
    trainer = ap.parallelize(model, ADAM, loss_fn, batches[0], mesh=tiny.DP_MP, config=config)
    one_device.assert_same_run(
        trainer, batches, one_device.train_nnx(model, loss_fn, ADAM, batches)
    )
    assert len(trainer.executables) == 3


def test_9_heads_on_two_devices_are_right_and_the_report_says_what_they_cost():
    sizes = {"hidden_size": 36, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 24}
    config = LlamaConfig(num_attention_heads=9, num_key_value_heads=3, **sizes)
    model, batches = nnx.jit(lambda: Llama(config, rngs=nnx.Rngs(0)))(), tiny.batches()
    options = {"mesh": tiny.DP_MP, "config": tiny.config(0, llama_plan(config))}
    trainer = ap.parallelize(model, ADAM, tiny.loss_fn, batches[0], **options)
    expected = one_device.train_nnx(model, tiny.plain_loss, ADAM, batches)
    one_device.assert_same_run(trainer, batches, expected)
    notes = "\n".join(trainer.plan.notes)
    assert "self_attn: reshape" in notes and "cannot keep dim 2 split 2 ways on mp" in notes
    sent = traffic(trainer.executables["step"]).total()
    assert sent == pytest.approx(trainer.plan.traffic_bytes, rel=0.1)


def test_padding_reaches_no_statistic_of_the_optimizer():
    model, x = tiny.linear(5, 3), np.random.default_rng(0).normal(size=(3, 7, 5))
    optimizer = optax.chain(optax.centralize(), optax.adafactor(0.1, min_dim_size_to_factor=2))

    def loss_fn(model, x):
        return jax.nn.logsumexp(model(x)).max()

    trainer = ap.parallelize(model, optimizer, loss_fn, x[0], config=tiny.config(3))
    one_device.assert_same_run(trainer, x, one_device.train_nnx(model, loss_fn, optimizer, x))
