"""Checking a trainer against one device, and its replicas against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.program.evaluation import Environment, apply
from autopar.program.ir import PIN, Program
from autopar.sharding.layout import Layout
from autopar.sharding.tensors import put, unshard
from autopar.training.accumulation import Accumulation
from autopar.training.batches import inspect_batch
from autopar.training.objective import Objective, StepOutput
from autopar.training.programs import Programs
from autopar.training.state import Storage, TrainState, step_key

_TOLERANCE = 1e-4
# Accelerators multiply float32 in fewer bits by default, as amp does everywhere.
_LOW_PRECISION_TOLERANCE = 3e-2
# A gradient that is zero but for rounding is measured against this share of the largest one.
_NOISE_FLOOR = 1e-2


@dataclass(frozen=True)
class Verification:
    """Errors are relative: the largest difference over the largest magnitude on one device."""

    loss_error: float
    grad_errors: Mapping[str, float]
    # Leaves of the state whose copies differ between devices.
    diverged: tuple[str, ...]
    tolerance: float

    @property
    def ok(self) -> bool:
        errors = [self.loss_error, *self.grad_errors.values()]
        return not self.diverged and all(error <= self.tolerance for error in errors)

    def __repr__(self) -> str:
        errors = self.grad_errors
        worst = max(errors, key=lambda path: np.nan_to_num(errors[path], nan=np.inf), default=None)
        grads = f", gradients by at most {errors[worst]:.1e} ({worst})" if worst else ""
        replicas = f"differ in {', '.join(self.diverged)}" if self.diverged else "agree"
        return (
            f"{'ok' if self.ok else 'FAILED'}: the loss is off by {self.loss_error:.1e}{grads}; "
            f"the tolerance is {self.tolerance:.0e}; replicas {replicas}"
        )


def verify(
    programs: Programs,
    objective: Objective,
    stored: Sequence[jax.Array],
    batch: Any,
    output: StepOutput,
    grads: Mapping[str, jax.Array],
) -> Verification:
    leaves, batch_type = inspect_batch(batch)
    # No hooks, so that a style which swaps a module is checked against the module itself.
    plain = Objective(programs.frontend, objective.loss_fn, {}, programs.mesh, train=True)
    accumulation = Accumulation(plain, batch_type, programs.config.accumulate_steps)

    def reference(state: TrainState, batch: Any) -> Any:
        scale = state.loss_scale.scale if state.loss_scale else 1
        outcome = accumulation.gradients(
            state.params, state.mutables, step_key(state), batch, scale
        )
        return outcome.results.loss.value(), jax.tree.map(lambda grad: grad / scale, outcome.grads)

    program, _ = programs.trace(reference, batch_type.abstract())
    arrays = [*programs.storage.logical(stored), *leaves]
    loss, *expected = map(_on_host, _run_whole(program, arrays, programs.mesh.jax_mesh))
    floor = _NOISE_FLOOR * max((np.abs(grad).max(initial=0) for grad in expected), default=0)
    is_exact = jax.default_backend() == "cpu" and not any(map(_is_narrow, program.ops))
    return Verification(
        _error(_on_host(output.loss), loss, 0),
        {path: _error(_on_host(grads[path]), want, floor) for path, want in zip(grads, expected)},
        _diverged(programs.storage, stored),
        _TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE,
    )


def _run_whole(program: Program, arrays: Sequence[Any], mesh: jax.sharding.Mesh) -> list[jax.Array]:
    def run(level: Program, *args: Any) -> list[Any]:
        values = Environment(zip(level.inputs, args))
        for op in level.body:
            operands = [values[value] for value in op.inputs]
            values.update(zip(op.outputs, operands if op.name == PIN else apply(op, operands, run)))
        return [values[value] for value in level.outputs]

    if all(op.name != "shard_map" for op in program.ops):  # the model's regions need their mesh
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("one",))
    where = Layout.replicated(0).sharding(mesh)
    read = {value for op in program.body for value in op.inputs} | set(program.outputs)
    # The optimizer's state is not read, and might not fit.
    args = [
        put(unshard(x).addressable_data(0), where) if value in read else None
        for x, value in zip(arrays, program.inputs)
    ]
    return jax.jit(lambda *args: run(program, *args))(*args)


def _diverged(storage: Storage, stored: Sequence[jax.Array]) -> tuple[str, ...]:
    mesh = storage.mesh.jax_mesh

    def differs(block: jax.Array, layout: Layout) -> jax.Array:
        if jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
            block = jax.random.key_data(block)
        copies = tuple(n for axis, n in enumerate(mesh.axis_names) if axis not in layout.axes)
        bits = jnp.atleast_1d(block).view(jnp.uint8)
        found = jnp.any(jax.lax.pmax(bits, copies) != bits)
        return jax.lax.pmax(found.astype(jnp.int32), mesh.axis_names)

    check = jax.shard_map(
        lambda *blocks: list(map(differs, blocks, storage.layouts)),
        mesh=mesh,
        in_specs=tuple(layout.spec(mesh.axis_names) for layout in storage.layouts),
        out_specs=jax.sharding.PartitionSpec(),
        check_vma=False,
    )
    paths = [
        jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(storage.shapes)[0]
    ]
    return tuple(f"state{path}" for path, found in zip(paths, jax.jit(check)(*stored)) if found)


def _is_narrow(op: Any) -> bool:
    return any(value.aval.dtype in (jnp.bfloat16, jnp.float16) for value in op.outputs)


def _on_host(x: jax.Array) -> np.ndarray:
    return np.asarray(unshard(x), np.complex128 if jnp.iscomplexobj(x) else np.float64)


def _error(found: np.ndarray, expected: np.ndarray, floor: float) -> float:
    scale = max(np.abs(expected).max(initial=0), floor, np.finfo(np.float32).tiny)
    return float(np.abs(found - expected).max(initial=0) / scale)
