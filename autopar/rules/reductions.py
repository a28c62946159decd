"""Reductions, cumulative ops and sorting: ops that work along some dims."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from autopar.rules.aligned import aligned, named_dims
from autopar.rules.factors import LINEAR, Rule, Signature, declare
from autopar.rules.linearity import linear_in, reductions_of
from autopar.rules.registry import rule


def _reduction(op: Signature, axes: Sequence[int], kind: str | None, **traits: Any) -> Rule:
    """Splitting one of `axes` leaves a partial of this kind. With no kind, they stay whole."""
    dims = named_dims(op.inputs[0].ndim, () if kind else axes)
    kept = [name for dim, name in enumerate(dims) if dim not in axes]
    return declare(
        op,
        [dims[: aval.ndim] for aval in op.inputs],
        [kept] * len(op.outputs),
        reduce={f"d{axis}": kind for axis in axes} if kind else None,
        **traits,
    )


def _arithmetic(op: Signature, kind: str, carries: Sequence[str]) -> Rule:
    if kind not in reductions_of(op.inputs[0].dtype):
        return _reduction(op, op.params["axes"], None)
    return _reduction(op, op.params["axes"], kind, **linear_in(op, [0], carries=carries))


def _logical(op: Signature, kind: str) -> Rule:
    # On integers these work bit by bit, which no min or max does.
    return _reduction(op, op.params["axes"], kind if op.inputs[0].dtype == jnp.bool_ else None)


rule("reduce_sum")(lambda op: _arithmetic(op, "sum", LINEAR))
rule("reduce_max")(lambda op: _arithmetic(op, "max", ["max"]))
rule("reduce_min")(lambda op: _arithmetic(op, "min", ["min"]))
rule("reduce_or")(lambda op: _logical(op, "max"))
rule("reduce_and")(lambda op: _logical(op, "min"))


@rule("reduce_prod", "reduce_xor", "argmax", "argmin")
def _along_whole_axes(op: Signature) -> Rule:
    return _reduction(op, op.params["axes"], None)


@rule("reduce")
def _any_computation(op: Signature) -> Rule:
    return _reduction(op, op.params["dimensions"], None)


def _cumulative(op: Signature, carries: Sequence[str]) -> Rule:
    return aligned(op, [op.params["axis"]], **linear_in(op, [0], carries=carries))


rule("cumsum")(lambda op: _cumulative(op, LINEAR))
rule("cummax")(lambda op: _cumulative(op, ["max"]))
rule("cummin")(lambda op: _cumulative(op, ["min"]))
rule("cumprod", "cumlogsumexp")(lambda op: _cumulative(op, []))


def _ordering(op: Signature, axis_param: str) -> Rule:
    return aligned(op, [op.params[axis_param] % op.inputs[0].ndim])


rule("sort")(lambda op: _ordering(op, "dimension"))
rule("top_k")(lambda op: _ordering(op, "axis"))
rule("approx_top_k")(lambda op: _ordering(op, "reduction_dimension"))
