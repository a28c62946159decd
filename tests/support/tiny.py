"""A token model that compiles in a moment, in both Flax APIs, with its data and its plans."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import autopar as ap

VOCAB, WIDTH, HIDDEN, SEQ = 24, 16, 40, 6
DP, DP_MP = {"dp": 8}, {"dp": 4, "mp": 2}
TENSOR_PLAN = {
    "embed": ap.RowWiseParallel(),
    r"blocks[._]\d+\.up": ap.ColWiseParallel(),
    r"blocks[._]\d+\.down": ap.RowWiseParallel(),
    "head": ap.ColWiseParallel(),
}
SEQUENCE_PLAN = TENSOR_PLAN | {
    "embed": [ap.RowWiseParallel(), ap.SequenceParallelBegin()],
    r"blocks[._]\d+\.norm": ap.SequenceParallelEnable(),
    r"blocks[._]\d+\.down": [ap.RowWiseParallel(), ap.SequenceParallelBegin()],
    "head": [ap.ColWiseParallel(), ap.SequenceParallelEnd()],
}


def normal(key, shape, dtype=jnp.float32):
    """An initializer that needs no compiling, and gives one set of weights for each shape."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.3, shape), dtype)


def linear(inputs, outputs, **options):
    options = {"kernel_init": normal, "bias_init": normal} | options
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0), **options)


class Block(nnx.Module):
    def __init__(self, dropout=0.0, **options):
        self.norm = nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0))
        self.up = linear(WIDTH, HIDDEN, **options)
        self.down = linear(HIDDEN, WIDTH, **options)
        self.dropout = nnx.Dropout(dropout, rngs=nnx.Rngs(0) if dropout else None)

    def __call__(self, x):
        return x + self.down(self.dropout(jnp.tanh(self.up(self.norm(x)))))


class Tiny(nnx.Module):
    def __init__(self, layers=2, vocab=VOCAB, tied=False, **options):
        self.embed = nnx.Embed(vocab, WIDTH, embedding_init=normal, rngs=nnx.Rngs(0))
        self.blocks = nnx.List([Block(**options) for _ in range(layers)])
        self.head = None if tied else linear(WIDTH, vocab)

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(x) if self.head is None else self.head(x)


class LinenBlock(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        hidden = nn.Dense(HIDDEN, kernel_init=normal, name="up")(nn.LayerNorm(name="norm")(x))
        hidden = nn.Dropout(self.dropout, deterministic=not train)(jnp.tanh(hidden))
        return x + nn.Dense(WIDTH, kernel_init=normal, name="down")(hidden)


class LinenTiny(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, ids, train=False):
        x = nn.Embed(VOCAB, WIDTH, name="embed")(ids)
        for index in range(2):
            x = LinenBlock(self.dropout, name=f"blocks_{index}")(x, train)
        return nn.Dense(VOCAB, kernel_init=normal, name="head")(x)


def batches(count=3, rows=16, vocab=VOCAB, seed=0):
    """Rows have padding of unlike lengths, and rows 1::4 are all padding."""
    rng = np.random.default_rng(seed)

    def batch():
        ids, labels = rng.integers(vocab, size=(2, rows, SEQ), dtype=np.int32)
        mask = np.arange(SEQ) < rng.integers(1, SEQ + 1, (rows, 1))
        mask[1::4] = False
        return {"ids": ids, "labels": labels, "mask": mask}

    return [batch() for _ in range(count)]


def token_losses(model, batch, **options):
    logits = model(batch["ids"], **options)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])


def loss_fn(model, batch):
    return ap.mean(token_losses(model, batch), weights=batch["mask"])


def plain_loss(model, batch):
    """The same loss without autopar, for the reference."""
    return (token_losses(model, batch) * batch["mask"]).sum() / batch["mask"].sum()


def config(level=None, plan=None, **others):
    if level is not None:
        others["dp_config"] = {"sharding_level": level}
    if plan is not None:
        others["mp_config"] = {"parallelize_plan": plan}
    return others


def held(tree):
    """The share of a pytree's bytes that one device holds."""
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)
