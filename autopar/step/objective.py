"""The user's loss on one microbatch, traced once, with its results sorted by how they combine."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from autopar.errors import AutoparError
from autopar.frontends.base import Frontend, Hooks, leaf_paths, stream_key
from autopar.ops.mean import MEAN_ARITHMETIC, Mean, keeping_terms
from autopar.program.dataflow import Dataflow
from autopar.program.ir import Program, Value
from autopar.program.pruning import prune, read_values
from autopar.sharding.mesh import ProcessMesh
from autopar.step.batches import BatchType, unwrapped
from autopar.step.forward_pass import ForwardPass
from autopar.step.results import Results, as_terms, sort_results, values_of
from autopar.step.update import Update

STEP_TYPE = jax.ShapeDtypeStruct((), jnp.int32)
_ANY_NDIM = 32


class Clock(NamedTuple):
    """What changes from one pass to the next, besides the variables and the batch."""

    key: Any
    # The number of updates done.
    step: Any

    def for_microbatch(self, number: Any) -> "Clock":
        return Clock(jax.random.fold_in(self.key, number), self.step)


class Writes(NamedTuple):
    """What forward passes leave: all the mutables, and the written parameters by position."""

    mutables: Any
    params: dict[int, Any]


@dataclass(frozen=True)
class StepOutput:
    """The loss, and whatever `loss_fn` returned beside it (or None)."""

    loss: jax.Array
    aux: Any
    # Of all the gradients, before the optimizer sees them. None unless the config asks for it.
    grad_norm: jax.Array | None = None


class Reported(NamedTuple):
    """A StepOutput as a program returns it. The loss is last, since callers wait on that array."""

    aux: dict[int, Any]
    grad_norm: Any
    loss: Any


@dataclass(frozen=True)
class Microbatch:
    """`program` maps the leaves of (params, mutables, Clock, batch) to those of `results`."""

    program: Program
    # The same before any rewrite of ours.
    as_written: Program
    # As shapes.
    results: tuple[Results, Writes]
    # For each parameter that is written, the inputs through which `program` reads it.
    readers: Mapping[int, tuple[Value, ...]]
    # Positions of the mutables that a step replaces by their gradients, such as FP8 scales.
    set_to_gradient: tuple[int, ...]
    aux_structure: Any
    aux_names: list[str]
    # The integers of `aux` that are the same in every microbatch.
    uniform: tuple[int, ...]


@dataclass(eq=False)
class LossTraces:
    """A loss's traces as written. Objectives that differ only in their rewrites share them."""

    # By the batch, and by the most dims that the sums of a masked mean may have.
    by_batch: dict[tuple[BatchType, int], Microbatch] = dataclasses.field(default_factory=dict)
    failing: set[BatchType] = dataclasses.field(default_factory=set)


class Objective:
    """A loss of the model, and the update that follows it. For evaluation there is no update."""

    def __init__(
        self,
        frontend: Frontend,
        loss_fn: Callable[..., Any],
        hooks: Hooks,
        mesh: ProcessMesh,
        *,
        train: bool,
        rewrite: Callable[[Program], Program] | None = None,
        update: Update | None = None,
        name: str | None = None,
    ) -> None:
        self.frontend, self.loss_fn, self.hooks = frontend, loss_fn, hooks
        self.mesh, self.train, self._rewrite = mesh, train, rewrite
        self._update, self.name = update, name
        self.traces = LossTraces()
        self._rewritten: dict[BatchType, Microbatch] = {}

    @property
    def update(self) -> Update:
        assert self._update is not None
        return self._update

    @property
    def trained(self) -> Sequence[int]:
        """The positions of the parameters that get gradients."""
        return self._update.trained if self._update else ()

    def microbatch(self, batch: BatchType, rows: int) -> Microbatch:
        traced, key = self.as_written(batch, rows), batch.with_rows(rows)
        if key not in self._rewritten or self._rewritten[key].as_written is not traced.as_written:
            self._rewritten[key] = self.rewritten(traced, traced.program)
        return self._rewritten[key]

    def as_written(self, batch: BatchType, rows: int) -> Microbatch:
        """Return the same before the rewrites, which take long in a deep model.

        A quotient that belongs to one row may look like a masked mean over the rows. A trace on
        other rows tells them apart, and the search for masked means is narrowed until they agree.
        """
        for max_ndim in (_ANY_NDIM, 0):
            traced = self._traced(batch.with_rows(rows), max_ndim)
            if self._is_confirmed(traced.results[0], batch, rows, max_ndim):
                return traced
        return self._traced(batch.with_rows(rows), -1)

    def rewritten(self, traced: Microbatch, program: Program) -> Microbatch:
        """Return a microbatch with `program`, which has the same inputs, after the rewrites."""
        program = self._rewrite(program) if self._rewrite else program
        readers = {index: (program.inputs[index],) for index in traced.readers}
        return dataclasses.replace(traced, program=program, readers=readers)

    def _traced(self, batch: BatchType, max_ndim: int) -> Microbatch:
        traced = self.traces.by_batch.get((batch, max_ndim))
        # Another objective's first trace may have widened the mutables, or added to them.
        if traced is None or traced.results[1].mutables is not self.frontend.mutables:
            traced = self.traces.by_batch[batch, max_ndim] = self._trace(batch, max_ndim)
        return traced

    def _is_confirmed(self, results: Results, batch: BatchType, rows: int, max_ndim: int) -> bool:
        is_alone = self.train and rows == batch.rows  # It will be combined with nothing.
        lengths = {n for x in jax.tree.leaves((results.loss, results.scalars)) for n in x.shape}
        if not results.has_masked_means or (is_alone and not lengths):
            return True
        other = batch.with_rows(2 * rows if rows == batch.rows else batch.rows)
        if other not in self.traces.failing:
            try:
                return results.adds_to(self._traced(other, max_ndim).results[0])
            except Exception:  # The loss takes only one number of rows, as with a fixed reshape.
                self.traces.failing.add(other)
        return rows not in lengths

    def check_combinable(self, batch: BatchType, rows: int) -> None:
        """Refuse arrays in `aux` that have no meaning across microbatches or batches."""
        traced = self.as_written(batch, rows)
        for index, array in traced.results[0].arrays.items():
            # A second size tells a dim of examples from one that happens to be as long.
            if array.shape[0] != rows or self._length(batch, 2 * rows, index) != 2 * rows:
                raise AutoparError(
                    f"aux{traced.aux_names[index]} has shape {list(array.shape)}, so it is neither "
                    "a scalar nor an array with a row per example, and cannot be combined across "
                    "microbatches or batches. Return it per example, or as ap.mean scalars."
                )

    def _length(self, batch: BatchType, rows: int, index: int) -> int:
        return self.as_written(batch, rows).results[0].arrays[index].shape[0]

    def _trace(self, batch: BatchType, max_ndim: int) -> Microbatch:
        found: dict[str, Any] = {}

        def call(model: Any, key: jax.Array, args: Any) -> Any:
            step, batch = args
            result = call_loss(self.loss_fn, model, batch, Clock(key, step), train=self.train)
            means = jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, Mean))
            factors = [x for mean in means if isinstance(mean, Mean) for x in mean.factors]
            return factors, sort_results(result, found)

        frontend, train = self.frontend, self.train
        forward = ForwardPass(frontend, call, self.hooks, self.mesh, train, keeps_writes=train)
        program, (factors, results), written, updated = forward.trace((STEP_TYPE, batch.abstract()))
        params = jax.tree.leaves(frontend.params)
        if factors:
            program = _without_factors(program, len(factors), len(params), batch)
        with_rows = _with_rows(program, batch)
        program, results = as_terms(program, results, with_rows, batch.rows, max_ndim)
        key = program.inputs[-len(batch.leaves) - len(Clock._fields)]
        state = [program.inputs[i] for i in (*written, *(len(params) + i for i in updated))]
        paths = enumerate(leaf_paths(frontend.mutables))
        return Microbatch(
            program,
            program,
            (results, Writes(frontend.mutables, {index: params[index] for index in written})),
            readers={index: (program.inputs[index],) for index in written},
            set_to_gradient=tuple(i for i, path in paths if frontend.is_set_to_gradient(path)),
            uniform=_uniform(program, results, [*with_rows, key, *state]),
            **found,
        )


