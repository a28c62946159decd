import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import autopar as ap
from autopar.models import ResNet, ResNetConfig, resnet_plan
from benchmarks.hlo_traffic import traffic
from support.one_device import assert_same_run, by_path, train_linen, train_nnx

GRID = {"dp": 2, "mp": 4}
slow = pytest.mark.slow


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def config(plan):
    return {"mp_config": {"parallelize_plan": plan}}


def loss_fn(model, x):
    return jnp.mean(model(x) ** 2)


class ChannelsFirst(nnx.Module):
    """A conv of the user's own, which pads for itself."""

    def __init__(self, size, stride, padding, use_bias):
        self.stride, self.padding = stride, padding
        self.weight = nnx.Param(normal(4, 6, size, size) / size)
        self.bias = nnx.Param(normal(4, 1, 1)) if use_bias else 0

    def __call__(self, x):
        x = jnp.pad(x, [(0, 0)] * 2 + [(self.padding,) * 2] * 2)
        return jax.lax.conv(x, self.weight[...], (self.stride,) * 2, "VALID") + self.bias


class Net(nnx.Module):
    def __init__(self, conv, then=jax.nn.relu):
        self.conv1, self.then = conv, then

    def __call__(self, x):
        return self.then(self.conv1(x))


def conv(size, kind=nnx.Conv, inputs=6, **options):
    return nnx.jit(lambda: kind(inputs, 4, size, rngs=nnx.Rngs(0), **options))()


@pytest.fixture
def no_mesh_afterwards():
    yield
    ap.set_mesh(None)


