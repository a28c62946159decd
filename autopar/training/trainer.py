"""The Trainer: state on the devices, and the compiled programs that advance it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from autopar.errors import AutoparError
from autopar.lowering.executable import Executable
from autopar.plan.report import Plan
from autopar.sharding.dispatch import no_ambient_mesh
from autopar.training.arguments import split_arguments
from autopar.training.batches import BatchType, feed, inspect_batch
from autopar.training.evaluation import combine
from autopar.training.objective import Objective, StepOutput, to_output
from autopar.training.pieces import Piece
from autopar.training.programs import Lowered, Programs
from autopar.training.reporting import step_plan
from autopar.training.state import TrainState, step_key
from autopar.training.verification import Verification, verify


class _Runner:
    """One program on the trainer's mesh."""

    def __init__(self, lowered: Lowered, mesh: jax.sharding.Mesh, name: str, donated: int) -> None:
        self.lowered = lowered
        self.executable = Executable(lowered.program, mesh, name, range(donated))
        self.has_run = False

    def __call__(self, state: Sequence[jax.Array], args: Sequence[Any]) -> list[jax.Array]:
        fed = map(feed, args, self.executable.input_types[len(state) :])
        outputs = self.executable(*state, *fed)
        self.has_run = True
        return outputs

    def unflatten(self, outputs: Sequence[jax.Array]) -> Any:
        return jax.tree.structure(self.lowered.result).unflatten(outputs)

    @cached_property
    def _output_structure(self) -> Any:
        return jax.tree.structure(self.lowered.result[1])

    def split(self, outputs: list[jax.Array]) -> tuple[list[jax.Array], StepOutput]:
        """For a program that returns (something, (aux, loss))."""
        cut = len(outputs) - self._output_structure.num_leaves
        values = self._output_structure.unflatten(outputs[cut:])
        return outputs[:cut], to_output(values, self.lowered.aux_structure)


