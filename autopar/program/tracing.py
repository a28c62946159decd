"""From a Python function, through its jaxpr, to a Program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from autopar._compat import (
    CUSTOM_DERIVATIVES,
    PLAIN_CALLS,
    REMAT,
    has_effects,
    is_defined_by_jax,
    memory_copy,
    open_jaxpr,
    scan_arity,
    while_arity,
)
from autopar.errors import AutoparError
from autopar.program.ir import BARRIER, PIN, Branch, Op, Program, Scan, Value, While
from autopar.program.pruning import prune
from autopar.program.stamps import Stamp, extend_stamp
from autopar.rules.factors import Signature
from autopar.rules.registry import find_rule
from autopar.sharding.layout import Layout, layout_from_spec
from autopar.sharding.marker import Pin, pin_p, unshard_p
from autopar.sharding.mesh import ProcessMesh

# A collective over the named axis of a `vmap` is a plain reduction, which has a rule.
_OVER_VMAP = {"psum": jax.lax.reduce_sum, "pmax": jax.lax.reduce_max, "pmin": jax.lax.reduce_min}


class Traced(NamedTuple):
    program: Program
    # The result's pytree, with a `ShapeDtypeStruct` for each output of the program.
    result: Any


def trace_program(
    fn: Callable[..., Any],
    args: Sequence[Any],
    mesh: ProcessMesh | None,
    *,
    differentiable: bool = False,
    stamp: Stamp | None = None,
) -> Traced:
    """Trace `fn(*args)`. The program's inputs are the leaves of `args`.

    A `differentiable` program keeps custom derivatives and remat as opaque ops. It is for
    rewriting and evaluating under autodiff; the other kind is for placing.
    """
    # JAX caches traces by function, and a cached one would miss changes to what `fn` closes over.
    jaxpr, result = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    if any(isinstance(x, jax.Ref) and not isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
        raise AutoparError(
            "The function uses a jax.Ref that was made outside it. That cannot be sharded, and "
            "recomputing would write to it twice. Keep the state in an NNX or Linen variable, or "
            "pass an array in and return the new one."
        )
    converter = _Converter(mesh, differentiable)
    program = converter.program(jaxpr, stamp or Stamp())
    return Traced(prune(program).replace(mesh=converter.mesh), result)


def traced_in_place_of(op: Op, fn: Callable[..., Any], inputs: Sequence[Value]) -> tuple[Op, ...]:
    """Differentiable ops, with the stamps of `op`, that make its outputs as `fn(*inputs)`.

    Each result of `fn` must be a value of its own that it computes.
    """
    stamp, avals = Stamp(op.path, op.role, op.chunk_id), [value.aval for value in inputs]
    traced, _ = trace_program(fn, avals, None, differentiable=True, stamp=stamp)
    names = dict(zip(traced.inputs + traced.outputs, (*inputs, *op.outputs), strict=True))
    return tuple(
        new.replace(
            inputs=tuple(names.get(value, value) for value in new.inputs),
            outputs=tuple(names.get(value, value) for value in new.outputs),
            source=op.source,
        )
        for new in traced.body
    )


def program_of(jaxpr: Any) -> Program:
    """Return the Program of a jaxpr that is already traced."""
    return _Converter(None, differentiable=False).program(jaxpr, Stamp())


class _Converter:
    def __init__(self, mesh: ProcessMesh | None, differentiable: bool) -> None:
        self.mesh = mesh
        self.differentiable = differentiable

    def program(self, closed: Any, stamp: Stamp) -> Program:
        inputs = tuple(Value(var.aval) for var in open_jaxpr(closed)[0].invars)
        ops: list[Op] = []
        outputs = self.inline(closed, inputs, stamp, ops)
        return Program(inputs, tuple(ops), tuple(outputs))

    def inline(
        self, closed: Any, args: Sequence[Value], outer: Stamp, ops: list[Op], caller: Any = None
    ) -> list[Value]:
        """`caller` is the traceback to give each op, in place of its own."""
        jaxpr, consts = open_jaxpr(closed)
        values = {var: Value(var.aval, const) for var, const in zip(jaxpr.constvars, consts)}
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            stamp = extend_stamp(outer, eqn.source_info.name_stack.stack)
            source = eqn.source_info.traceback if caller is None else caller
            results = self.convert(eqn, [*map(read, eqn.invars)], stamp, ops, source)
            values.update(zip(eqn.outvars, results))
        return [read(atom) for atom in jaxpr.outvars]

    def convert(
        self, eqn: Any, args: list[Value], stamp: Stamp, ops: list[Op], source: Any
    ) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params

        def emit(
            name: str,
            inputs: Sequence[Value],
            avals: Any = None,
            kind: type[Op] = Op,
            **fields: Any,
        ) -> Any:
            outputs = tuple(map(Value, avals or [var.aval for var in eqn.outvars]))
            stamps = {"path": stamp.path, "role": stamp.final_role, "chunk_id": stamp.chunk_id}
            fields = {"has_effects": has_effects(eqn) and not stamp.is_replay, **stamps, **fields}
            ops.append(kind(name, tuple(inputs), outputs, source=source, **fields))
            return outputs

        # A custom derivative tells autodiff something, so it is opened only once that is over.
        calls = PLAIN_CALLS if self.differentiable else PLAIN_CALLS | CUSTOM_DERIVATIVES
        if name in calls:
            # JAX caches the traces of its own functions, with the lines of their first caller.
            caller = source if is_defined_by_jax(params[calls[name]]) else None
            return self.inline(params[calls[name]], args, stamp, ops, caller)
        if name == REMAT and not self.differentiable:
            # All that remains of remat after autodiff is a barrier that stops XLA from merging
            # the recomputation with the forward pass.
            guarded = [i for i, arg in enumerate(args) if _is_guarded(params, i, arg)]
            if guarded:
                held = [args[i] for i in guarded]
                released = emit(BARRIER, held, [v.aval for v in held], has_effects=False)
                for index, value in zip(guarded, released):
                    args[index] = value
            return self.inline(params["jaxpr"], args, stamp, ops)
        if name in _OVER_VMAP and all(isinstance(axis, int) for axis in params["axes"]):
            reduce = partial(_OVER_VMAP[name], axes=tuple(params["axes"]))
            plain = jax.make_jaxpr(partial(jax.tree.map, reduce))([arg.aval for arg in args])
            return self.inline(plain, args, stamp, ops, source)
        if name == "scan":
            consts, carry = scan_arity(params)
            loop = {key: params[key] for key in ("length", "reverse", "unroll")}
            loop |= {"consts": consts, "carry": carry}
            return emit(
                name, args, kind=Scan, params=loop, bodies=(self.program(params["jaxpr"], stamp),)
            )
        if name == "while":
            loop = {"consts": len(args) - len(eqn.outvars), "carry": len(eqn.outvars)}
            bodies = tuple(self.program(jaxpr, stamp) for jaxpr in _while_bodies(eqn))
            return emit(name, args, kind=While, params=loop, bodies=bodies)
        if name == "cond" and params.get("branches_platforms") is None:
            return emit(
                name,
                args,
                kind=Branch,
                bodies=tuple(self.program(b, stamp) for b in params["branches"]),
            )
        # JAX's own `reshard` only changes the mesh in a value's type.
        if name == PIN and eqn.primitive is not pin_p:
            return args
        if name == "device_put":
            moves = zip(args, params["devices"], eqn.outvars)
            return [self.put(arg, target, var.aval, emit) for arg, target, var in moves]
        if name == "sharding_constraint" or eqn.primitive is unshard_p:
            pin = self.pin_from(params.get("sharding"), args[0].ndim)
            return emit(PIN, args, params={"pin": pin}, primitive=pin_p) if pin else args
        if eqn.primitive is pin_p:
            self.adopt_mesh(params["pin"].mesh)
        signature = Signature(
            tuple(arg.aval for arg in args), tuple(var.aval for var in eqn.outvars), params
        )
        rule = find_rule(name, signature)
        return emit(name, args, params=params, primitive=eqn.primitive, context=eqn.ctx, rule=rule)

    def put(self, value: Value, target: Any, aval: Any, emit: Callable[..., Any]) -> Value:
        """Return a `device_put` as a pin, and a copy to or from host memory if it makes one."""

        def copy(value: Value) -> Value:
            if value.aval.memory_space == aval.memory_space:
                return value
            primitive, params = memory_copy(aval.memory_space)
            rule = find_rule(primitive.name, Signature((value.aval,), (aval,), params))
            fields = {"primitive": primitive, "params": params, "rule": rule}
            return emit(primitive.name, [value], [aval], **fields)[0]

        is_placed = isinstance(target, jax.sharding.Sharding | jax.Device)
        if is_placed and (pin := self.pin_from(target, aval.ndim)):
            value = copy(value) if value.is_on_host else value
            (value,) = emit(PIN, [value], [value.aval], params={"pin": pin}, primitive=pin_p)
        return copy(value)

    def adopt_mesh(self, mesh: ProcessMesh) -> None:
        if self.mesh not in (None, mesh):
            raise AutoparError(
                f"One compiled function runs on one mesh, but this one uses both {self.mesh} and "
                f"{mesh}. Move values between meshes with ap.reshard outside it."
            )
        self.mesh = mesh

    def pin_from(self, sharding: Any, ndim: int) -> Pin | None:
        """The user's own `with_sharding_constraint` holds, on the mesh dims that it knows."""
        if self.mesh is None:
            return None
        if not isinstance(sharding, jax.sharding.NamedSharding):
            return Pin(self.mesh, Layout.replicated(ndim), tuple(range(self.mesh.ndim)))
        names = self.mesh.dim_names
        layout = layout_from_spec(sharding.spec, names, ndim)
        is_loose = any(entry is jax.sharding.PartitionSpec.UNCONSTRAINED for entry in sharding.spec)
        known = [axis for axis, name in enumerate(names) if name in sharding.mesh.axis_names]
        return Pin(self.mesh, layout, tuple(layout.axes if is_loose else known))


def _is_guarded(params: Any, index: int, arg: Value) -> bool:
    prevent_cse = params["prevent_cse"]
    wanted = prevent_cse if isinstance(prevent_cse, bool) else prevent_cse[index]
    return params["differentiated"] and wanted and arg.constant is None


def _while_bodies(eqn: Any) -> list[Any]:
    """Return the condition and the body, both over all the operands, with a scalar condition."""
    params = eqn.params
    first, consts = while_arity(params)

    def running(*args: Any) -> Any:
        return core.jaxpr_as_fun(params["cond_jaxpr"])(*args[:first], *args[consts:])[0]

    def body(*args: Any) -> Any:
        results = core.jaxpr_as_fun(params["body_jaxpr"])(*args[first:])
        if params["cond_jaxpr"].out_avals[0].ndim == 0:
            return results
        # Under vmap each element has its own condition, and those that are done stand still.
        active = running(*args)
        return [
            jnp.where(jnp.expand_dims(active, range(active.ndim, new.ndim)), new, old)
            for new, old in zip(results, args[consts:])
        ]

    avals = [var.aval for var in eqn.invars]
    return [jax.make_jaxpr(fn)(*avals) for fn in (lambda *args: running(*args).any(), body)]
