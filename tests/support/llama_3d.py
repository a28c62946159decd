"""The Llama of configs/llama_3d.yaml, smaller, and its losses on one device, op by op."""

import functools

import jax
import numpy as np
import optax
from flax import nnx

import autopar as ap
from autopar.models import Llama, LlamaConfig, llama_plan
from support.tiny import VOCAB, batches, loss_fn, plain_loss

CONFIG = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
)
BATCHES = batches(10)


def model():
    """Its weights come from NumPy, which saves compiling the initialisers."""
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(CONFIG, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)

    def weights(x):
        return rng.normal(x.ndim == 1, 0.15, x.shape).astype(x.dtype)

    return nnx.merge(graph, jax.tree.map(weights, state))


def optimizer():
    rate = optax.linear_schedule(1e-3, 1e-2, 5)
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate))


@functools.cache
def eager_losses():
    graph, params = nnx.split(model())
    adamw = optimizer()
    state, losses = adamw.init(params), []
    with jax.disable_jit():
        for batch in BATCHES:
            loss_of = jax.value_and_grad(lambda p, batch: plain_loss(nnx.merge(graph, p), batch))
            loss, grads = loss_of(params, batch)
            assert optax.tree.norm(grads) > 0.5  # so the clipping acts
            updates, state = adamw.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            losses.append(float(loss))
    return losses


def losses_on(mesh, **config):
    config["dp_config"] = {"sharding_level": 1}
    config["mp_config"] = {"parallelize_plan": llama_plan(CONFIG)}
    trainer = ap.parallelize(model(), optimizer(), loss_fn, BATCHES[0], mesh=mesh, config=config)
    return trainer, [float(trainer.step(b).loss) for b in ap.shard_dataloader(BATCHES, trainer)]
