"""Whether a module computes plain attention, so that ring attention may take its place."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import AutoparError
from autopar.ops.ring_attention import attention
from autopar.program.evaluation import evaluate
from autopar.program.ir import BARRIER, PIN, Program, Value
from autopar.program.tracing import trace_program
from autopar.sharding.layout import Shape

# The most scores that a probe computes. A longer sequence is probed on a shorter one.
MAX_SCORES = 2**20
_FIX = "Use backend='all2all', which runs the module as it is."
_DROPPED = "a mask, scale, bias or dropout of its own, which ring attention would drop"


def probe_causality(
    call: Callable[..., Any], qkv: Sequence[Any], causal: bool | None, subject: str
) -> bool:
    """The `causal` with which ring attention equals `call(q, k, v)`, in values and gradients."""
    full = tuple(x.shape for x in qkv)
    shapes = _probe_shapes(full)
    if shapes != full:
        _check_long_range(_trace(call, full, subject, differentiable=False), subject)
    program = _trace(call, shapes, subject, differentiable=True)
    # A module that computes in half precision is noisy, the more so where scores are large.
    is_exact = all(map(_is_precise, (value for op in program.ops for value in op.outputs)))
    found = _module_results(_Computation(program, shapes), is_exact)
    errors = {}
    for candidate in (True, False) if shapes[0][1] == shapes[1][1] else (False,):
        expected = _ring_results(shapes, is_exact, candidate)
        errors[candidate] = np.max(
            [np.abs(a - b).max() / max(np.abs(b).max(), 1) for a, b in zip(found, expected)]
        )
    matches = [key for key, error in errors.items() if error <= (1e-3 if is_exact else 4e-2)]
    if matches and causal in (None, *matches):
        return matches[0] if causal is None else bool(causal)
    if matches:
        raise AutoparError(
            f"{subject} cannot apply: it has causal={causal}, but on a probe the module is "
            f"{'causal' if matches[0] else 'not causal'}. Give causal={matches[0]}."
        )
    raise AutoparError(
        f"{subject} cannot apply: on a probe, the module and ring attention differ by "
        f"{min(errors.values()):.1%}, so it has {_DROPPED}. {_FIX}"
    )


def _probe_shapes(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    (batch, queries, heads, _), keys = shapes[0], shapes[1][1]
    if batch * heads * queries * keys <= MAX_SCORES:
        return tuple(shapes)
    length = math.isqrt(MAX_SCORES // heads)
    return tuple((1, min(shape[1], length), *shape[2:]) for shape in shapes)


def _trace(
    call: Callable[..., Any], shapes: Sequence[Shape], subject: str, differentiable: bool
) -> Program:
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    try:
        program, result = trace_program(call, types, None, differentiable=differentiable)
    except Exception as error:  # the user's code, such as a dropout that advances its generator
        raise AutoparError(
            f"{subject} cannot apply: the module cannot be run apart from the model, on a probe of "
            f"shape {list(shapes[0])} ({type(error).__name__}). It may have {_DROPPED}. {_FIX}"
        ) from error
    read = [*(value for op in program.ops for value in op.inputs), *program.outputs]
    if any(isinstance(value.constant, jax.core.Tracer) for value in read):
        raise AutoparError(
            f"{subject} cannot apply: the module reads arrays other than q, k and v, so it has "
            f"{_DROPPED}. {_FIX}"
        )
    if getattr(result, "shape", None) != (*shapes[0][:3], shapes[2][3]):
        raise AutoparError(
            f"{subject} cannot apply: the module returns {jax.tree.map(jnp.shape, result)}, and "
            f"ring attention one array of [batch, seq, heads, head_dim]. {_FIX}"
        )
    return program


def _check_long_range(program: Program, subject: str) -> None:
    """A window may be longer than the probe, so the masks are checked at full length."""
    opaque = [op.name for op in program.body if op.rule is None and op.name not in (PIN, BARRIER)]
    if opaque:
        raise AutoparError(
            f"{subject} cannot apply: the sequence is too long to probe in full, and a mask could "
            f"hide in the module's {opaque[0]}. Write it as plain attention, which never runs, or "
            f"call ap.ring_attention in it. {_FIX}"
        )
    if not _last_query_sees_all_alike(program):
        raise AutoparError(
            f"{subject} cannot apply: its last query does not treat all keys alike, so it has "
            f"{_DROPPED}. {_FIX}"
        )


def _last_query_sees_all_alike(program: Program) -> bool:
    lengths = tuple(value.shape[1] for value in program.inputs[:2])
    varying, masks = set(program.inputs), []
    for op in program.body:
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
            masks += [v for v in op.inputs if v not in varying and v.ndim > 1]
    masks = [v for v in masks if v.shape[-2:] in (lengths, (1, lengths[1]))]
    fixed = Program((), tuple(op for op in program.body if varying.isdisjoint(op.inputs)), ())

    # XLA fuses the slice with what makes the mask, so the whole of it is never computed.
    def is_even() -> Any:
        rows = [mask[..., -1, :] for mask in evaluate(fixed.replace(outputs=tuple(masks)))]
        return [(row == row[..., :1]).all() for row in rows]

    return all(_run_now(is_even))


def _is_precise(value: Value) -> bool:
    return value.aval.dtype not in (jnp.bfloat16, jnp.float16)


class _Computation:
    """Equal for modules that compute the same, so that a model's layers share one probe."""

    def __init__(self, program: Program, shapes: tuple[Shape, ...]) -> None:
        self.fn, self.shapes = lambda *qkv: evaluate(program, *qkv)[0], shapes
        types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        # With the gradient, since a custom derivative shows only there.
        jaxpr = jax.make_jaxpr(jax.value_and_grad(lambda qkv: self.fn(*qkv).sum()))(types)
        constants = [v.constant for op in program.ops for v in op.inputs if v.constant is not None]
        numbers = [
            x for x in constants if not jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
        ]
        self._key = str(jaxpr), *(np.asarray(x).tobytes() for x in numbers)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Computation) and self._key == other._key


@lru_cache(maxsize=4)
def _module_results(module: _Computation, is_exact: bool) -> list[np.ndarray]:
    return _with_gradients(module.fn, module.shapes, is_exact)


@lru_cache(maxsize=4)
def _ring_results(shapes: tuple[Shape, ...], is_exact: bool, causal: bool) -> list[np.ndarray]:
    return _with_gradients(partial(attention, causal=causal), shapes, is_exact)


def _with_gradients(fn: Any, shapes: Sequence[Shape], is_exact: bool) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    out_shape = (*shapes[0][:3], shapes[2][3])
    q, k, v, cotangent = (rng.standard_normal(s, np.float32) for s in (*shapes, out_shape))
    if is_exact:
        q[:, 1::4] *= 30  # large scores show a cap on them

    def run(cotangent: Any, *qkv: Any) -> list[Any]:
        out, pull_back = jax.vjp(lambda *xs: fn(*xs).astype(jnp.float32), *qkv)
        return [out, *pull_back(cotangent)]

    return _run_now(run, cotangent, q, k, v)


def _run_now(fn: Callable[..., Any], *args: Any) -> Any:
    """In the middle of a trace, and on the CPU, whose float32 products are not rounded."""
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_get(jax.jit(fn)(*args))