@pytest.mark.parametrize(
    ("ids", "order", "size", "stride", "padding", "use_bias"),
    [
        ([0, 1], "NHWC", 3, 1, 1, True),
        ([[0, 1]], "NCHW", 2, 2, 0, True),
        ([[0, 1], [2, 3]], "NHWC", 4, 4, 0, False),
        ([0, 1], "NCHW", 5, 1, 2, False),
        pytest.param([[0, 1]], "NHWC", 5, 1, 2, True, marks=slow),
        pytest.param([0, 1], "NHWC", 1, 1, 0, False, marks=slow),
    ],
)
def test_conv_and_relu(ids, order, size, stride, padding, use_bias, no_mesh_afterwards):
    mesh, width = ap.ProcessMesh(ids, ["dp", "mp"][-np.ndim(ids) :]), order.index("W")
    if order == "NHWC":
        layer = conv((size, size), strides=stride, padding=padding, use_bias=use_bias)
        model, x = Net(layer), normal(4, 16, 32, 6)
    else:
        model, x = Net(ChannelsFirst(size, stride, padding, use_bias)), normal(4, 6, 16, 32)
    ap.set_mesh(mesh)
    plan, optimizer = config({"conv1": ap.ConvParallel()}), optax.adamw(1e-3)

    found, expected = ap.parallelize(model, optimizer, config=plan)(x), np.asarray(model(x))
    rows = np.split(expected, len(mesh.process_ids) // 2)
    for rank, part in enumerate(part for row in rows for part in np.split(row, 2, width)):
        np.testing.assert_allclose(ap.local_value(found, rank), part, atol=1e-5)

    trainer = ap.parallelize(model, optimizer, loss_fn, x, config=plan)
    grads = trainer.value_and_grad(x)[1]
    for path, grad in by_path(nnx.jit(nnx.grad(loss_fn))(model, x)).items():
        np.testing.assert_allclose(grads[path], grad, rtol=1e-6, atol=1e-6)
    assert_same_run(trainer, [x] * 2, train_nnx(model, loss_fn, optimizer, [x] * 2))
    assert set(traffic(trainer.executables["step"])) == {"all_reduce", *["permute"] * (padding > 0)}


def max_pool(x):
    return nnx.max_pool(x, (3, 3), (2, 2), "SAME")


def avg_pool(x):
    return nnx.avg_pool(x, (2, 2), (2, 2))


WIDTH, HEIGHT = ap.ConvParallel(), ap.ConvParallel(dim=0)
BOTH = [ap.ConvParallel(dim=0, mesh_dim="dp2"), WIDTH]
DEPTHWISE = {"inputs": 4, "feature_group_count": 4}
# The image, the layer's options, what follows it, its style, the mesh, and a device's output.
BEYOND = {
    "height": ((16, 6), {"strides": 2}, avg_pool, HEIGHT, GRID, (1, 1, 1)),
    "both": ((8, 16), {}, max_pool, BOTH, {"dp2": 2, "mp": 4}, (2, 2, 2)),
    "1d-dilated": ((32,), {"kernel_dilation": 3}, jnp.tanh, WIDTH, {"mp": 8}, (2, 4)),
    "3d": ((3, 8, 3), {}, jnp.tanh, ap.ConvParallel(dim=1), GRID, (1, 3, 2, 3)),
    "depthwise": ((4, 16), DEPTHWISE, jnp.tanh, WIDTH, {"idle": 2, "mp": 4}, (2, 4, 4)),
    "transposed": ((3, 8), {"kind": nnx.ConvTranspose, "strides": 2}, abs, WIDTH, GRID, (1, 6, 4)),
}


@pytest.mark.parametrize(
    "name", [n if n in ("both", "depthwise") else pytest.param(n, marks=slow) for n in BEYOND]
)
def test_other_geometries(name):
    image, options, then, style, mesh, local = BEYOND[name]
    model = Net(conv((3,) * len(image), **options), then)
    x, sgd = normal(2, *image, options.get("inputs", 6)), optax.sgd(1.0)
    trainer = ap.parallelize(model, sgd, loss_fn, x, mesh=mesh, config=config({"conv1": style}))
    assert ap.local_value(trainer(x)).shape == (*local, 4)
    assert_same_run(trainer, [x], train_nnx(model, loss_fn, sgd, [x]))
    assert set(traffic(trainer.executables["step"])) == {"all_reduce", "permute"}


class Transposing(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.normal(0.3), (3, 2, 2))
        numbers = ("NWC", "WIO", "NWC")
        return jax.lax.conv_general_dilated(x.mT, kernel, (1,), "SAME", None, None, numbers)


def test_linen_layers_stock_and_own():
    model = nn.Sequential([Transposing(), nn.relu, nn.Conv(2, (3,))])
    x, sgd = normal(2, 2, 16), optax.sgd(1.0)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    options = {"variables": variables, "mesh": GRID, "config": config({r"layers_\d": WIDTH})}
    assert ap.placements_of(ap.parallelize(model, sgd, **options)(x)) == [ap.Shard(0), ap.Shard(1)]
    trainer = ap.parallelize(model, sgd, loss_fn, x, **options)
    assert_same_run(trainer, [x], train_linen(model, variables, loss_fn, sgd, [x]))
    assert set(traffic(trainer.executables["step"])) == {"all_reduce", "permute"}


def test_a_resnet_trains_split_on_width():
    sizes = ResNetConfig(num_classes=3, features=4, depths=(1, 1))
    model = nnx.jit(lambda: ResNet(sizes, rngs=nnx.Rngs(0)))()
    x, sgd = normal(4, 16, 64, 3), optax.sgd(0.1)
    trainer = ap.parallelize(model, sgd, loss_fn, x, mesh=GRID, config=config(resnet_plan()))
    assert_same_run(trainer, [x], train_nnx(model, loss_fn, sgd, [x]))
    assert set(traffic(trainer.executables["step"])) == {"all_reduce", "permute"}
    nnx.jit(loss_fn)(model, x)
    found, expected = (m.blocks[1].second.norm.var[...] for m in (trainer.export(), model))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


class Stack(nnx.Module):
    def __init__(self):
        self.weights = nnx.Param(normal(2, 6, 4))

    def __call__(self, x):
        return x @ self.weights[0]


@pytest.mark.parametrize(
    ("layer", "plan", "message"),
    [
        (lambda: nnx.Linear(6, 4, rngs=nnx.Rngs(0)), {"conv1": WIDTH}, "is no convolution"),
        (Stack, {"conv1": WIDTH}, "runs no convolution over its input"),
        (lambda: conv((3, 3)), {"": WIDTH}, r"such as one of \['conv1'\]"),
        (lambda: conv((3, 3)), {"conv1": ap.ConvParallel(dim=2)}, "from -2 to 1, not 2"),
        (lambda: conv((3, 3)), {"conv1": [WIDTH, HEIGHT]}, "Styles conflict"),
        (lambda: conv((3, 3)), {"conv1": [WIDTH, ap.ColWiseParallel()]}, "Styles conflict"),
    ],
)
def test_refusals(layer, plan, message):
    x = normal(2, 8, 8, 6)
    with pytest.raises(ap.AutoparError, match=message):
        ap.parallelize(Net(layer()), optax.sgd(1.0), loss_fn, x, mesh=GRID, config=config(plan))
