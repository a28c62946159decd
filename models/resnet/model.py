"""A ResNet of basic blocks, as in ResNet-18 and ResNet-34."""

import dataclasses

import jax
from flax import nnx

from autopar.errors import AutoparError
from autopar.models.config_checks import check_positive, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The defaults make ResNet-18."""

    num_classes: int = 1000
    num_channels: int = 3
    features: int = 64  # of the first stage; each later stage doubles them and halves the image
    depths: tuple[int, ...] = (2, 2, 2, 2)  # blocks in each stage
    momentum: float = 0.9  # of BatchNorm's running statistics

    def __post_init__(self) -> None:
        check_positive(self, "num_classes", "num_channels", "features")
        check_rate(self, "momentum")
        if not self.depths or min(self.depths) < 1:
            raise AutoparError(
                f"ResNetConfig.depths is {list(self.depths)}. Give each stage at least one block, "
                "as in [2, 2, 2, 2]."
            )


class ConvNorm(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, momentum: float, rngs: nnx.Rngs
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=nnx.initializers.he_normal(),
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=momentum, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class BasicBlock(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, momentum: float, rngs: nnx.Rngs
    ) -> None:
        self.first = ConvNorm(inputs, outputs, 3, stride, momentum, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, momentum, rngs)
        resizes = stride > 1 or inputs != outputs
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, momentum, rngs) if resizes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.second(jax.nn.relu(self.first(x)))
        return jax.nn.relu(branch + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """Maps images [batch, height, width, channels] to logits [batch, classes]."""

    def __init__(self, config: ResNetConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        features, blocks = config.features, []
        self.stem = ConvNorm(config.num_channels, features, 7, 2, config.momentum, rngs)
        for stage, depth in enumerate(config.depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(
                    BasicBlock(features, features * stride, stride, config.momentum, rngs)
                )
                features *= stride
        self.blocks = nnx.List(blocks)
        self.head = nnx.Linear(features, config.num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jax.nn.relu(self.stem(images))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))
