"""NNX models."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from autopar.errors import AutoparError
from autopar.frontends.base import (
    Frontend,
    Hooks,
    abstract,
    call_in_scope,
    dotted,
    leaf_paths,
    rank_of,
    stream_key,
)
from autopar.styles.base import Hook, Module, Outline


class NnxFrontend(Frontend):
    def __init__(self, model: nnx.Module | Callable[[], nnx.Module]) -> None:
        self._model = model
        if isinstance(model, nnx.Module):
            parts = self._split()
            self.existing = parts[0], parts[2]
        else:
            parts, self.existing = jax.eval_shape(self._split), None
        self.params, self._rngs, self.mutables = abstract(parts)
        shapes = dict(zip(leaf_paths(self.params), (x.shape for x in jax.tree.leaves(self.params))))
        modules = _describe(self._merge(self.params, self._rngs, self.mutables), shapes)
        self.outline = Outline(modules, shapes)

    def _split(self) -> tuple[Any, Any, Any]:
        if isinstance(self._model, nnx.Module):
            model = self._model
        else:
            # The model's own sharding annotations would need a mesh with their names.
            with nnx.use_eager_sharding(False):
                model = self._model()
            if not isinstance(model, nnx.Module):
                raise AutoparError(
                    f"The model function returned a {type(model).__name__}. It must return an NNX "
                    "module; pass a Linen module to parallelize as it is."
                )
        # A copy, without what earlier calls sowed: that would grow with every step.
        with nnx.use_eager_sharding(False):
            model = nnx.clone(model)
        nnx.pop(model, nnx.Intermediate)
        self._graph, *parts = nnx.split(model, nnx.Param, nnx.RngState, ...)
        return parts[0], parts[1], parts[2]

    def _merge(self, *states: Any) -> nnx.Module:
        with nnx.use_eager_sharding(False):
            return nnx.merge(self._graph, *states, copy=True)

    def initialize(self) -> tuple[Any, Any]:
        graph = self._graph
        params, _, mutables = self._split()
        self._graph = graph
        # Metadata made anew, such as an initializer, would not compare equal to the first.
        structure = jax.tree.structure((self.params, self.mutables))
        return jax.tree.unflatten(structure, jax.tree.leaves((params, mutables)))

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
        model = self.export(params, mutables, key)
        if not train:
            model.eval()
        aliases: dict[int, list[str]] = {}
        for path, module in _walk(model):
            aliases.setdefault(id(module), []).append(path)
        for module in {id(module): module for _, module in _walk(model)}.values():
            paths = aliases[id(module)]
            module.__class__ = _scoped(module.__class__)
            module._autopar_site = _Site(paths[0], sum((hooks.get(p, ()) for p in paths), ()))
        with nnx.use_eager_sharding(False):
            result = fn(model)
        after = dict(nnx.to_flat_state(nnx.state(model)))
        kept = [after[path] for path, _ in nnx.to_flat_state(mutables)]
        return result, jax.tree.unflatten(jax.tree.structure(mutables), jax.tree.leaves(kept))

    def export(self, params: Any, mutables: Any, key: jax.Array) -> nnx.Module:
        def seeded(path: str, old: Any) -> jax.Array:
            stream, _, field = path.rpartition(".")
            if field != "key":
                return jnp.zeros(old.shape, old.dtype)
            new = stream_key(key, stream)
            return jax.random.split(new, old.shape) if old.shape else new

        leaves, structure = jax.tree.flatten(self._rngs)
        rngs = jax.tree.unflatten(structure, map(seeded, leaf_paths(self._rngs), leaves))
        return self._merge(params, rngs, mutables)


@dataclass(frozen=True)
class _Site:
    """Kept on the module, so that it follows it into `nnx.scan` and into jit's cache key."""

    path: str
    hooks: tuple[Hook, ...]


@functools.cache
def _scoped(cls: type) -> type:
    """A subclass whose public methods run in the module's scope. NNX itself opens none."""

    def wrap(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            site, bound = self._autopar_site, functools.partial(method, self)
            hooks = site.hooks if name == "__call__" else ()
            return call_in_scope(site.path, hooks, bound, *args, **kwargs)

        return scoped

    names = [n for n in dir(cls) if n == "__call__" or not (n[0] == "_" or hasattr(nnx.Module, n))]
    found = {name: inspect.getattr_static(cls, name) for name in names}
    methods = {name: wrap(name, fn) for name, fn in found.items() if inspect.isfunction(fn)}
    return type(cls)(cls.__name__, (cls,), methods, pytree=cls._pytree__is_pytree)  # type: ignore[attr-defined]


def _walk(node: Any, path: tuple[Any, ...] = (), above: Any = ()) -> Iterator[tuple[str, Any]]:
    """Each module under each of its paths. NNX's own walks visit a shared one once."""
    children: Any = ()
    if isinstance(node, nnx.Module):
        if id(node) in above:
            return
        yield dotted(path), node
        children, above = (
            sorted(vars(node).items(), key=lambda item: str(item[0])),
            (*above, id(node)),
        )
    elif isinstance(node, dict | list | tuple):
        children = node.items() if isinstance(node, dict) else enumerate(node)
    for name, child in children:
        yield from _walk(child, (*path, name), above)


def _describe(model: nnx.Module, shapes: Any) -> dict[str, Module]:
    paths = {id(node): dotted(path) for path, node in nnx.iter_graph(model)}
    modules = {}
    for path, module in _walk(model):
        own = {n: paths[id(v)] for n, v in vars(module).items() if isinstance(v, nnx.Param)}
        dims = {}
        if isinstance(module, nnx.LinearGeneral):
            outputs = rank_of(module.out_features)
            dims = {"out_dim": -outputs, "in_dim": -outputs - rank_of(module.in_features)}
        elif isinstance(module, nnx.Conv | nnx.ConvTranspose):
            dims = {"spatial_dims": rank_of(module.kernel_size)}
        own = {name: param for name, param in own.items() if param in shapes}
        modules[path] = Module(
            path, type(module).__name__, own, is_callable=callable(module), **dims
        )
    return modules
