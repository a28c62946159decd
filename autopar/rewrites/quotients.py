"""Bringing divisions of scalars out of `jax.checkpoint`, `cond` and `scan`, for `means.py`."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar._compat import REMAT
from autopar.program.evaluation import evaluate
from autopar.program.ir import Branch, Op, Program, Scan, Value
from autopar.program.pruning import prune
from autopar.program.remat import closed_remat, open_remats
from autopar.program.tracing import traced_in_place_of
from autopar.rules.traits import Trait


def with_quotients_outside(program: Program) -> Program:
    """Returns an equal Program, in which such a division is one of the outermost ops."""
    return program.replace(body=tuple(new for op in program.body for new in _opened(op, program)))


def _opened(op: Op, program: Program) -> Sequence[Op]:
    if isinstance(op, Scan) and any(not value.shape for value in op.body.outputs):
        return _with_terms_outside(op)
    if all(value.shape for value in op.outputs):
        return [op]
    if isinstance(op, Branch) and all(all(map(_is_scalar, body.body)) for body in op.bodies):
        divides = any(_divides(inner) for body in op.bodies for inner in body.body)
        return _as_selection(op) if divides and not any(x.shape for x in op.inputs) else [op]
    if op.name == REMAT and not op.params["differentiated"]:
        (opened,) = open_remats(program.replace(body=(op,))).body
        return _with_tail_outside(opened) or [op]
    return [op]


def _as_selection(op: Op) -> Sequence[Op]:
    """A branch that is not taken gets ones, so that no 0 / 0 in it reaches a gradient."""

    def select(index: Any, *args: Any) -> list[Any]:
        results = None
        for number, body in enumerate(op.bodies):
            is_taken = index == number
            own = evaluate(body, *(jnp.where(is_taken, x, jnp.ones_like(x)) for x in args))
            results = [jnp.where(is_taken, x, y) for x, y in zip(own, results or own)]
        return jax.tree.leaves(results)

    return traced_in_place_of(op, select, op.inputs)


def _with_tail_outside(op: Op) -> Sequence[Op] | None:
    """The tail is the arithmetic on scalars that ends the body. Saving it costs nothing."""
    body = with_quotients_outside(op.bodies[0])
    inner, tail, read = list[Op](), list[Op](), set[Value]()
    for each in reversed(body.body):
        if _is_scalar(each) and read.isdisjoint(each.outputs):
            tail.insert(0, each)
        else:
            inner.insert(0, each)
            read.update(each.inputs)
    if not any(map(_divides, tail)):
        return None
    wanted = {*body.outputs, *(value for each in tail for value in each.inputs)}
    made = tuple(value for each in inner for value in each.outputs if value in wanted)
    # An operand that only the tail reads, such as a scan's running loss, must not stay alive.
    is_read, guarded = [value in read for value in body.inputs], op.params["prevent_cse"]
    guarded = guarded if isinstance(guarded, bool) else (*compress(guarded, is_read),)
    head = body.replace(inputs=(*compress(body.inputs, is_read),), body=tuple(inner), outputs=made)
    shorter = op.with_params(prevent_cse=guarded).replace(
        inputs=(*compress(op.inputs, is_read),),
        bodies=(head,),
        outputs=tuple(Value(value.aval) for value in made),
    )
    rest = body.replace(inputs=(*body.inputs, *made), body=tuple(tail))

    def finish(*args: Any) -> list[Any]:
        return [jnp.copy(x) for x in evaluate(rest, *args)]

    kept = [closed_remat(shorter)] if made else []
    return [*kept, *traced_in_place_of(op, finish, (*op.inputs, *shorter.outputs))]


def _with_terms_outside(op: Scan) -> Sequence[Op]:
    """For each quotient that the trips add up or stack, they stack its operands in its place."""
    body = with_quotients_outside(op.body)
    given, scalar_ops = op.split(body.inputs), tuple(filter(_is_scalar, body.body))
    outside = dict(zip(body.inputs, op.inputs))
    results, stacked, after = list(op.outputs), dict[Value, Value](), list[Op]()
    for index, value in enumerate(body.outputs):
        tail = prune(body.replace(body=scalar_ops, outputs=(value,)))
        carry = tuple(given.carry[index : index + 1])
        if not any(map(_divides, tail.body)) or (carry and not _only_adds_to(carry[0], tail)):
            continue
        operands = [x for x in body.section(tail.body).inputs if x not in carry]
        for x in operands:
            if x not in (*given.consts, *given.xs, *stacked):
                stacked[x] = Value(x.aval.update(shape=(op.trips,)))
        axes = [None if x in given.consts else 0 for x in operands]
        finish = partial(_over_trips, tail.replace(inputs=(*operands, *carry)), axes, op.trips)
        inputs = [stacked.get(x) or outside[x] for x in operands] + [outside[x] for x in carry]
        after += traced_in_place_of(op.replace(outputs=(results[index],)), finish, inputs)
        results[index] = Value(results[index].aval)
    if not after:
        return [op]
    body = body.replace(outputs=(*body.outputs, *stacked))
    return [op.replace(bodies=(body,), outputs=(*results, *stacked.values())), *after]


def _only_adds_to(carry: Value, tail: Program) -> bool:
    """Returns whether the tail's result is `carry` plus what it gives for a carry of zero."""
    totals, dtype = {carry}, carry.aval.dtype
    for op in tail.body:
        if reads := [position for position, x in enumerate(op.inputs) if x in totals]:
            is_cast = op.name == "convert_element_type" and op.outputs[0].aval.dtype == dtype
            is_sum = (op.has(Trait.ADDS) and len(reads) == 1) or (op.name == "sub" and reads == [0])
            if not (is_cast or is_sum or op.has(Trait.IDENTITY)):
                return False
            totals.update(op.outputs)
    return tail.outputs[0] in totals


def _over_trips(tail: Program, axes: list[int | None], trips: int, *args: Any) -> list[Any]:
    """The arguments are the tail's operands, and then its carry's first value if it has one."""
    operands, first = args[: len(axes)], args[len(axes) :]
    zeros = [np.zeros((), x.dtype) for x in first]
    (terms,) = jax.vmap(lambda *xs: evaluate(tail, *xs, *zeros), axes, axis_size=trips)(*operands)
    return [first[0] + jax.lax.reduce_sum(terms, [0]) if first else jnp.copy(terms)]


def _is_scalar(op: Op) -> bool:
    is_plain = op.has(Trait.ELEMENTWISE | Trait.IDENTITY) and not op.has_effects
    return is_plain and not any(value.shape for value in (*op.inputs, *op.outputs))


def _divides(op: Op) -> bool:
    return op.name == "div" and op.inputs[1].constant is None
