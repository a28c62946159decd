"""Linen models."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import DenyList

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
from autopar.styles.base import Module, Outline


class LinenFrontend(Frontend):
    """`example(model)` runs the bound model on the example batch, if there is one."""

    def __init__(
        self, model: nn.Module, variables: Any, example: Callable[[Any], Any] | None, seed: int
    ) -> None:
        self._model, self._example, self._seed = model, example, seed
        self._seen: dict[str, nn.Module] = {}
        self._streams = {"params", "dropout"}
        if variables is not None:
            if not isinstance(variables, Mapping) or "params" not in variables:
                raise AutoparError(
                    "variables has no 'params' collection. Pass all that model.init returned, or "
                    "{'params': params}."
                )
            self.existing = _carried(variables)
            self.params, self.mutables = abstract(self.existing)
            if example is not None:
                jax.eval_shape(self._visit_modules, self.params, self.mutables)
        elif example is None:
            raise AutoparError(
                "A Linen module is initialised by running loss_fn on example_batch. Pass both, or "
                "pass variables=model.init(...)."
            )
        else:
            self.existing = None
            self.params, self.mutables = abstract(jax.eval_shape(self.initialize))
        shapes = dict(zip(leaf_paths(self.params), (x.shape for x in jax.tree.leaves(self.params))))
        self.outline = Outline(_describe(self._seen, shapes), shapes)
        self._streams |= {
            m.rng_collection for m in self._seen.values() if isinstance(m, nn.Dropout)
        }
        self._seen = {}

    def initialize(self) -> tuple[Any, Any]:
        assert self._example is not None
        key = jax.random.key(self._seed)
        with nn.intercept_methods(self._note_module):
            rngs = {"params": key, "dropout": stream_key(key, "dropout")}
            return _carried(nn.init(self._example, self._model)(rngs))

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
        def in_scope(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is None:
                return method(*args, **kwargs)
            path = dotted(context.module.path)
            wanted = hooks.get(path, ()) if context.method_name == "__call__" else ()
            return call_in_scope(path, wanted, method, *args, **kwargs)

        rngs = {name: stream_key(key, name) for name in sorted(self._streams)}
        with nn.intercept_methods(in_scope):
            run = nn.apply(fn, self._model, mutable=DenyList("params"))
            result, after = run({"params": params, **mutables}, rngs=rngs)
        kept = jax.tree.leaves(nn.unbox({name: after[name] for name in mutables}))
        return result, jax.tree.unflatten(jax.tree.structure(mutables), kept)

    def export(self, params: Any, mutables: Any, key: jax.Array) -> dict[str, Any]:
        return {"params": params, **mutables}

    def _visit_modules(self, params: Any, mutables: Any) -> None:
        assert self._example is not None
        with nn.intercept_methods(self._note_module):
            self.apply(self._example, params, mutables, jax.random.key(0), train=True, hooks={})

    def _note_module(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is not None:
            self._seen[dotted(context.module.path)] = context.module
        return method(*args, **kwargs)


def _carried(variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Parameters, and the other collections but for those of `sow`, whose tuples only grow."""

    def is_sown(collection: Any) -> bool:
        leaves = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
        return any(isinstance(leaf, tuple) for leaf in leaves)

    plain = jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, nn.Partitioned) else leaf,
        dict(variables),
        is_leaf=lambda node: isinstance(node, nn.Partitioned),
    )
    params = plain.pop("params", {})
    return params, {name: value for name, value in plain.items() if not is_sown(value)}


def _describe(seen: Mapping[str, nn.Module], shapes: Mapping[str, Any]) -> dict[str, Module]:
    owned: dict[str, dict[str, str]] = {path: {} for path in seen}
    for path in shapes:
        *parents, name = path.split(".")
        for depth in range(len(parents) + 1):
            owned.setdefault(dotted(parents[:depth]), {})
        owned[dotted(parents)][name] = path
    modules = {}
    for path, params in owned.items():
        module = seen.get(path)
        dims: dict[str, Any] = {}
        if isinstance(module, nn.DenseGeneral):
            outputs = rank_of(module.features)
            dims = {"out_dim": -outputs, "in_dim": -outputs - rank_of(module.axis)}
        elif isinstance(module, nn.Conv | nn.ConvTranspose):
            dims = {"spatial_dims": rank_of(module.kernel_size)}
        elif module is None and "kernel" in params:
            # With no example to run, the kernel's shape is all there is to go by.
            dims = {"spatial_dims": max(len(shapes[params["kernel"]]) - 2, 0)}
        modules[path] = Module(path, type(module).__name__ if module else "Module", params, **dims)
    return modules
