"""Finding plain masked means in a loss, so that they combine over microbatches as `ap.mean` does.

`(x * mask).sum() / mask.sum()` on a batch is no average of its values on microbatches. It is a
formula of two numbers that do add up. So the Program returns those, and the formula is applied to
their totals. It has the division, its guards such as `maximum(count, 1)`, and whatever arithmetic
follows. Its other operands, such as a coefficient or another term, are averaged by rows. A
function of plain means, such as `exp(x.mean())`, is such a formula too.

On a whole batch this changes nothing. Whether the sums really are sums over the rows is left to
`rows/independence.py`, as it is for `ap.mean`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar._compat import REMAT
from autopar.program.evaluation import apply_stamped, evaluate
from autopar.program.ir import Op, Program, Scan, Value
from autopar.program.stamps import UNSET
from autopar.rules.traits import Trait

_CAST = "convert_element_type"
_GUARDS = (_CAST, "stop_gradient", "max", "min", "abs", "mul", "sqrt")
_EXTREMES = {"reduce_max": "max", "reduce_or": "max", "reduce_min": "min", "reduce_and": "min"}
# A value of a formula. Inside a ratio it comes with the denominator's sum, which sets its weight.
_Node = tuple[Value, Value | None]


@dataclass(frozen=True)
class Formula:
    """A scalar function of pooled values. Traces of one loss on any rows give equal ones.

    It computes in float32 or wider, since a count over many batches may not fit a narrow dtype.
    """

    is_bool: tuple[bool, ...]
    # Each op's name, its parameters, and its operands: the formula's own, then the ops' results.
    steps: tuple[tuple[str, str, tuple[int, ...]], ...]
    ops: tuple[Op, ...] = field(compare=False, repr=False)

    def __call__(self, operands: Sequence[Any]) -> jax.Array:
        dtype = np.result_type(*(x.dtype for x in operands))
        pairs = zip(operands, self.is_bool, strict=True)
        values = [x > 0.5 if is_bool else jnp.asarray(x, dtype) for x, is_bool in pairs]
        for op, (name, _, positions) in zip(self.ops, self.steps):
            args = [values[position] for position in positions]
            if name == _CAST:
                values.append(args[0].astype(bool if _is_bool(op.outputs[0]) else dtype))
            else:
                values += apply_stamped(op, args, evaluate)
        return values[-1]


class Operand(NamedTuple):
    """Microbatches average `value` by `weight`, or add it up if that is None."""

    value: Value
    weight: Value | None


class _Ratio(NamedTuple):
    division: Op
    numerator: Value
    denominator: Value


class MaskedMeans:
    """The quotients of sums in a Program, whose `batch` inputs have this many `rows`.

    The sums have at most `max_ndim` dims, as one for each of several tasks has. `body` has the
    Program's ops, and those that make the operands of its formulas.
    """

    def __init__(self, program: Program, batch: Iterable[Value], rows: int, max_ndim: int) -> None:
        self.body: list[Op] = []
        self._rows, self._max_ndim = _constant(np.float32(rows)), max_ndim
        # Where a transpose has moved the rows to. Otherwise they are taken to be on dim 0.
        self._row_dims: dict[Value, int] = {}
        self.makers: dict[Value, Op] = {}
        self._varying, self._sums = set(batch), set[Value]()
        # A guarded sum's own sum, and the same for a comparison such as `count > 0`.
        self._guarded: dict[Value, Value] = {}
        self._tests: dict[Value, Value] = {}
        # Quotients, quotients that have yet to be summed, and the small values that follow.
        self._ratios: dict[Value, _Ratio] = {}
        self._unsummed: dict[Value, _Ratio] = {}
        self._following: set[Value] = set()
        # Scalars that follow from plain means alone, and those of them that no average would give.
        self._of_means, self._nonlinear = set[Value](), set[Value]()
        for op in program.body:
            self._add(op)
            if len(op.outputs) == 1 and op.outputs[0] in self._varying:
                self._find_ratio(op)
                self._follow_means(op)

    def split(self, scalar: Value) -> tuple[Formula | None, list[Operand]]:
        """Returns a scalar's formula and operands. With no masked mean it is its own operand."""
        if scalar not in self._following and scalar not in self._nonlinear:
            return None, [Operand(scalar, self._rows)]
        graph: dict[_Node, tuple[Op | None, list[_Node]]] = {}
        pending: list[_Node] = [(scalar, None)]
        for node in pending:
            if node not in graph:
                graph[node] = self._sources(*node)
                pending += graph[node][1]
        order = TopologicalSorter({node: sources for node, (_, sources) in graph.items()})
        nodes = {node: graph[node] for node in order.static_order()}
        leaves = [node for node, (op, _) in nodes.items() if op is None]
        inner = {node: (op, sources) for node, (op, sources) in nodes.items() if op is not None}
        numbers = {node: number for number, node in enumerate([*leaves, *inner])}
        formula = Formula(
            tuple(_is_bool(value) for value, _ in leaves),
            tuple(
                (op.name, _text(op), (*map(numbers.__getitem__, xs),)) for op, xs in inner.values()
            ),
            tuple(op.replace(path="", role=UNSET, chunk_id=UNSET) for op, _ in inner.values()),
        )
        return formula, [Operand(value, self._weight(value, count)) for value, count in leaves]

    def extreme(self, scalar: Value) -> str | None:
        """Returns "max" or "min", if the scalar is one over values that come from the rows."""
        while scalar in self._varying and (op := self.makers.get(scalar)):
            is_cast = op.name == _CAST and not _is_bool(scalar)
            if not (is_cast or op.name == "stop_gradient" or op.has(Trait.IDENTITY)):
                return None if scalar in self._following else _EXTREMES.get(op.name)
            scalar = op.inputs[0]
        return None

    def _sources(self, value: Value, count: Value | None) -> tuple[Op | None, list[_Node]]:
        """Returns the op that makes a node and the nodes that it reads, or none for an operand."""
        if value in self._ratios:
            division, *sides = self._ratios[value]
            return division, [(side, self._sum_in(sides[1])) for side in sides]
        count = count or self._tests.get(value)
        inner = self._guarded if count else self._nonlinear
        if value in self._following or value in self._tests or value in inner:
            op = self.makers[value]
            # Equal constants may or may not be one value, so each use gets its own.
            inputs = (x if x.constant is None else dataclasses.replace(x) for x in op.inputs)
            return op, [(x, count) for x in inputs]
        return None, []

    def _weight(self, value: Value, count: Value | None) -> Value | None:
        return self._length(count) if count and value in self._varying else self._rows

    def _length(self, count: Value) -> Value | None:
        """Returns the divisor of a denominator that is a mean, as in `/ mask.mean()`."""
        op = self.makers[count]
        return op.inputs[1] if op.name == "div" and not op.inputs[1].shape else None

    def _sum_in(self, value: Value) -> Value | None:
        return self._guarded.get(value, value if value in self._sums else None)

    def _add(self, op: Op) -> None:
        self.body.append(op)
        self.makers |= dict.fromkeys(op.outputs, op)
        varying = [value for value in op.inputs if value in self._varying]
        if not varying:
            return
        self._varying.update(op.outputs)
        if op.name == "transpose":
            moved = op.params["permutation"].index(self._row_dims.get(varying[0], 0))
            self._row_dims[op.outputs[0]] = moved
        elif op.has(Trait.ELEMENTWISE) and varying[0] in self._row_dims:
            self._row_dims[op.outputs[0]] = self._row_dims[varying[0]]
        if op.bodies or op.name == REMAT or op.has(Trait.CUSTOM_DERIVATIVE):
            sums = [x for x in op.outputs if not x.shape]
            if isinstance(op, Scan) and self._max_ndim > 0:  # It may stack a sum from each trip.
                sums += [stack for _, stack in op.stacked_results if stack.ndim == 1]
            self._sums.update(x for x in sums if not _is_bool(x))
            return
        if len(op.outputs) != 1 or (result := op.outputs[0]).ndim > self._max_ndim:
            return
        first, *others = [value for value in varying if value not in self._tests] or varying
        own = self._tests.get(first) or self._sum_in(first)
        if own and not others and (first in self._tests or _is_bool(result)):
            self._tests |= {result: own} if op.has(Trait.ELEMENTWISE) else {}
        elif own and not others and self._is_guard(op, first):
            self._guarded[result] = own
        elif self._is_sum(op, varying):
            self._sums.add(result)

    def _is_guard(self, op: Op, inner: Value) -> bool:
        """Returns whether the op only casts, scales or bounds a sum, or takes its root."""
        if op.outputs[0].shape != inner.shape:
            return False
        if op.name == "add":  # More than 1 may be a count of rows, which adds up too.
            fixed = (x for x in op.inputs if x not in self._varying)
            return all(x.constant is None or np.all(np.abs(x.constant) <= 1) for x in fixed)
        if op.name == "select_n":
            return op.inputs[0] in self._tests
        return op.name in _GUARDS or op.has(Trait.IDENTITY)

    def _is_sum(self, op: Op, varying: Sequence[Value]) -> bool:
        (result,) = op.outputs
        if op.name in ("reduce_sum", "dot_general") and not result.shape:
            return self._following.isdisjoint(varying)
        if op.name in ("reduce_sum", "dot_general", "scatter-add") and self._may_sum_rows(op):
            return self._following.isdisjoint(varying)
        if op.name == "reduce_sum":
            return False
        is_small = result.size <= sum(value.size for value in op.inputs)
        return is_small and all(map(self._sum_in, varying)) and _is_linear(op, varying)

    def _may_sum_rows(self, op: Op) -> bool:
        """Returns whether an op seems to leave a sum for each column or class, and none by row."""
        if op.name == "scatter-add":
            return op.inputs[0] not in self._varying
        is_dot = op.name == "dot_general"
        summed = op.params["dimension_numbers"][0] if is_dot else [op.params["axes"]]
        pairs = zip(op.inputs, summed)
        return any(x in self._varying and self._row_dims.get(x, 0) in dims for x, dims in pairs)

    def _find_ratio(self, op: Op) -> None:
        (result,), ratio = op.outputs, None
        earlier = self._ratios.get(op.inputs[0]) if op.name == "div" else None
        count = earlier and self._sum_in(earlier.denominator)
        if earlier and count and self._length(count) and op.inputs[1] not in self._varying:
            # In `(x * mask / mask.mean()).mean()`, the last division makes the numerator a mean.
            ratio = self._before_division(op, {op.inputs[0]: earlier})
        elif not self._following.isdisjoint(op.inputs):
            self._following |= {result} if self._is_arithmetic(op) else set()
        elif _is_inverse(op) and _is_float(result) and self._sum_in(op.inputs[0]):
            division = op.replace(name="div", primitive=jax.lax.div_p, params={})
            ratio = _Ratio(division, _constant(np.ones((), result.aval.dtype)), op.inputs[0])
        elif op.name == "div" and _is_float(result) and self._sum_in(op.inputs[1]):
            ratio = _Ratio(op, *op.inputs)
        else:
            ratio = self._before_division(op, self._unsummed)
        if ratio and self._sum_in(ratio.numerator) and ratio.numerator.shape == result.shape:
            self._ratios[result] = ratio
            self._following.add(result)
            self._sums.discard(result)
            self._guarded.pop(result, None)
        elif ratio and not ratio.denominator.shape and ratio.numerator.shape == result.shape:
            self._unsummed[result] = ratio

    def _follow_means(self, op: Op) -> None:
        values = (*op.inputs, *op.outputs)
        is_plain = op.has(Trait.ELEMENTWISE) and not op.has_effects
        if not is_plain or any(x.shape or not (_is_float(x) or _is_bool(x)) for x in values):
            return
        varying = [value for value in op.inputs if value in self._varying]
        if self._of_means.issuperset(varying):
            self._of_means.update(op.outputs)
            if not self._nonlinear.isdisjoint(varying) or not _is_linear(op, varying):
                self._nonlinear.update(op.outputs)
        elif op.name == "div" and op.inputs[0] in self._sums and op.inputs[1] not in self._varying:
            self._of_means.update(op.outputs)

    def _before_division(self, op: Op, known: Mapping[Value, _Ratio]) -> _Ratio | None:
        """Applies a linear op to numerators, for weights that are divided by their sum first."""
        ratios = {x: known[x] for x in op.inputs if x in known}
        if not ratios:
            return None
        divided = [x for x in op.inputs if x in ratios or self._is_zero(x)]
        is_alike = len({ratio.denominator for ratio in ratios.values()}) == 1
        if not is_alike or not self._tests.keys().isdisjoint(op.inputs):
            return None
        if not any(sorted(group) == [*map(op.inputs.index, divided)] for group in _groups(op)):
            return None
        inputs = tuple(ratios[x].numerator if x in ratios else x for x in op.inputs)
        self._add(undivided := op.replace(inputs=inputs, outputs=(Value(op.outputs[0].aval),)))
        return next(iter(ratios.values()))._replace(numerator=undivided.outputs[0])

    def _is_zero(self, value: Value) -> bool:
        while value in self.makers and self.makers[value].has(Trait.KEEPS_ZEROS):
            value = self.makers[value].inputs[0]
        return value.constant is not None and not value.shape and not np.any(value.constant)

    def _is_arithmetic(self, op: Op) -> bool:
        """Returns whether a formula can hold the op. One that goes back to the rows ends it."""
        values = (*op.inputs, *op.outputs)
        largest = max((x for x in op.inputs if x in self._following), key=lambda x: x.size)
        return (
            (op.has(Trait.ELEMENTWISE | Trait.MOVES) or op.name.startswith("reduce_"))
            and not op.has_effects
            and all(_is_float(x) or _is_bool(x) for x in values)
            and all(x.size <= largest.size and x.ndim <= largest.ndim for x in op.inputs)
            and op.outputs[0].size <= sum(x.size for x in op.inputs)
        )


def _groups(op: Op) -> Sequence[Sequence[int]]:
    return op.rule.linear if op.rule and "sum" in op.rule.carries else ()


def _is_linear(op: Op, operands: Sequence[Value]) -> bool:
    positions = {index for index, value in enumerate(op.inputs) if value in operands}
    return any(positions.issubset(group) for group in _groups(op))


def _is_inverse(op: Op) -> bool:
    if op.name == "pow":
        return not op.inputs[1].shape and op.inputs[1].constant == -1
    return op.name == "integer_pow" and op.params["y"] == -1


def _constant(number: Any) -> Value:
    return Value(jax.typeof(number), number)


def _text(op: Op) -> str:
    return "" if op.name == _CAST else repr(sorted(op.params.items()))


def _is_bool(value: Value) -> bool:
    return value.aval.dtype == bool


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)
