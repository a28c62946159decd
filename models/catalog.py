"""The models that a config can name, and how each is handed to `parallelize`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen, nnx

from autopar.errors import AutoparError
from autopar.models.gpt2.model import GPT2, GPT2Config
from autopar.models.gpt2.plan import gpt2_plan
from autopar.models.llama.config import LlamaConfig
from autopar.models.llama.model import Llama
from autopar.models.llama.plan import llama_plan
from autopar.models.pretrained import Pretrained
from autopar.models.resnet.model import ResNet, ResNetConfig
from autopar.models.resnet.plan import resnet_plan


@dataclasses.dataclass(frozen=True)
class Family:
    config: type  # a dataclass of the model's options
    model: Callable[..., Any]  # config, and `rngs=` if it takes them -> module
    plan: Callable[..., dict[str, Any]]  # config, sequence_parallel= -> parallelize_plan


def _resnet_plan(config: ResNetConfig, *, sequence_parallel: bool) -> dict[str, Any]:
    if sequence_parallel:
        raise AutoparError("A ResNet has no sequence to split. Use `parallelize_plan: expert`.")
    return resnet_plan()


FAMILIES = {
    "llama": Family(LlamaConfig, Llama, llama_plan),
    "gpt2": Family(GPT2Config, GPT2, lambda _, **options: gpt2_plan(**options)),
    "resnet": Family(ResNetConfig, ResNet, _resnet_plan),
}


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """NNX's metaclass hides a module's signature, so that of its `__init__` is read."""
    if isinstance(function, functools.partial):
        return parameters_of(function.func)
    if isinstance(function, type) and issubclass(function, nnx.Module):
        function = functools.partial(function.__init__, None)
    return inspect.signature(function).parameters


def without_weights(build: Callable[..., Any], seed: int) -> Any:
    """What `build` makes, in the form that lets `parallelize` create the weights sharded.

    That is a factory for an NNX module, and any other model as it is. Nothing is allocated.
    """
    takes_rngs = "rngs" in parameters_of(build)

    def factory() -> Any:
        return build(rngs=nnx.Rngs(seed)) if takes_rngs else build()

    maker = build.func if isinstance(build, functools.partial) else build
    if isinstance(maker, type) and issubclass(maker, nnx.Module):
        return factory  # Tracing a large one takes seconds.
    built = []
    jax.eval_shape(lambda: built.append(factory()))
    if isinstance(built[0], nnx.Module):
        return factory
    if isinstance(built[0], Pretrained):
        return built[0]
    if isinstance(built[0], linen.Module):
        return factory()  # Anew, in case the first one kept a traced value.
    raise AutoparError(
        f"The model function returned a {type(built[0]).__name__}. Return an NNX or a Linen module."
    )
