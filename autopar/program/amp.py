"""Mixed precision, as a rewrite of the joint forward and backward Program."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from autopar.program.ir import Op, Program, Value
from autopar.program.stamps import OpRole


def lower_precision(program: Program, dtype: Any) -> Program:
    """Cast the operands of each op that has FLOPs, outside the optimizer, to `dtype`.

    Results keep their dtype, so sums over devices and microbatches lose nothing more.
    """
    low = jnp.dtype(dtype)

    def is_wide(value: Value) -> bool:
        found = value.aval.dtype
        return jnp.issubdtype(found, jnp.floating) and found.itemsize > low.itemsize

    def rewrite(level: Program) -> Program:
        # One cast serves both passes, so that the narrow copy is the one that is saved.
        casts: dict[Value, Value] = {}
        ops = []
        for op in level.body:
            multiplies = op.rule and op.rule.flops and "preferred_element_type" in op.params
            # Any further inputs are statistics, such as attention's log-sum-exp, and stay wide.
            factors = op.inputs[: op.params.get("multiplicands")]
            if multiplies and op.role != OpRole.OPTIMIZE and any(map(is_wide, factors)):
                for value in factors:
                    floating = jnp.issubdtype(value.aval.dtype, jnp.floating)
                    if floating and value.aval.dtype != low and value not in casts:
                        ops.append(_cast(value, low, op))
                        casts[value] = ops[-1].outputs[0]
                op = op.replace(
                    inputs=(*(casts.get(v, v) for v in factors), *op.inputs[len(factors) :]),
                    params={**op.params, "preferred_element_type": op.outputs[0].aval.dtype},
                ).with_rule()
            ops.append(op)
        return level.replace(body=tuple(ops))

    return program.rewrite(rewrite)


def _cast(value: Value, dtype: Any, user: Op) -> Op:
    eqn = _cast_equation(value.aval, dtype)
    outputs = (Value(eqn.outvars[0].aval),)
    fields = {"outputs": outputs, "params": eqn.params, "primitive": eqn.primitive}
    return user.serving(eqn.primitive.name, [value], **fields).with_rule()


@lru_cache(maxsize=1024)
def _cast_equation(aval: Any, dtype: Any) -> Any:
    (eqn,) = jax.make_jaxpr(lambda x: jax.lax.convert_element_type(x, dtype))(aval).eqns
    return eqn
