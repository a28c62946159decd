"""Models that are awkward to cut, and short ways to put them on a pipeline."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import autopar as ap
from support.tiny import VOCAB, WIDTH, Block, batches, linear, loss_fn, normal


def mesh_of(**sizes):
    """On as few devices as it needs, which compiles sooner."""
    ids = np.arange(np.prod(list(sizes.values()))).reshape(list(sizes.values()))
    return ap.ProcessMesh(ids, list(sizes))


def piped(split_spec="blocks", mode="1F1B", degree=1, microbatches=4, **others):
    pp_config = {"split_spec": split_spec, "schedule_mode": mode, "vpp_degree": degree}
    return {"pp_config": pp_config, "accumulate_steps": microbatches, **others}


def make(model, mesh, config, optimizer=None, loss=loss_fn, batch=None):
    batch = batches(1)[0] if batch is None else batch
    return ap.parallelize(model, optimizer or optax.sgd(0.1), loss, batch, mesh=mesh, config=config)


def clipped_adamw():
    rate = optax.linear_schedule(3e-3, 1e-2, 2)
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate, eps=1e-4))


def devices_of(x):
    return sorted(device.id for device in x.sharding.device_set)


def embedding():
    return nnx.Embed(VOCAB, WIDTH, embedding_init=normal, rngs=nnx.Rngs(0))


class Skipping(nnx.Module):
    """Unlike layers, a mask, a long residual, an early loss, a frozen layer and a tied head."""

    def __init__(self):
        self.embed = embedding()
        self.blocks = nnx.List([Block(), linear(WIDTH, WIDTH), Block(), linear(WIDTH, WIDTH)])
        self.gain = nnx.Param(jnp.float32(0.3))
        self.unused = linear(2, 2)

    def __call__(self, ids):
        mask, first = (ids > 2)[..., None], self.embed(ids)
        early = self.blocks[0](first) * mask
        frozen = jax.lax.stop_gradient(self.blocks[1](early))
        x = self.blocks[3](self.blocks[2](frozen + early) * mask + first)
        return self.embed.attend(jnp.tanh(x + early) * jnp.exp(self.gain[...])), early


class Stacked(nnx.Module):
    """Layers under a scan, with batch statistics and dropout if asked for."""

    def __init__(self, layers=4, *, stateful=False):
        self.embed, self.head = embedding(), linear(WIDTH, VOCAB)
        self.blocks = nnx.vmap(lambda key: _StackedLayer(key, stateful))(
            jax.random.wrap_key_data(np.arange(2 * layers, dtype=np.uint32).reshape(-1, 2))
        )
        self.blocks.mix.kernel[...] = normal(None, (layers, WIDTH, WIDTH))

    def __call__(self, ids):
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(run(self.embed(ids), self.blocks))


class _StackedLayer(nnx.Module):
    def __init__(self, key, stateful):
        self.mix = linear(WIDTH, WIDTH)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=nnx.Rngs(0)) if stateful else None
        self.dropout = nnx.Dropout(0.25 * stateful, rngs=nnx.Rngs(key) if stateful else None)

    def __call__(self, x):
        return x + self.dropout(jnp.tanh(self.mix(x if self.norm is None else self.norm(x))))


class _LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + jnp.tanh(nn.Dense(WIDTH, kernel_init=normal, name="mix")(x)), None


class LinenStacks(nn.Module):
    """Two rematerialised layers, and then three under a scan that stacks them on dim 1."""

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(VOCAB, WIDTH, embedding_init=normal, name="embed")(ids)
        for index in range(2):
            x, _ = nn.remat(_LinenLayer)(name=f"h_{index}")(x)
        scanned = nn.scan(
            _LinenLayer, variable_axes={"params": 1}, split_rngs={"params": True}, length=3
        )
        x, _ = scanned(name="stack")(x, None)
        return nn.Dense(VOCAB, kernel_init=normal, name="head")(x)
