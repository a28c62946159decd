"""The linear layer that every part of a Llama uses."""

from flax import nnx

from autopar.models.llama.config import LlamaConfig


def projection(inputs: int, outputs: int, config: LlamaConfig, rngs: nnx.Rngs) -> nnx.Linear:
    init = nnx.initializers.normal(config.initializer_range)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)