class Trainer:
    """Made by `ap.parallelize`."""

    def __init__(
        self,
        programs: Programs,
        example: BatchType | None,
        make_state: Callable[[], list[jax.Array]],
    ) -> None:
        self._programs, self._storage, self._example = programs, programs.storage, example
        self._runners: dict[tuple[str, Hashable], _Runner] = {}
        self._evaluated: dict[Callable[..., Any], Objective] = {}
        if example is not None and programs.objective is not None:
            self._runner("step", example)  # so that bad input is refused before anything compiles
        self._leaves = make_state()

    def step(self, batch: Any) -> StepOutput:
        """One update. It returns without waiting for the devices."""
        leaves, batch_type = inspect_batch(batch)
        runner = self._runner("step", batch_type)
        self._leaves, output = runner.split(runner(self._leaves, leaves))
        self._example = self._example or batch_type
        return output

    def value_and_grad(self, batch: Any) -> tuple[StepOutput, dict[str, jax.Array]]:
        """What `step` would return, and the gradients keyed like `params`. Nothing is updated."""
        leaves, batch_type = inspect_batch(batch)
        runner = self._runner("gradients", batch_type)
        grads, output = runner.split(runner(self._leaves, leaves))
        return output, dict(zip(self._programs.frontend.outline.shapes, grads))

    def evaluate(
        self, batches: Iterable[Any], loss_fn: Callable[..., Any] | None = None
    ) -> StepOutput:
        """What `step` returns, over all the batches as if they were one, in evaluation mode."""
        if isinstance(batches, dict | np.ndarray | jax.Array):
            raise AutoparError("evaluate takes an iterable of batches. For one, pass [batch].")
        loss_fn = loss_fn or self._objective("evaluate").loss_fn
        if loss_fn not in self._evaluated:
            self._evaluated[loss_fn] = self._programs.objective_for(loss_fn, train=False)
        objective, microbatches = self._evaluated[loss_fn], self._programs.config.accumulate_steps
        results = []
        for number, batch in enumerate(batches):
            leaves, batch_type = inspect_batch(batch)
            runner = self._runner("evaluation", batch_type, objective)
            if number > 0:
                with no_ambient_mesh():
                    objective.check_combinable(batch_type, -(-batch_type.rows // microbatches))
            first = np.asarray(number * microbatches, np.int32)
            results.append(runner.unflatten(runner(self._leaves, [*leaves, first])))
        if not results:
            raise AutoparError(
                "evaluate got no batches. If it was given an iterator, make a new one."
            )
        return to_output(combine(results), runner.lowered.aux_structure)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward pass, in evaluation mode. The result stays sharded."""
        arguments = split_arguments(args, kwargs)

        def call(model: Any, arrays: Any) -> Any:
            args, kwargs = arguments.rebuild(arrays)
            return model(*args, **kwargs)

        runner = self._cached(
            "forward", arguments.key, lambda: self._programs.forward(call, arguments.types)
        )
        return runner.unflatten(runner(self._leaves, arguments.arrays))

    @property
    def params(self) -> dict[str, jax.Array]:
        """By dotted path, in logical shapes. They are valid until the next step."""
        stored = jax.tree.leaves(self.state.params)
        return dict(zip(self._programs.frontend.outline.shapes, self._params.logical(stored)))

    @property
    def state(self) -> TrainState:
        """The arrays themselves, padded where a dim does not divide, valid until the next step.

        Assigning copies. It takes leaves in their padded or their logical shapes.
        """
        return self._storage.structure.unflatten(self._leaves)

    @state.setter
    def state(self, state: TrainState) -> None:
        self._leaves = self._storage.store(state)

    def export(self) -> Any:
        """A plain NNX module, or Linen variables, that later steps leave alone."""
        state = self.state
        stored = jax.tree.leaves((state.params, state.mutables))
        variables = self._variables.structure.unflatten(self._variables.logical(stored, copy=True))
        with no_ambient_mesh():
            return self._programs.frontend.export(*variables, step_key(state))

    @cached_property
    def plan(self) -> Plan:
        """What a step on the example batch does."""
        if self._example is None:
            raise AutoparError("The plan is that of a step, so pass example_batch to parallelize.")
        return step_plan(self._programs, self._runner("step", self._example).lowered.program)

    @property
    def executables(self) -> dict[str, jax.stages.Compiled]:
        """All that `step` has run: one for each shape of batch."""
        steps = [r for (kind, _), r in self._runners.items() if kind == "step" and r.has_run]
        return {
            f"step_{number + 1}" if number else "step": runner.executable.compiled
            for number, runner in enumerate(steps)
        }

    def verify(self, batch: Any) -> Verification:
        """Compare loss and gradients with one device's, and the state's replicas with each other.

        The model and its gradients must fit on one device.
        """
        output, grads = self.value_and_grad(batch)
        with no_ambient_mesh():
            return verify(
                self._programs, self._objective("verify"), self._leaves, batch, output, grads
            )

    # A subclass that keeps its state in another way overrides the next three.

    @property
    def _shapes(self) -> TrainState:
        """The state's logical shapes and dtypes, which depend on no mesh or plan."""
        return self._storage.shapes

    def _pieces(self) -> list[Piece]:
        """Arrays that cover the state, listed alike in every process."""
        return [Piece(index, array) for index, array in enumerate(self._leaves)]

    def _take(self, arrays: list[Any]) -> None:
        """Replace the array of each piece by one of the same type and sharding."""
        self._leaves = arrays

    @cached_property
    def _params(self) -> Any:
        return self._storage.part(lambda state: state.params)

    @cached_property
    def _variables(self) -> Any:
        return self._storage.part(lambda state: (state.params, state.mutables))

    def _objective(self, needed_by: str) -> Objective:
        if self._programs.objective is None:
            raise AutoparError(f"{needed_by} needs a loss. Pass loss_fn to parallelize.")
        return self._programs.objective

    def _runner(
        self, kind: str, batch_type: BatchType, objective: Objective | None = None
    ) -> _Runner:
        objective = objective or self._objective("Training")
        lower = getattr(self._programs, kind)
        return self._cached(kind, (objective, batch_type), lambda: lower(objective, batch_type))

    def _cached(self, kind: str, key: Hashable, lower: Callable[[], Lowered]) -> _Runner:
        if (kind, key) not in self._runners:
            with no_ambient_mesh():
                donated = len(self._storage.layouts) if kind == "step" else 0
                runner = _Runner(lower(), self._programs.mesh.jax_mesh, kind, donated)
            self._runners[kind, key] = runner
        return self._runners[kind, key]