def call_loss(
    loss_fn: Callable[..., Any], model: Any, batch: Any, clock: Clock, *, train: bool
) -> Any:
    """Calls the loss, with those of `train`, `step` and `rng` that it leaves open.

    `train` is passed even if it has a default, but not if `functools.partial` has bound it.
    """
    extras: dict[str, Any] = {}
    for position, (name, parameter) in enumerate(inspect.signature(loss_fn).parameters.items()):
        if (position < 2 and parameter.kind is not parameter.KEYWORD_ONLY) or _binds(loss_fn, name):
            continue
        if name == "train":
            extras[name] = train
        elif name in ("step", "rng") and parameter.default is parameter.empty:
            extras[name] = clock.step if name == "step" else stream_key(clock.key, "loss_fn's rng")
    try:
        with keeping_terms(True):
            return loss_fn(model, unwrapped(batch), **extras)
    except (TypeError, AttributeError) as error:
        if f"{Mean.__module__}.Mean" in str(error) or "'Mean'" in str(error):
            raise AutoparError(MEAN_ARITHMETIC) from error
        raise


def _binds(fn: Any, name: str) -> bool:
    """Returns whether a partial sets this keyword, under any decorators such as `jax.jit`."""
    if isinstance(fn, functools.partial):
        return name in fn.keywords or _binds(fn.func, name)
    return hasattr(fn, "__wrapped__") and _binds(fn.__wrapped__, name)


def finish(results: Results) -> Reported:
    scalars = {index: terms.value() for index, terms in results.scalars.items()}
    return Reported(scalars | results.integers | results.arrays, None, results.loss.value())


def to_output(reported: Reported, aux_structure: Any) -> StepOutput:
    aux = aux_structure.unflatten(reported.aux[index] for index in sorted(reported.aux))
    return StepOutput(reported.loss, aux, reported.grad_norm)


def _without_factors(program: Program, count: int, params: int, batch: BatchType) -> Program:
    """The first outputs scale means, which is exact only if every microbatch has the same."""
    read = read_values(prune(program.replace(outputs=program.outputs[:count])))
    *mutables_and_key, _ = program.inputs[params : -len(batch.leaves)]
    if not read.isdisjoint([*mutables_and_key, *_with_rows(program, batch)]):
        raise AutoparError(MEAN_ARITHMETIC)
    return prune(program.replace(outputs=program.outputs[count:]))


def _with_rows(program: Program, batch: BatchType) -> list[Value]:
    return list(itertools.compress(program.inputs[-len(batch.leaves) :], batch.has_rows))


def _uniform(program: Program, results: Results, changing: Sequence[Value]) -> tuple[int, ...]:
    """Returns the integers of `aux` that follow from none of the `changing` inputs."""
    values = values_of(results, program).integers
    varying = Dataflow(program).after(changing) if values else set()
    return tuple(index for index, value in values.items() if value not in varying)
