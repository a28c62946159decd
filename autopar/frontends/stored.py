"""Models whose weights lie in files until the devices have room for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from autopar.frontends.base import Frontend, Hooks


@dataclass(frozen=True, eq=False)
class StoredModel:
    # A function that builds an NNX module, or a Linen module. It is traced, and never run.
    module: Any = field(repr=False)
    # For a Linen module, the shapes of its variables.
    variables: Any = field(repr=False)
    # For `Trainer.load_weights`. It has every parameter and mutable.
    weights: Mapping[str, Any] = field(repr=False)


class StoredFrontend(Frontend):
    """Starts from zeros, since drawing weights only to replace them takes long to compile."""

    def __init__(self, inner: Frontend) -> None:
        self._inner, self.existing = inner, None
        self.params, self.mutables, self.outline = inner.params, inner.mutables, inner.outline

    def initialize(self) -> tuple[Any, Any]:
        return jax.tree.map(jnp.zeros_like, (self.params, self.mutables))

    def apply(
        self,
        fn: Callable[[Any], Any],
        params: Any,
        mutables: Any,
        key: jax.Array,
        *,
        train: bool,
        hooks: Hooks,
    ) -> tuple[Any, Any]:
        return self._inner.apply(fn, params, mutables, key, train=train, hooks=hooks)

    def export(self, params: Any, mutables: Any, key: jax.Array) -> Any:
        return self._inner.export(params, mutables, key)
