"""What a loss returns, sorted by how it combines over microbatches and batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import AutoparError
from autopar.ops.mean import Mean, ratio
from autopar.program.ir import Program, Value
from autopar.program.pruning import prune
from autopar.program.stamps import Stamp
from autopar.program.tracing import trace_program
from autopar.rewrites.means import Formula, MaskedMeans
from autopar.rewrites.quotients import with_quotients_outside
from autopar.sharding.blocks import identity_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """A scalar as a sum of `total / weight`. `plus` combines those of two microbatches.

    A total whose weight is None is not divided. The last ones may be the operands of a `formula`,
    whose result takes their place in the sum. An `extreme`, "max" or "min", has just one total.
    """

    totals: tuple[Any, ...]
    weights: tuple[Any, ...]
    formula: Formula | None = field(default=None, metadata={"static": True})
    extreme: str | None = field(default=None, metadata={"static": True})

    def of_no_rows(self) -> "Terms":
        """Returns Terms like these, to which `plus` can add the first microbatch's."""
        kind = self.extreme or "sum"
        return jax.tree.map(lambda x: jnp.full(x.shape, identity_of(kind, x.dtype), x.dtype), self)

    def plus(self, other: "Terms") -> "Terms":
        merge = {"max": jnp.maximum, "min": jnp.minimum, None: jnp.add}[self.extreme]
        return jax.tree.map(merge, self, other)

    def value(self) -> jax.Array:
        means = [*map(ratio, self.totals, self.weights)]
        if self.formula:
            first = -len(self.formula.is_bool)
            means[first:] = [self.formula(means[first:])]
        return sum(means[1:], means[0])

    def share_of(self, whole: "Terms") -> Any:
        """Returns a scalar whose gradients, summed over the microbatches, are the whole one's.

        d(total / weight) = (d total - (total / weight) d weight) / weight, and a formula is
        linearised where its operands have their values for the whole batch.
        """
        means = [*map(ratio, whole.totals, whole.weights)]
        shares = [
            total if weight is None else ratio(total - mean * weight, whole_weight)
            for total, weight, mean, whole_weight in zip(
                self.totals, self.weights, means, whole.weights
            )
        ]
        if self.formula:
            first = -len(self.formula.is_bool)
            slopes = jax.grad(self.formula)(means[first:])
            shares[first:] = [jnp.sum(slope * x) for slope, x in zip(slopes, shares[first:])]
        return sum(shares)


class Results(NamedTuple):
    """The loss, and the leaves of `aux` by position."""

    loss: Terms
    scalars: dict[int, Terms]
    arrays: dict[int, Any]
    # Those of the scalars that are integers or bools, as they are, while they need no average.
    integers: dict[int, Any]

    @property
    def has_masked_means(self) -> bool:
        return any(terms.formula for terms in (self.loss, *self.scalars.values()))

    def adds_to(self, other: "Results") -> bool:
        """Returns whether the two have the same terms."""
        own, others = (jax.tree.map(np.shape, (x.loss, x.scalars)) for x in (self, other))
        return own == others

    def check_adds_to(self, other: "Results") -> None:
        if not self.adds_to(other):
            raise AutoparError(
                "The loss or aux has other terms for one microbatch or batch than for another, so "
                "they cannot be combined. Write each masked mean as ap.mean(values, weights)."
            )


