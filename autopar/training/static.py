"""Any pure function through the engine: `trace` to look at it, `to_static` to run it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from autopar.errors import AutoparError
from autopar.lowering.executable import Executable
from autopar.plan.partition import lower_reshards, partition
from autopar.plan.propagation import propagate
from autopar.plan.report import Plan, describe_program
from autopar.program.ir import Program
from autopar.program.stamps import current_stamp
from autopar.program.tracing import Traced, trace_program
from autopar.sharding.dispatch import no_ambient_mesh
from autopar.sharding.layout import Layout
from autopar.sharding.mesh import MeshLike, ProcessMesh, as_mesh, get_mesh
from autopar.sharding.partial_array import pieces_of, wrap
from autopar.sharding.tensors import locate, move
from autopar.training.arguments import Arguments, split_arguments


def trace(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Program:
    """The Program of `fn(*args, **kwargs)`. Arguments that are sharded pin its inputs."""
    with no_ambient_mesh():
        return _trace(fn, split_arguments(args, kwargs), None).program


def to_static(fn: Callable[..., Any], *, mesh: MeshLike | None = None) -> "StaticFunction":
    """Compile a pure function through the passes, once for each set of shapes and placements.

    Its pins are its sharded arguments and the `ap.reshard` calls in it. The mesh defaults to
    theirs, and then to `ap.get_mesh()`.
    """
    return StaticFunction(fn, None if mesh is None else as_mesh(mesh))


@dataclass(frozen=True)
class _Compiled:
    executable: Executable
    structure: Any
    names: list[str]


class StaticFunction:
    """Made by `ap.to_static`. It can be differentiated in reverse mode, and mapped."""

    def __init__(self, fn: Callable[..., Any], mesh: ProcessMesh | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._mesh = fn, mesh
        self._compiled: dict[Hashable, _Compiled] = {}
        self._latest: _Compiled | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = split_arguments(args, kwargs)
        if any(isinstance(x, jax.core.Tracer) for x in arguments.arrays):
            return self._call_traced(arguments)
        key = (arguments.key, tuple(map(locate, arguments.arrays)), self._mesh or get_mesh())
        if key not in self._compiled:
            with no_ambient_mesh():
                self._compiled[key] = self._compile(arguments)
        self._latest = compiled = self._compiled[key]
        program = compiled.executable.program
        assert program.mesh is not None
        mesh = program.mesh
        placed = zip(arguments.arrays, program.input_layouts)
        outputs = compiled.executable(*(pieces_of(move(x, mesh, layout)) for x, layout in placed))
        return compiled.structure.unflatten(
            wrap(x, mesh, layout) for x, layout in zip(outputs, program.output_layouts)
        )

    @property
    def plan(self) -> Plan:
        """That of the latest call."""
        if self._latest is None:
            raise AutoparError("The plan depends on the arguments, so call the function first.")
        positions = {name: index for index, name in enumerate(self._latest.names)}
        groups = {"arguments": list(positions.values())}
        return describe_program(self._latest.executable.program, positions, groups)

    @property
    def executables(self) -> dict[str, jax.stages.Compiled]:
        """One for each set of shapes and placements that it has been called with."""
        name = getattr(self._fn, "__name__", "function")
        return {
            f"{name}_{number + 1}" if number else name: compiled.executable.compiled
            for number, compiled in enumerate(self._compiled.values())
        }

    def _compile(self, arguments: Arguments) -> _Compiled:
        program, result = _trace(self._fn, arguments, self._mesh)
        lowered = lower_reshards(partition(propagate(program)))
        assert lowered.mesh is not None
        executable = Executable(lowered, lowered.mesh.jax_mesh, "static")
        return _Compiled(executable, jax.tree.structure(result), _names(arguments))

    def _call_traced(self, arguments: Arguments) -> Any:
        """Under a transformation, it is the function itself that is transformed.

        Differentiating the lowered program would lose custom derivatives.
        """
        args, kwargs = arguments.rebuild(arguments.arrays)
        return self._fn(*args, **kwargs)


def _trace(fn: Callable[..., Any], arguments: Arguments, mesh: ProcessMesh | None) -> Traced:
    given: dict[int, Layout] = {}
    for index, x in enumerate(arguments.arrays):
        here, layout = locate(x) or (None, None)
        mesh = mesh or here
        if layout is not None and here == mesh:
            given[index] = layout

    def call(*arrays: Any) -> Any:
        args, kwargs = arguments.rebuild(arrays)
        return fn(*args, **kwargs)

    program, result = trace_program(call, arguments.types, mesh, stamp=current_stamp())
    return Traced(program.replace(given=given), result)


def _names(arguments: Arguments) -> list[str]:
    """Such as "0.kernel" for a leaf of the first argument."""
    marked = arguments.rebuild([jax.ShapeDtypeStruct((), jnp.int32)] * len(arguments.arrays))
    return [
        jax.tree_util.keystr(path[1:], simple=True, separator=".")
        for path, leaf in jax.tree.flatten_with_path(marked)[0]
        if isinstance(leaf, jax.ShapeDtypeStruct)
    ]
