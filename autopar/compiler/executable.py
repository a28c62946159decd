"""A lowered Program as one jitted function."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from autopar.compiler.callbacks import Callbacks
from autopar.compiler.interpreter import Interpreter
from autopar.compiler.options import compiler_options, cpu_workarounds, is_layer_loop, platform_of
from autopar.compiler.pacing import pace_reductions
from autopar.ops.base import Target, lowering_for
from autopar.ops.experts.op import EXPERTS_GRAD
from autopar.ops.float8 import FLOAT8_DOT, warn_of_wide_products
from autopar.program.ir import Program, Value
from autopar.sharding.blocks import mesh_sizes
from autopar.sharding.cpu_ordering import collectives_in_order
from autopar.sharding.dispatch import no_ambient_mesh, throttle
from autopar.sharding.layout import Layout

_GPUS_PER_HOST = 8


def stored_type(value: Value, layout: Layout, mesh: jax.sharding.Mesh) -> jax.ShapeDtypeStruct:
    """Return how a value lies on the devices between calls: padded, and in pieces if partial."""
    sizes = mesh_sizes(mesh)
    shape = layout.stack_shape(sizes) + layout.padded_shape(value.shape, sizes)
    sharding = _sharding(value, layout, mesh)
    return jax.ShapeDtypeStruct(
        shape, value.aval.dtype, sharding=sharding, weak_type=value.aval.weak_type
    )


def _sharding(value: Value, layout: Layout, mesh: jax.sharding.Mesh) -> jax.sharding.NamedSharding:
    if value.is_on_host:
        return layout.sharding(mesh).with_memory_kind("pinned_host")
    return layout.sharding(mesh)


class Runnable(Protocol):
    """A whole program's `Executable`, or the runner of a pipeline's tasks."""

    input_types: list[jax.ShapeDtypeStruct]

    @property
    def parts(self) -> dict[str, "Executable"]:
        """Its executables by name, those of other processes included."""

    def compile(self) -> dict[str, jax.stages.Compiled]:
        """Compile all that this process runs, and return that by name."""

    def __call__(self, *args: Any) -> list[jax.Array]: ...


def _is_packed(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.number) and jax.dtypes.itemsize_bits(dtype) < 8


class Executable:
    """Takes and returns flat lists of arrays in their `stored_type`. It compiles on first use."""

    def __init__(
        self,
        program: Program,
        mesh: jax.sharding.Mesh,
        name: str,
        donate: Sequence[int] = (),
        target: Target | None = None,
    ) -> None:
        self.program, self.name, self._target = program, name, target
        self.input_types = [
            stored_type(value, layout, mesh)
            for value, layout in zip(program.inputs, program.input_layouts)
        ]
        # JAX's check of a compiled function's layouts refuses every array of int4 and the like.
        self._has_packed_inputs = any(_is_packed(stored.dtype) for stored in self.input_types)
        platform = self._platform = platform_of(mesh)
        self._spans_cpus = platform == "cpu" and mesh.size > 1
        is_one_host = mesh.size <= _GPUS_PER_HOST
        options = compiler_options(
            platform,
            has_layer_loop=any(map(is_layer_loop, program.ops)),
            has_experts=any(op.name == EXPERTS_GRAD for op in program.ops),
            has_local_float8=is_one_host and any(op.name == FLOAT8_DOT for op in program.ops),
        )
        if platform == "gpu":
            program = pace_reductions(program)
        if platform == "cpu":
            options |= cpu_workarounds(program)
        self.callbacks = Callbacks(program)
        run: Any = partial(Interpreter(mesh).call, self.callbacks.program)
        run.__name__ = name
        self.jitted = jax.jit(
            run,
            in_shardings=[stored.sharding for stored in self.input_types],
            out_shardings=[
                _sharding(value, layout, mesh)
                for value, layout in zip(program.outputs, program.output_layouts)
            ],
            donate_argnums=tuple(donate),
            compiler_options=options or None,
        )

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        with no_ambient_mesh(), lowering_for(self._target):
            lowered = self.jitted.lower(*self.input_types)
            with collectives_in_order() if self._spans_cpus else nullcontext():
                compiled = lowered.compile()
        if self._platform == "gpu":
            warn_of_wide_products(self.program, compiled)
        return compiled

    @property
    def parts(self) -> dict[str, "Executable"]:
        return {self.name: self}

    def compile(self) -> dict[str, jax.stages.Compiled]:
        return {self.name: self.compiled}

    def __call__(self, *args: Any) -> list[jax.Array]:
        # `jitted` finds the same executable in JAX's cache, lowered for the same target.
        compiled = self.compiled
        with no_ambient_mesh():
            results = (self.jitted if self._has_packed_inputs else compiled)(*args)
        if results:
            throttle(results[-1])  # a step's loss, which no later step donates
        return results
