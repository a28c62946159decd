"""A Llama small enough to train in a test, with its batches and two spellings of its loss."""

import numpy as np
import optax
from flax import nnx

import autopar as ap
from autopar.models import Llama, LlamaConfig


def build(**changes):
    sizes = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = LlamaConfig(**sizes | changes)
    return nnx.jit(lambda: Llama(config, rngs=nnx.Rngs(0)))()


def batches(count=2, rows=8, seq=12):
    tokens = np.random.default_rng(0).integers(23, size=(count, 2, rows, seq), dtype=np.int32)
    return [{"ids": ids, "labels": labels} for ids, labels in tokens]


def loss_fn(model, batch):
    logits, router_loss = model(batch["ids"], return_router_loss=True)
    return ap.mean(ap.softmax_cross_entropy(logits, batch["labels"])) + ap.mean(router_loss)


def plain_loss(model, batch):
    logits, router_loss = model(batch["ids"], return_router_loss=True)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses.mean() + router_loss.mean()