def map_terms(fn: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(fn, *trees, is_leaf=lambda x: isinstance(x, Terms))


def sort_results(result: Any, found: dict[str, Any]) -> Results:
    """Returns a loss's result with each scalar as a Mean. `found` gets what else `aux` has."""
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    parts = jax.tree.leaves(loss) if isinstance(loss, Mean) else [loss]
    if not all(_is_number(part) and np.ndim(part) == 0 for part in parts):
        odd = next(part for part in parts if not _is_number(part) or np.ndim(part))
        what = f"shape {list(np.shape(odd))}" if _is_number(odd) else f"type {type(odd).__name__}"
        raise AutoparError(
            f"loss_fn must return a scalar, or a pair (scalar, aux), but its loss has {what}. "
            "Reduce it with ap.mean(losses)."
        )
    dtypes = [jnp.result_type(part) for part in parts]
    if not any(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        raise AutoparError(f"The loss must be a float scalar, not {dtypes[0]}.")
    pairs, structure = jax.tree.flatten_with_path(aux, is_leaf=lambda x: isinstance(x, Mean))
    names = [jax.tree_util.keystr(path) for path, _ in pairs]
    found.update(aux_structure=structure, aux_names=names)
    results = Results(_as_mean(loss), {}, {}, {})
    for index, (_, leaf) in enumerate(pairs):
        if not isinstance(leaf, Mean) and not _is_number(leaf):
            raise AutoparError(
                f"aux{names[index]} is a {type(leaf).__name__}. aux can hold only arrays, numbers "
                "and ap.mean results."
            )
        if not isinstance(leaf, Mean) and np.ndim(leaf):
            results.arrays[index] = leaf
            continue
        results.scalars[index] = _as_mean(leaf)
        if not isinstance(leaf, Mean) and not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            results.integers[index] = jnp.asarray(leaf)
    return results


def as_terms(
    program: Program, results: Results, batch: Sequence[Value], rows: int, max_ndim: int
) -> tuple[Program, Results]:
    """Turns each Mean that the Program returns into Terms. The arguments are `MaskedMeans`'s."""
    program = with_quotients_outside(program)
    values, rest = values_of(results, program), program.outputs[len(jax.tree.leaves(results)) :]
    means: list[Any] = [values.loss, *values.scalars.values()]
    masked = MaskedMeans(program, batch if any(x.plain for x in means) else (), rows, max_ndim)
    body = masked.body

    def terms(mean: Mean) -> Terms:
        if not mean.plain:
            return Terms(mean.totals, mean.weights)
        formula, operands = masked.split(*mean.plain)
        inputs, structure = jax.tree.flatten(operands)
        last = masked.makers.get(mean.plain[0])
        stamp = Stamp(last.path, last.role, last.chunk_id) if last else None
        avals = jax.tree.unflatten(structure, [value.aval for value in inputs])
        traced, shapes = trace_program(_weighted, [avals], None, differentiable=True, stamp=stamp)
        names = dict(zip(traced.inputs, inputs))
        body.extend(
            op.replace(inputs=(*(names.get(x, x) for x in op.inputs),)) for op in traced.body
        )
        made = (names.get(value, value) for value in traced.outputs)
        totals, weights = zip(*jax.tree.unflatten(jax.tree.structure(shapes), made))
        return Terms((*mean.totals, *totals), (*mean.weights, *weights), formula)

    def aux_terms(index: int, mean: Any) -> Terms:
        if mean.totals or not (extreme := masked.extreme(*mean.plain)):
            return terms(mean)
        return Terms((values.integers.get(index, *mean.plain),), (None,), extreme=extreme)

    loss = terms(means[0])
    scalars = {index: aux_terms(index, mean) for index, mean in values.scalars.items()}
    values = values._replace(loss=loss, scalars=scalars)
    outputs = (*jax.tree.leaves(values), *rest)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.aval.dtype), values)
    return prune(program.replace(body=tuple(body), outputs=outputs)), shapes


def values_of(results: Results, program: Program) -> Results:
    """Returns the Program's first outputs, in the structure of its `results`."""
    structure: Any = jax.tree.structure(results)
    return structure.unflatten(program.outputs[: structure.num_leaves])


def _weighted(operands: Sequence[Any]) -> list[tuple[Any, Any]]:
    pairs = []
    for value, weight in operands:
        value = _widened(value)
        weight = None if weight is None else jnp.asarray(weight, value.dtype)
        pairs.append((value if weight is None else value * weight, weight))
    return pairs


def _as_mean(scalar: Any) -> Any:
    """Returns a Mean with one plain scalar at most."""
    mean = scalar if isinstance(scalar, Mean) else Mean((), (), (scalar,))
    plain = [*map(_widened, mean.plain)]
    return Mean(mean.totals, mean.weights, (sum(plain[1:], plain[0]),) if plain else ())


def _widened(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _is_number(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | int | float)
