"""Small models of kinds that the planner was not tuned on, each with a loss and a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import autopar as ap

RANDOM = np.random.default_rng(0)


class Case(NamedTuple):
    model: Any
    loss_fn: Callable
    batch: dict


def ids(limit, *shape):
    return RANDOM.integers(limit, size=shape, dtype=np.int32)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def token_loss(model, batch):
    logits = model(batch["ids"])
    return ap.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]))


def squared_error(model, batch):
    return ap.mean((model(batch["x"]) - batch["y"]) ** 2)


class Block(nnx.Module):
    def __init__(self, width, hidden, rngs):
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Stack(nnx.Module):
    def __init__(self, layers, width, hidden):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([Block(width, hidden, rngs) for _ in range(layers)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def stack(layers=2, width=16, hidden=32, rows=16):
    batch = {"x": floats(rows, width), "y": floats(rows, width)}
    return Case(Stack(layers, width, hidden), squared_error, batch)


def abstract_stack(layers, width, hidden, *rows):
    x = jax.ShapeDtypeStruct((*rows, width), jnp.float32)
    return Case(lambda: Stack(layers, width, hidden), squared_error, {"x": x, "y": x})


class Lstm(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(40)(nn.RNN(nn.OptimizedLSTMCell(16))(nn.Embed(40, 16)(ids)))


def lstm():
    return Case(Lstm(), token_loss, {"ids": ids(40, 8, 5), "labels": ids(40, 8, 5)})


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.relu(nn.GroupNorm(2)(nn.Conv(8, (3, 3))(x)))
        low = nn.relu(nn.Conv(16, (3, 3))(nn.max_pool(skip, (2, 2), (2, 2))))
        up = nn.ConvTranspose(8, (2, 2), (2, 2))(low)
        return nn.Conv(3, (3, 3))(jnp.concatenate([up, skip], -1))


def unet():
    """Too few images to give each device one."""
    return Case(UNet(), squared_error, {"x": floats(2, 32, 32, 3), "y": floats(2, 32, 32, 3)})


class EncoderDecoder(nn.Module):
    @nn.compact
    def __call__(self, source, target):
        embed = nn.Embed(50, 16)
        memory = embed(source)
        memory += nn.MultiHeadAttention(4)(nn.LayerNorm()(memory))
        x = embed(target)
        x += nn.MultiHeadAttention(4)(x, mask=nn.make_causal_mask(target))
        x += nn.MultiHeadAttention(4)(x, memory)
        return embed.attend(x)


def encoder_decoder():
    def loss_fn(model, batch):
        logits = model(batch["source"], batch["ids"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return ap.mean(losses, weights=batch["labels"] > 5)

    batch = {"source": ids(50, 8, 6), "ids": ids(50, 8, 4), "labels": ids(50, 8, 4)}
    return Case(EncoderDecoder(), loss_fn, batch)


class Recommender(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table = nnx.Embed(100_003, 16, rngs=rngs)
        self.head = nnx.Linear(48, 1, rngs=rngs)

    def __call__(self, items):
        return self.head(self.table(items).reshape(len(items), -1))


def recommender():
    return Case(Recommender(), squared_error, {"x": ids(100_003, 32, 3), "y": floats(32, 1)})
