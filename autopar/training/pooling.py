"""For `verify`: running a microbatch as if its means were those of the whole batch.

A quotient of two sums over rows is worked out from the sums of all the microbatches, and so is a
function of plain means. This shares nothing with the rewrite that finds such means for a step, and
knows only the scalar ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autopar.program.evaluation import Environment, apply, evaluate
from autopar.program.ir import Op, Value
from autopar.program.tracing import trace_program
from autopar.rules.traits import Trait

_ADDING = ("reduce_sum", "dot_general", "scan")


def with_pooled_means(
    fn: Callable[[Any, Any], Any],
    rest: Any,
    rows: Any,
    totals: Sequence[Any] | None,
    share: float,
) -> tuple[Any, list[Any]]:
    """Returns `fn(rest, rows)`, and each scalar sum or share of a mean that it takes over `rows`.

    `fn` returns the loss's results, and then the model. `totals` are those sums over all the
    microbatches, of whose rows this one has `share`. Without them the result is its own.
    """
    program, shapes = trace_program(fn, (rest, rows), None, differentiable=True)
    own = Environment(zip(program.inputs, jax.tree.leaves((rest, rows))))
    from_rows, sums = set(program.inputs[len(jax.tree.leaves(rest)) :]), list[Any]()
    # The whole batch's value of each scalar that follows from sums, and what follows a quotient.
    whole: dict[Value, Any] = {}
    pooled: set[Value] = set()
    # Plain means and what follows from them. An op on rows still reads the microbatch's own.
    of_means: dict[Value, Any] = {}
    summed: set[Value] = set()
    for op in program.body:
        is_scalar = not any(value.shape for value in (*op.inputs, *op.outputs))
        is_quotient = is_scalar and op.name == "div" and whole.keys() >= set(op.inputs)
        is_guarded = op.name == "select_n" and not pooled.isdisjoint(op.inputs)
        taken = op.inputs if is_quotient else op.inputs[:1] if is_guarded else ()
        args = [whole.get(v, own[v]) if v in taken else own[v] for v in op.inputs]
        own.update(zip(op.outputs, apply(op, args, evaluate)))
        if from_rows.isdisjoint(op.inputs):
            continue
        varying = from_rows.intersection(op.inputs)
        from_rows.update(op.outputs)
        is_arithmetic = is_scalar and op.has(Trait.ELEMENTWISE) and not is_quotient
        if is_scalar and op.name == "div" and op.inputs[0] in summed and len(varying) == 1:
            (mean,) = op.outputs
            if totals is not None:
                of_means[mean] = _as_term(own[mean], totals[len(sums)], 1)
            sums.append(share * own[mean])
        elif is_arithmetic and (of_means.keys() >= varying or not pooled.isdisjoint(varying)):
            args = [*map(of_means.get, op.inputs, args)]
            of_means.update(zip(op.outputs, apply(op, args, evaluate)))
        if is_quotient or not pooled.isdisjoint(op.inputs):
            pooled.update(op.outputs)
        elif is_scalar and not op.bodies and not whole.keys().isdisjoint(op.inputs):
            args = [whole.get(value, own[value]) for value in op.inputs]
            whole.update(zip(op.outputs, apply(op, args, evaluate)))
        for value in _sums_of(op):
            if totals is not None:
                whole[value] = _as_term(own[value], totals[len(sums)], share)
            sums.append(own[value])
            summed.add(value)
    reported = len(jax.tree.leaves(shapes[0]))
    results = [of_means.get(value, own[value]) for value in program.outputs[:reported]]
    results += [own[value] for value in program.outputs[reported:]]
    return jax.tree.unflatten(jax.tree.structure(shapes), results), sums


def _sums_of(op: Op) -> list[Value]:
    if op.name not in _ADDING or not any(value.shape for value in op.inputs):
        return []
    return [v for v in op.outputs if not v.shape and jnp.issubdtype(v.aval.dtype, jnp.number)]


def _as_term(term: Any, total: Any, share: float) -> Any:
    """Returns `total`, with the gradient that leaves `term`'s once losses are averaged by rows."""
    if jnp.issubdtype(term.dtype, jnp.inexact):
        total = total + (term - jax.lax.stop_gradient(term)) / share
    return jnp.asarray(total, term.dtype)
