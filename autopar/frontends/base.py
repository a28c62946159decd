"""What the trainer needs of a model, whichever API it is written in."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from autopar.program.stamps import path_scope
from autopar.styles.base import Hook, Outline

Hooks = Mapping[str, tuple[Hook, ...]]


class Frontend(ABC):
    # Pytrees of ShapeDtypeStruct. `params` has the structure that the optimizer sees.
    params: Any
    mutables: Any
    # The dotted path of each leaf of `params`, in order, is a key of `outline.shapes`.
    outline: Outline
    # The parameters and mutables, if the model came with them. Otherwise `initialize` makes them.
    existing: tuple[Any, Any] | None

    @abstractmethod
    def initialize(self) -> tuple[Any, Any]:
        """New parameters and mutables. It runs under jit, so that they are born sharded."""

    @abstractmethod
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
        """`fn(model)` and the mutables afterwards. Ops are stamped with their module's path."""

    @abstractmethod
    def export(self, params: Any, mutables: Any, key: jax.Array) -> Any:
        """The model in the form that its API's users expect."""


def stream_key(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)


def call_in_scope(
    path: str, hooks: Sequence[Hook], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    for hook in reversed(hooks):
        method = partial(hook, method)
    with path_scope(path):
        return method(*args, **kwargs)


def dotted(parts: Sequence[Any]) -> str:
    return ".".join(map(str, parts))


def leaf_paths(tree: Any) -> list[str]:
    """Each leaf's keys, without the attribute through which a Flax variable holds its array."""
    paths = []
    for keys, _ in jax.tree.flatten_with_path(tree)[0]:
        named = [key for key in keys if not isinstance(key, jax.tree_util.GetAttrKey)]
        paths.append(jax.tree_util.keystr(tuple(named), simple=True, separator="."))
    return paths


def abstract(tree: Any) -> Any:
    """Shapes and dtypes alone: no weak types and no shardings."""

    def bare(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(aval.shape, dtype)

    return jax.tree.map(bare, tree)


def rank_of(features: Any) -> int:
    """How many dims a layer's `features`, `axis` or `kernel_size` stands for."""
    return len(features) if isinstance(features, Sequence) else 1
