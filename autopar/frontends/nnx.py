"""The frontend of NNX models: a module, or the function that builds one, as a pure function."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autopar.errors import AutoparError
from autopar.frontends.base import (
    Form,
    Frontend,
    Hooks,
    Snapshot,
    abstract,
    as_arrays,
    by_path,
    dotted,
    leaf_paths,
    rank_of,
    restructured,
    stream_key,
)
from autopar.frontends.nnx_scopes import scoped, walk
from autopar.frontends.patching import patched
from autopar.styles.base import Module, Outline

# The names under which the pass that is being traced has sown.
_sown_names: ContextVar[set[str] | None] = ContextVar("sown_names", default=None)


class NotNnxError(Exception):
    """The model's function builds something else."""


class NnxFrontend(Frontend):
    """A form's `graph` is the GraphDef and the shapes of the random streams."""

    def __init__(self, model: nnx.Module | Callable[[], nnx.Module]) -> None:
        self._model = model

        def first_look() -> Snapshot:
            module = self._module()
            first = _split(module)
            shapes = {path: jnp.shape(x) for path, x in by_path(first.params).items()}
            self.outline = Outline(_describe(module, shapes), shapes)
            return first

        is_built = isinstance(model, nnx.Module)
        self.form, *variables = first_look() if is_built else jax.eval_shape(first_look)
        self.existing = as_arrays(tuple(variables)) if is_built else None
        self.params, self.mutables = abstract(variables)
        self._structure = jax.tree.structure((self.params, self.mutables))

    def _module(self) -> nnx.Module:
        is_eager = nnx.using_eager_sharding()
        # The model's own sharding annotations would need a mesh with their names.
        with nnx.use_eager_sharding(False):
            model = self._model if isinstance(self._model, nnx.Module) else self._model()
            if not isinstance(model, nnx.Module):
                raise NotNnxError
            _refuse_mutable_arrays(model)
            # A copy, without what earlier calls sowed: that would grow with every step.
            model = nnx.clone(model)
        nnx.pop(model, nnx.Intermediate)
        if not isinstance(self._model, nnx.Module):
            # The setting is part of a variable's pytree, which must match a plain model's.
            for _, node in nnx.iter_graph(model):
                if isinstance(node, nnx.Variable) and "out_sharding" not in node.get_metadata():
                    node._var_metadata["eager_sharding"] = is_eager
        return model

    def initialize(self) -> tuple[Any, Any]:
        # Metadata made anew, such as an initializer, would not compare equal to the first.
        return jax.tree.unflatten(self._structure, jax.tree.leaves(_split(self._module())))

    def run(
        self,
        fn: Callable[[Any], Any],
        model: Snapshot,
        key: jax.Array,
        *,
        train: bool,
        hooks: Hooks | None,
    ) -> tuple[Any, Snapshot]:
        module = self.build(model, key)
        if not train:
            module.eval()
        attributes = _attributes(module)
        scopes = contextlib.nullcontext() if hooks is None else scoped(module, hooks)
        with nnx.use_eager_sharding(False), _dropping_sown(module, model.mutables), scopes:
            result = fn(module)
        form, params, mutables = _split(module)
        is_alike = leaf_paths(mutables) == leaf_paths(model.mutables)
        if is_alike and form.attributes == attributes:
            form, mutables = model.form, restructured(mutables, model.mutables)
        elif not train:  # the mode that was set above is no change of the model's
            changed = dict(form.attributes.items() - attributes.items())
            form = Form({**model.form.attributes, **changed}, form.graph)
        return result, Snapshot(form, restructured(params, model.params), mutables)

    def build(self, model: Snapshot, key: jax.Array) -> nnx.Module:
        def seeded(path: str, old: Any) -> jax.Array:
            stream, _, field = path.rpartition(".")
            if field != "key":
                return jnp.zeros(old.shape, old.dtype)
            new = stream_key(key, stream)
            return jax.random.split(new, old.shape) if old.shape else new

        graph, streams = model.form.graph
        leaves, structure = jax.tree.flatten(streams)
        rngs = jax.tree.unflatten(structure, map(seeded, leaf_paths(streams), leaves))
        with nnx.use_eager_sharding(False):
            return nnx.merge(graph, model.params, rngs, model.mutables, copy=True)


def _refuse_mutable_arrays(model: nnx.Module) -> None:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and (node.ref or node.hijax):
            raise AutoparError(
                f"The variable {dotted(path)!r} is a jax.Ref or a hijax variable, "
                "which cannot be sharded. Pass nnx.with_vars(model, ref=False, hijax=False)."
            )


def _split(model: nnx.Module) -> Snapshot:
    # NNX takes an array for data, but a traced one for a static attribute.
    for _, module in walk(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer) and not module._pytree__nodes.get(name, True):
                nnx.Module.__setattr__(module, name, nnx.data(value))
    graph, *states = nnx.split(model, nnx.Param, nnx.RngState, ...)
    params, rngs, mutables = states[0], states[1], states[2]
    return Snapshot(Form(_attributes(model), (graph, abstract(rngs))), params, mutables)


def _attributes(model: nnx.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): text
        for path, module in walk(model)
        for name, value in vars(module).items()
        if (text := _as_text(value)) is not None
    }


def _as_text(value: Any) -> str | None:
    """Spell an immutable Python value.

    As text, NaN equals itself, and so does a lambda made anew.
    """
    if isinstance(value, int | float | str | None | Enum | type | np.generic | np.dtype):
        return repr(value)
    if isinstance(value, tuple):
        return repr([*map(_as_text, value)])
    if isinstance(name := getattr(value, "__qualname__", None), str):
        return f"{name} {getattr(getattr(value, '__code__', None), 'co_firstlineno', '')}"
    return None


@contextlib.contextmanager
def _dropping_sown(model: nnx.Module, mutables: Any) -> Iterator[None]:
    """Intermediates last for one pass, and so do sown tuples of any type, which only grow."""
    names: set[str] = set()
    token = _sown_names.set(names)
    try:
        with patched(nnx.Module, "sow", _noting_names):
            yield
    finally:
        _sown_names.reset(token)
    held = {path for path, _ in nnx.to_flat_state(mutables)}

    def is_sown(path: Any, x: Any) -> bool:
        is_new = isinstance(x, nnx.Variable) and path[-1] in names and path not in held
        return isinstance(x, nnx.Intermediate) or (is_new and isinstance(x.get_value(), tuple))

    nnx.pop(model, is_sown)


def _noting_names(sow: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sow)
    def wrapper(self: Any, variable_type: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if (names := _sown_names.get()) is not None:
            names.add(name)
        return sow(self, variable_type, name, *args, **kwargs)

    return wrapper


def _describe(model: nnx.Module, shapes: Any) -> dict[str, Module]:
    paths = {id(node): dotted(path) for path, node in nnx.iter_graph(model)}
    modules = {}
    for path, module in walk(model):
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
