"""Checking a trainer against one device, and its replicas against each other."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.frontends.base import by_path
from autopar.program.ir import Program
from autopar.sharding.layout import Layout
from autopar.sharding.tensors import unshard
from autopar.step.batches import inspect_batch
from autopar.step.builder import StepBuilder, exact_dots
from autopar.step.objective import Clock, Microbatch, Objective, StepOutput
from autopar.step.train_state import StateLayout, TrainState, step_key
from autopar.training.reference import expected_step, to_host, untrained

_TOLERANCE = 1e-4
# With amp, or a model that computes in fewer than 32 bits.
_LOW_PRECISION_TOLERANCE = 3e-2
# FP8 rounds a gradient by up to an eighth, and does so again in each product that it passes.
_FLOAT8_TOLERANCE = 0.25
# Copies that devices each work out for themselves may differ by this many roundings.
_REPLICA_ROUNDINGS = 4
# A gradient that is zero but for rounding is measured against this share of the largest one, and
# such a value of `aux` or of the state against this number.
_NOISE_FLOOR = 1e-2


@dataclass(frozen=True)
class Verification:
    """Errors are relative: the largest difference over the largest magnitude on one device."""

    loss_error: float
    grad_errors: Mapping[str, float]
    # Leaves of the state whose copies differ between devices.
    diverged: tuple[str, ...]
    tolerance: float
    aux_errors: Mapping[str, float] = field(default_factory=dict)
    # Of the variables, as the forward pass leaves them.
    state_errors: Mapping[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        errors = [self.loss_error, *(x for group in self._groups.values() for x in group.values())]
        return not self.diverged and all(error <= self.tolerance for error in errors)

    @property
    def _groups(self) -> dict[str, Mapping[str, float]]:
        return {"gradients": self.grad_errors, "aux": self.aux_errors, "state": self.state_errors}

    def __repr__(self) -> str:
        others = ""
        for name, errors in self._groups.items():
            if errors:
                worst = list(errors)[np.argmax(list(errors.values()))]  # NaN counts as largest
                others += f", {name} by at most {errors[worst]:.1e} ({worst})"
        replicas = f"differ in {', '.join(self.diverged)}" if self.diverged else "agree"
        return (
            f"{'ok' if self.ok else 'FAILED'}: the loss is off by {self.loss_error:.1e}{others}; "
            f"the tolerance is {self.tolerance:.0e}; replicas {replicas}"
        )


def verify(
    builder: StepBuilder,
    before: TrainState,
    after: TrainState,
    batch: Any,
    output: StepOutput,
    grads: Sequence[jax.Array],
    *,
    objective: Objective,
) -> Verification:
    """Takes copies of the state before and after `StepBuilder.trial`, and its results."""
    frontend, storage, count = builder.frontend, builder.storage, builder.config.accumulate_steps

    def on_host(state: TrainState) -> TrainState:
        # The optimizer's state and the average are not read, and might not fit.
        return jax.tree.map(_whole, state.replace(opt_state=None, ema=None))

    old, new, batch_type = on_host(before), on_host(after), inspect_batch(batch, builder.example)[1]
    model, mesh = frontend.snapshot(old.params, old.mutables), builder.mesh.jax_mesh
    paths, clock = objective.update.paths, Clock(step_key(old), old.step)
    scale = float(old.loss_scale.scale) if old.loss_scale else 1.0
    traced = objective.as_written(batch_type, -(-batch_type.rows // count))
    is_exact, amp = builder.is_exact(objective, batch_type), builder.config.amp
    tolerance = _TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE
    tolerance = _FLOAT8_TOLERANCE if amp and amp.dtype == "float8" else tolerance
    skipped = set() if is_exact else _decided_by_comparisons(traced, len(frontend.outline.shapes))
    diverged = _diverged(storage, jax.tree.leaves(before))
    trains_all = objective.name in builder.spec.train_all
    missing = untrained(frontend, objective.name, paths, model, mesh) if trains_all else []
    found = by_path(frontend.snapshot(new.params, new.mutables).mutables)
    scalars = traced.results[0].scalars
    extremes = [scalars[i].extreme if i in scalars else None for i in range(len(traced.aux_names))]

    def against(microbatches: int) -> Verification:
        given = model, clock, jax.tree.map(_whole, batch), batch_type
        with exact_dots():
            expected = expected_step(
                frontend, objective.loss_fn, paths, *given, microbatches, scale, mesh, extremes
            )
        largest = max((np.abs(x).max(initial=0) for x in expected.grads.values()), default=0)
        grad_errors = {
            path: _error(x, want, _NOISE_FLOOR * largest)
            for x, (path, want) in zip(grads, expected.grads.items())
        }
        aux = zip(traced.aux_names, jax.tree.leaves(output.aux), expected.aux, strict=True)
        state = {path: (x, expected.mutables.get(path, x)) for path, x in found.items()}
        state |= {
            path: (x, expected.params[path])
            for path, x in by_path(new.params).items()
            if not np.array_equal(x, expected.params[path], equal_nan=True)
        }
        if expected.next_losses:  # The trainer may drop only the variables that change nothing.
            state |= dict.fromkeys(expected.mutables.keys() - found.keys(), expected.next_losses)
        return Verification(
            _error(output.loss, expected.loss, 0),
            grad_errors | dict.fromkeys(missing, np.inf),
            diverged,
            tolerance,
            {
                f"aux{name}": _value_error(*pair)
                for index, (name, *pair) in enumerate(aux)
                if index not in skipped
            },
            {path: _value_error(*pair) for path, pair in state.items()},
        )

    # The whole batch's result is right too. A step has it for more means than the reference pools.
    if not (verdict := against(count)).ok and count > 1:
        with contextlib.suppress(TypeError, ValueError):  # The loss may take only a microbatch.
            return whole if (whole := against(1)).ok else verdict
    return verdict


def _decided_by_comparisons(traced: Microbatch, params: int) -> set[int]:
    """Return the leaves of `aux`, such as an accuracy, that rounding may change by any amount."""
    program, structure = traced.as_written, jax.tree.structure(traced.results[0])
    at = jax.tree.unflatten(structure, program.outputs[: len(jax.tree.leaves(traced.results[0]))])
    reached, smooth = _reached(program, params, floats_only=False), _reached(program, params)
    return {
        index
        for index, leaf in (at.scalars | at.arrays).items()
        if any(value in reached and value not in smooth for value in jax.tree.leaves(leaf))
    }


def _reached(program: Program, params: int, *, floats_only: bool = True) -> set[Any]:
    reached = set(program.inputs[:params])
    for op in program.body:
        if not reached.isdisjoint(op.inputs):
            reached.update(
                value
                for value in op.outputs
                if not floats_only or jnp.issubdtype(value.aval.dtype, jnp.inexact)
            )
    return reached


def _diverged(storage: StateLayout, leaves: Sequence[jax.Array]) -> tuple[str, ...]:
    mesh, sizes = storage.mesh.jax_mesh, tuple(storage.mesh.shape)
    layouts = [layout.dividing(x.shape, sizes) for layout, x in zip(storage.layouts, leaves)]

    def differs(block: jax.Array, layout: Layout) -> jax.Array:
        if jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
            block = jax.random.key_data(block)
        copies = tuple(n for axis, n in enumerate(mesh.axis_names) if axis not in layout.axes)
        bits = jnp.atleast_1d(block).view(jnp.uint8)
        found = jnp.any(jax.lax.pmax(bits, copies) != bits)
        if jnp.issubdtype(block.dtype, jnp.floating) and block.size:
            wide = block if block.dtype.itemsize >= 4 else block.astype(jnp.float32)
            gap = (jax.lax.pmax(wide, copies) - wide).max()
            rounding = float(jnp.finfo(block.dtype).eps) * abs(wide).max()
            found &= ~(gap <= _REPLICA_ROUNDINGS * rounding)
        return jax.lax.pmax(found.astype(jnp.int32), mesh.axis_names)

    check = jax.shard_map(
        lambda *blocks: list(map(differs, blocks, layouts)),
        mesh=mesh,
        in_specs=tuple(layout.spec(mesh.axis_names) for layout in layouts),
        out_specs=jax.sharding.PartitionSpec(),
        check_vma=False,
    )
    paths = [
        jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(storage.shapes)[0]
    ]
    return tuple(f"state{path}" for path, found in zip(paths, jax.jit(check)(*leaves)) if found)


def _whole(x: Any) -> Any:
    return to_host(unshard(x)) if isinstance(x, jax.Array) else x


def _numbers(x: Any) -> np.ndarray:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return np.asarray(_whole(x), np.complex128 if jnp.iscomplexobj(x) else np.float64)


def _value_error(found: Any, expected: Any) -> float:
    """`aux` and the state may hold infinities or NaN on purpose, as masked logits do."""
    is_integer = jnp.issubdtype(expected.dtype, jnp.integer) and not np.ndim(expected)
    found, expected = _numbers(found), _numbers(expected)
    if found.shape != expected.shape or (is_integer and abs(found - expected) >= 0.5):
        return np.inf
    agree = ~np.isfinite(expected) & np.isclose(found, expected, equal_nan=True)
    return _error(found[~agree], expected[~agree], _NOISE_FLOOR)


def _error(found: Any, expected: Any, floor: float) -> float:
    found, expected = _numbers(found), _numbers(expected)
    scale = max(np.abs(expected).max(initial=0), floor, np.finfo(np.float32).tiny)
    return float(np.abs(found - expected).max(initial=0) / scale)
