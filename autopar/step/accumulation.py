"""A batch's results and gradients from its microbatches, as plain JAX for the engine to place."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from autopar.program.evaluation import evaluate
from autopar.program.ir import Program
from autopar.program.stamps import OpRole, op_role_guard, replay_scope
from autopar.step.batches import BatchType, microbatch_runs, stack_run, unstack_runs
from autopar.step.objective import Clock, Microbatch, Objective, Writes
from autopar.step.results import Results, Terms, map_terms


class Outcome(NamedTuple):
    results: Results
    writes: Writes
    # Of the trained parameters, as a list.
    grads: Any


@dataclass(frozen=True)
class Accumulation:
    """The objective's program may be the whole model's, or be folded, or be cut into chunks."""

    objective: Objective
    batch_type: BatchType
    microbatches: int
    # The positions of the parameters that get gradients.
    trained: Sequence[int]
    # A microbatch's program as the function to differentiate, which decides what is recomputed.
    for_autodiff: Callable[[Program], Callable[..., list[Any]]]
    # These add pins: to a microbatch's rows, and to the running sum of a parameter's gradient.
    pin_rows: Callable[[jax.Array], jax.Array] = lambda rows: rows
    pin_sum: Callable[[int, jax.Array], jax.Array] = lambda _, total: total

    @property
    def rows(self) -> int:
        """They are those of the largest microbatch."""
        return -(-self.batch_type.rows // self.microbatches)

    @property
    def traced(self) -> Microbatch:
        return self.objective.microbatch(self.batch_type, self.rows)

    def results(
        self, params: Any, mutables: Any, clock: Clock, batch: Any, first: Any = 0
    ) -> Results:
        """Run the forward pass alone. Microbatches are numbered from `first`."""

        def forward(traced: Microbatch, *inputs: Any) -> Outcome:
            return Outcome(*_results(traced, partial(evaluate, traced.program), inputs), None)

        return self._over_microbatches(forward, params, mutables, clock, batch, None, first).results

    def gradients(
        self, params: Any, mutables: Any, clock: Clock, batch: Any, scale: Any
    ) -> Outcome:
        """Gradients of `scale` times the loss."""
        # A term's weight is known only once all microbatches are seen. Mostly it depends on the
        # batch alone, and then all else in this first pass is dead code.
        with replay_scope():
            whole = self.results(params, mutables, clock, batch).loss if self._is_split else None
        leaves = jax.tree.leaves(mutables)
        varied = {index: leaves[index] for index in self.traced.set_to_gradient}

        def trained_of(params: Any) -> list[Any]:
            leaves = jax.tree.leaves(params)
            return [leaves[index] for index in self.trained]

        def backward(traced: Microbatch, params: Any, mutables: Any, *rest: Any) -> Outcome:
            def loss(trained: list[Any], varied: dict[int, Any]) -> tuple[jax.Array, Any]:
                all_params = with_leaves(params, dict(zip(self.trained, trained)))
                inputs = all_params, with_leaves(mutables, varied), *rest
                results, writes = _results(traced, self.for_autodiff(traced.program), inputs)
                share = results.loss.value() if whole is None else results.loss.share_of(whole)
                return share, (results, writes)

            share, pull_back, found = jax.vjp(loss, trained_of(params), varied, has_aux=True)
            with op_role_guard(OpRole.BACKWARD):
                return Outcome(found[0], found[1], pull_back(jnp.asarray(scale, share.dtype)))

        results, writes, (grads, replacements) = self._over_microbatches(
            backward, params, mutables, clock, batch, (trained_of(params), varied), 0
        )
        mutables = with_leaves(writes.mutables, replacements)
        return Outcome(results, writes._replace(mutables=mutables), grads)

    @property
    def _is_split(self) -> bool:
        return self.rows < self.batch_type.rows

    def _over_microbatches(
        self,
        fn: Callable[[Microbatch, Any, Any, Clock, Any], Outcome],
        params: Any,
        mutables: Any,
        clock: Clock,
        batch: Any,
        grads_like: Any,
        first: Any,
    ) -> Outcome:
        """Each microbatch sees the variables as the one before it left them."""
        if not self._is_split:
            return fn(self.traced, params, mutables, clock.for_microbatch(first), batch)
        batch_type, count = self.batch_type, self.microbatches
        self.objective.check_combinable(batch_type, self.rows)
        inputs = {value: position for position, value in enumerate(self.traced.program.inputs)}
        # A folded objective leaves out the parameters that others stand for.
        readers = {
            index: [inputs[value] for value in values]
            for index, values in self.traced.readers.items()
            if values[0] in inputs
        }

        def step(rows: int, carry: Any, item: Any) -> tuple[Any, Any]:
            (sums, _, writes, total), (index, parts) = carry, item
            written = {at: x for which, x in writes.params.items() for at in readers[which]}
            pinned = map(self.pin_rows, parts)
            results, writes, grads = fn(
                self.objective.microbatch(batch_type, rows),
                with_leaves(params, written),
                writes.mutables,
                clock.for_microbatch(first + index),
                batch_type.map_rows(lambda _: next(pinned), batch),
            )
            writes = writes._replace(params={which: writes.params[which] for which in readers})
            shapes.check_adds_to(results)
            sums = map_terms(Terms.plus, sums, (results.loss, results.scalars))
            if grads is not None:
                with op_role_guard(OpRole.BACKWARD):
                    # What replaces an FP8 variable is a largest magnitude, and does not add up.
                    peaks = jax.tree.map(jnp.maximum, total[1], grads[1])
                    added = list(map(jnp.add, total[0], grads[0]))
                    total = list(map(self.pin_sum, self.trained, added)), peaks
            integers = {index: results.integers[index] for index in uniform}
            return (sums, integers, writes, total), results.arrays

        shapes, leaves = self.traced.results[0], jax.tree.leaves(params)
        uniform = {index: shapes.integers[index] for index in self.traced.uniform}
        sums = map_terms(Terms.of_no_rows, (shapes.loss, shapes.scalars))
        integers = jax.tree.map(jnp.zeros_like, uniform)
        with op_role_guard(OpRole.BACKWARD):
            total = grads_like and _first_totals(*grads_like)
        writes = Writes(mutables, {which: leaves[at[0]] for which, at in readers.items()})
        with_rows = list(itertools.compress(jax.tree.leaves(batch), batch_type.has_rows))
        carry, stacks = (sums, integers, writes, total), []
        for run in microbatch_runs(batch_type.rows, count):
            items = [stack_run(x, run, count) for x in with_rows]
            numbers = run.first + jnp.arange(run.length)
            carry, stack = jax.lax.scan(partial(step, run.rows), carry, (numbers, items))
            stacks.append(stack)
        (loss, scalars), integers, writes, total = carry
        arrays = jax.tree.map(lambda *xs: unstack_runs(xs, batch_type.rows), *stacks)
        return Outcome(Results(loss, scalars, arrays, integers), writes, total)


def _results(
    traced: Microbatch, run: Callable[..., list[Any]], inputs: Any
) -> tuple[Results, Writes]:
    outputs = run(*jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(traced.results), map(jnp.asarray, outputs))


def with_leaves(tree: Any, replacements: Mapping[int, Any]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [replacements.get(i, x) for i, x in enumerate(leaves)])


def _first_totals(params: Any, varied: Any) -> Any:
    def zeros(x: Any) -> jax.Array:
        return jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32))

    lowest = jax.tree.map(lambda x: jnp.full(x.shape, -jnp.inf, x.dtype), varied)
    return jax.tree.map(zeros, params), lowest
