"""Flax's own layers and lifted transforms, unmodified, under tensor parallelism and level 3."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from benchmarks.hlo_traffic import traffic
from support import one_device, tiny

ROWS = np.random.default_rng(0).normal(size=(3, 8, 6, 16)).astype(np.float32)
SGD = optax.sgd(0.1, momentum=0.9)
HEADS = {r".*(query|key|value)": ap.ColWiseParallel(), r"(.*\.)?out": ap.RowWiseParallel()}
MLP = {r".*up": ap.ColWiseParallel(), r".*down": ap.RowWiseParallel()}


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadDotProductAttention(2)(nn.RMSNorm()(x), mask=np.tri(6)[None, None])
        return x + nn.Dense(16, name="down")(nn.gelu(nn.Dense(24, name="up")(x))), None


class ScannedLinen(nn.Module):
    remat: bool = False

    @nn.compact
    def __call__(self, x):
        layer = nn.remat(Layer) if self.remat else Layer
        stack = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return stack(name="layers")(x, None)[0]


class SetupLinen(nn.Module):
    def setup(self):
        self.up = nn.Dense(24, kernel_init=nn.with_partitioning(tiny.normal, (None, "model")))
        self.down, self.unused = nn.Dense(16), self.param("unused", tiny.normal, (5,))
        self.gain = self.param("gain", nn.initializers.ones, ())

    def __call__(self, x):
        hidden = self.up(x)
        self.sow("intermediates", "hidden", hidden)
        return jax.lax.cond(x.sum() > 0, jnp.sin, jnp.tanh, self.down(hidden)) * self.gain


class ScannedNnx(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda _: tiny.Block())(jnp.arange(3))

    def __call__(self, x):
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return run(x, self.blocks)


def attention():
    return nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))


def recurrent():
    return nn.RNN(nn.OptimizedLSTMCell(8))


def adapted():
    layers = (
        nnx.LoRALinear(16, 8, lora_rank=2, rngs=nnx.Rngs(0)),
        nnx.GroupNorm(8, 2, rngs=nnx.Rngs(0)),
    )
    return nnx.Sequential(layers[0], jnp.tanh, layers[1])


def loss_fn(model, x):
    return jnp.sin(model(x)).mean()


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("build", "plan", "options"),
    [
        pytest.param(attention, HEADS, {}, id="attention"),
        pytest.param(ScannedLinen, HEADS | MLP, {"recompute": "full"}, id="linen-scan"),
        pytest.param(lambda: ScannedLinen(True), HEADS | MLP, {}, id="linen-remat", marks=slow),
        pytest.param(ScannedNnx, MLP, {"accumulate_steps": 2}, id="nnx-scan"),
        pytest.param(SetupLinen, MLP, {}, id="setup"),
        pytest.param(recurrent, {r"cell\.i.": ap.ColWiseParallel()}, {}, id="lstm", marks=slow),
        pytest.param(adapted, {"layers.0": ap.ColWiseParallel()}, {}, id="lora", marks=slow),
    ],
)
def test_numbers_shards_and_traffic(build, plan, options):
    model, variables = build(), None
    if isinstance(model, nn.Module):
        variables = jax.jit(model.init)(jax.random.key(0), ROWS[0])
        expected = one_device.train_linen(model, nn.unbox(variables), loss_fn, SGD, ROWS)
    else:
        expected = one_device.train_nnx(model, loss_fn, SGD, ROWS)
    config = tiny.config(3, plan, **options)
    trainer = ap.parallelize(
        model, SGD, loss_fn, ROWS[0], mesh=tiny.DP_MP, config=config, variables=variables
    )
    one_device.assert_same_run(trainer, ROWS, expected)
    assert tiny.held(trainer.state.params) < 0.2
    assert not trainer.plan.unknown_ops
    sent = traffic(trainer.executables["step"]).total()
    assert sent == pytest.approx(trainer.plan.traffic_bytes, rel=0.1)
