"""A batch's results and gradients from its microbatches, as plain JAX for the engine to place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from autopar.ops.mean import ratio
from autopar.program.recompute import with_recompute
from autopar.program.stamps import OpRole, op_role_guard
from autopar.training.batches import BatchType, microbatch_runs, stack_run, unstack_runs
from autopar.training.objective import Objective, Results, Terms


def _unchanged(tree: Any) -> Any:
    return tree


class Outcome(NamedTuple):
    results: Results
    mutables: Any
    grads: Any


@dataclass(frozen=True)
class Accumulation:
    objective: Objective
    batch_type: BatchType
    microbatches: int
    recompute: str = "none"
    # These add pins: to each microbatch, and to the running sum of the gradients.
    pin_microbatch: Callable[[Any], Any] = _unchanged
    pin_sum: Callable[[Any], Any] = _unchanged

    @property
    def rows(self) -> int:
        """Of the largest microbatch."""
        return -(-self.batch_type.rows // self.microbatches)

    @property
    def aux_structure(self) -> Any:
        return self.objective.microbatch(self.batch_type, self.rows).aux_structure

    def results(
        self, params: Any, mutables: Any, key: jax.Array, batch: Any, first: Any = 0
    ) -> Any:
        """The forward pass alone. Microbatches are numbered from `first`."""

        def forward(mutables: Any, key: jax.Array, microbatch: Any) -> Outcome:
            results, after = self._forward(params, mutables, key, microbatch, "none")
            return Outcome(results, after if self.objective.train else mutables, None)

        return self._over_microbatches(forward, mutables, key, batch, None, first).results

    def gradients(
        self, params: Any, mutables: Any, key: jax.Array, batch: Any, scale: Any
    ) -> Outcome:
        """Gradients of `scale` times the loss."""
        # A term's weight is known only once all microbatches are seen. Mostly it depends on the
        # batch alone, and then all else in this first pass is dead code.
        whole = self.results(params, mutables, key, batch).loss if self._is_split else None

        def backward(mutables: Any, key: jax.Array, microbatch: Any) -> Outcome:
            def loss(params: Any) -> tuple[jax.Array, Any]:
                results, after = self._forward(params, mutables, key, microbatch, self.recompute)
                share = results.loss.value() if whole is None else _share(results.loss, whole)
                return share, (results, after)

            share, pull_back, (results, after) = jax.vjp(loss, params, has_aux=True)
            with op_role_guard(OpRole.BACKWARD):
                (grads,) = pull_back(jnp.asarray(scale, share.dtype))
            return Outcome(results, after, grads)

        return self._over_microbatches(backward, mutables, key, batch, params, 0)

    @property
    def _is_split(self) -> bool:
        return self.rows < self.batch_type.rows

    def _forward(
        self, params: Any, mutables: Any, key: jax.Array, microbatch: Any, recompute: str
    ) -> tuple[Results, Any]:
        rows = len(jax.tree.leaves(microbatch)[0])
        traced = self.objective.microbatch(self.batch_type, rows)
        run = with_recompute(traced.program, recompute)
        outputs = run(*jax.tree.leaves((params, mutables, key, microbatch)))
        return jax.tree.unflatten(jax.tree.structure(traced.results), map(jnp.asarray, outputs))

    def _over_microbatches(
        self,
        fn: Callable[[Any, jax.Array, Any], Outcome],
        mutables: Any,
        key: jax.Array,
        batch: Any,
        params: Any,
        first: Any,
    ) -> Outcome:
        if not self._is_split:
            return fn(mutables, jax.random.fold_in(key, first), batch)
        self.objective.check_combinable(self.batch_type, self.rows)

        def step(carry: Any, item: Any) -> tuple[Any, Any]:
            (sums, mutables, total), (index, microbatch) = carry, item
            results, mutables, grads = fn(
                mutables, jax.random.fold_in(key, first + index), self.pin_microbatch(microbatch)
            )
            sums = jax.tree.map(jnp.add, sums, (results.loss, results.scalars))
            if grads is not None:
                with op_role_guard(OpRole.BACKWARD):
                    total = self.pin_sum(jax.tree.map(jnp.add, total, grads))
            return (sums, mutables, total), results.arrays

        shapes = self.objective.microbatch(self.batch_type, self.rows).results[0]
        sums = jax.tree.map(lambda x: jnp.zeros((), x.dtype), (shapes.loss, shapes.scalars))
        with op_role_guard(OpRole.BACKWARD):
            total = jax.tree.map(
                lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), params
            )
        carry, stacks = (sums, mutables, total), []
        for run in microbatch_runs(self.batch_type.rows, self.microbatches):
            items = jax.tree.map(lambda x, run=run: stack_run(x, run, self.microbatches), batch)
            carry, stack = jax.lax.scan(step, carry, (run.first + jnp.arange(run.length), items))
            stacks.append(stack)
        (loss, scalars), mutables, total = carry
        arrays = jax.tree.map(lambda *xs: unstack_runs(xs, self.batch_type.rows), *stacks)
        return Outcome(Results(loss, scalars, arrays), mutables, total)


def _share(part: Terms, whole: Terms) -> Any:
    """A scalar whose gradients, summed over the microbatches, are those of the whole loss.

    d(total / weight) = (d total - (total / weight) d weight) / weight.
    """
    return sum(
        ratio(total - ratio(whole_total, whole_weight) * weight, whole_weight)
        for total, weight, whole_total, whole_weight in zip(*part, *whole)
    )
