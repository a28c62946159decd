"""Whether cutting a batch into microbatches leaves a step's result as it is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from autopar.plan.partition import lower_reshards, partition
from autopar.plan.pins import Pins
from autopar.plan.propagation import propagate
from autopar.program.evaluation import evaluate
from autopar.program.ir import Program, Value
from autopar.program.pruning import prune, read_values
from autopar.program.tracing import trace_program
from autopar.sharding.mesh import ProcessMesh
from autopar.sharding.routes import COLLECTIVES
from autopar.training.batches import BatchType
from autopar.training.layouts import rows_layout
from autopar.training.objective import Microbatch

_DRAWS = ("random_bits", "random_gamma", "random_poisson", "threefry2x32", "rng_bit_generator")


def why_inseparable(microbatch: Callable[[int], Microbatch], batch: BatchType) -> str | None:
    """The reason, if a look at the whole batch's trace finds one. `microbatch` takes rows."""
    whole = microbatch(batch.rows)
    results, program = whole.results[0], whole.program
    if whole.has_plain_scalar:
        return "the loss is a plain scalar, whose weights autopar cannot see (use ap.mean)"
    if any(array.shape[0] != batch.rows for array in results.arrays.values()):
        return "aux holds an array that has no row per example"
    made = {value for op in program.body for value in op.outputs}
    if not made.isdisjoint(program.outputs[len(jax.tree.leaves(results)) :]):
        return "the model updates state of its own, as BatchNorm does"
    mesh, avals = ProcessMesh([0, 1], ["rows"]), [value.aval for value in program.inputs]
    opened = trace_program(partial(evaluate, program), avals, None).program
    if any(op.name in _DRAWS for op in opened.ops):
        return "each microbatch would draw other random numbers"
    if opened.mesh is not None:
        return "with placements in the model, autopar cannot check that rows are independent"
    # Rows are independent if splitting them over two devices needs no collective before the end.
    first = len(avals) - len(batch.leaves)
    inputs = {i: rows_layout(x.shape, 0 if i >= first else None) for i, x in enumerate(avals)}
    placed = propagate(opened.replace(mesh=mesh), Pins(inputs, keep_partial=True))
    if any(op.name in COLLECTIVES for op in lower_reshards(partition(placed)).ops):
        return "an example's loss depends on the other examples"
    return None


def scales_with_rows(whole: Microbatch, part: Microbatch, microbatches: int) -> bool:
    """Whether the loss's sums ignore the number of rows, and its fixed weights grow with it."""
    terms = len(whole.results[0].loss.totals)
    sums = [_only(m.program, m.program.outputs[:terms]) for m in (whole, part)]
    if _float_constants(sums[0]) != _float_constants(sums[1]):
        return False
    for index in range(terms, 2 * terms):
        weights = [_only(m.program, [m.program.outputs[index]]) for m in (whole, part)]
        if read_values(weights[0]).isdisjoint(weights[0].inputs):
            of_whole, of_part = (evaluate(weight.replace(inputs=()))[0] for weight in weights)
            if not np.isclose(of_whole, microbatches * of_part):
                return False
    return True


def _only(program: Program, outputs: Sequence[Value]) -> Program:
    return prune(program.replace(outputs=tuple(outputs)))


def _float_constants(program: Program) -> list[Any]:
    scalars = (v for op in program.ops for v in op.inputs if v.constant is not None and not v.ndim)
    return [
        repr(float(v.constant)) for v in scalars if jax.numpy.issubdtype(v.aval.dtype, np.floating)
    ]
