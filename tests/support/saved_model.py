"""A tiny model with every kind of state, whose sizes do not divide. The fixture is one of these."""

import hashlib

import jax
import numpy as np
import optax
from flax import nnx

import autopar as ap

LEVEL_3 = {"dp_config": {"sharding_level": 3}}
TENSOR_PARALLEL = {
    "dp_config": {"sharding_level": 1},
    "mp_config": {"parallelize_plan": {"up": ap.ColWiseParallel(), "down": ap.RowWiseParallel()}},
}


class Net(nnx.Module):
    def __init__(self, hidden=13, dtype=np.float32):
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(6, hidden, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.down = nnx.Linear(hidden, 2, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.down(self.drop(nnx.tanh(self.norm(self.up(x)))))


def loss_fn(model, batch):
    return ap.mean((model(batch["x"]) - batch["y"]) ** 2)


def batch(number, rows=16):
    x = np.random.default_rng(number).normal(size=(rows, 6)).astype(np.float32)
    return {"x": x, "y": np.sin(x[:, :2])}


def make(mesh=None, config=LEVEL_3, *, optimizer=None, seed=0, **options):
    optimizer = optimizer or optax.adamw(optax.linear_schedule(0.02, 0.01, 10))
    model = Net(**options)
    return ap.parallelize(model, optimizer, loss_fn, batch(0), mesh=mesh, config=config, seed=seed)


def losses(trainer, numbers):
    return [float(trainer.step(batch(number)).loss) for number in numbers]


def digest(trainer):
    """Of every bit that this process holds of the state."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(trainer.state):
        is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        for shard in (jax.random.key_data(leaf) if is_key else leaf).addressable_shards:
            total.update(np.array(shard.data).tobytes())
    return total.hexdigest()
