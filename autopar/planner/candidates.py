"""A Candidate is one way to run the training step, priced by the cost model on its folded step.

It comes from a config by propagation, or from the integer program.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.compiler.decisions import Choices, States, record
from autopar.costs.memory import SAVED
from autopar.costs.model import Estimate, Live, estimate
from autopar.planner.kinds import axis_kinds, kind_of
from autopar.planner.mesh_search import MeshSearch, Solution
from autopar.planner.meshes import stages_of
from autopar.planner.saving import Saving
from autopar.planner.traces import Traces
from autopar.program.dataflow import zero_values
from autopar.program.ir import Op, Program
from autopar.report.plan import Plan
from autopar.rules.factors import Strategy
from autopar.sharding.layout import Layout
from autopar.sharding.mesh import ProcessMesh, describe
from autopar.step.config import DpConfig
from autopar.step.layouts import DataAxes, ParamLayout
from autopar.step.options import StepOptions


@dataclass(frozen=True, eq=False)
class Candidate:
    mesh: ProcessMesh
    options: StepOptions
    choices: Choices
    costs: Estimate
    # The folded step, placed.
    step: Program
    # What each mesh axis does, as `kinds` names it, and what that makes of the whole.
    axes: tuple[str, ...]
    kind: str
    # If the integer program found it.
    solution: Solution | None = None
    # Once it has been built in full.
    plan: Plan | None = None

    @property
    def seconds(self) -> float:
        return self.costs.seconds

    @property
    def memory_bytes(self) -> int:
        return self.costs.memory_bytes

    @property
    def stages(self) -> int:
        return stages_of(self.mesh, self.options.config)

    @property
    def settings(self) -> str:
        """Its options in words, such as " (dp=4 x mp=2, recompute full, 4 microbatches)"."""
        options, parts = self.options, []
        if self.solution and self.mesh.ndim > 1:
            parts.append(describe(self.mesh))
        if options.recompute.mode != "none":
            parts.append(
                f"recompute {'by value' if options.recompute.saved else options.recompute.mode}"
            )
        if options.microbatches > 1:
            parts.append(f"{options.microbatches} microbatches")
        if options.offload:
            parts.append("offloaded")
        return f" ({', '.join(parts)})" if parts else ""


def solved(
    traces: Traces, mesh: ProcessMesh, options: StepOptions, search: MeshSearch, found: Solution
) -> Candidate:
    step, params = traces.step(mesh, options), {}
    for index, weight in step.weights.items():
        stored = grad = update = search.layout(found, weight)
        if op := step.updates.get(index):
            grad, update = (search.layout(found, v) for v in (op.inputs[0], op.outputs[0]))
        params[index] = ParamLayout(stored, update, grad if step.sums.get(index) else update, True)
    # The batch arrives split on rows if half of it is wanted so.
    by_rows: Counter[int] = Counter()
    for value in step.batch:
        by_rows.update(dict.fromkeys(search.layout(found, value).dims[0], value.size))
    half = sum(value.size for value in step.batch) / 2
    rows = tuple(sorted(axis for axis, size in by_rows.items() if size >= half))
    data = DataAxes(rows, min(rows, default=None))
    candidate = _priced(traces, mesh, options, params, data, search.strategies(found))
    return dataclasses.replace(candidate, solution=found)


def propagated(
    traces: Traces, mesh: ProcessMesh, options: StepOptions, manual: StepOptions
) -> Candidate:
    """Return what the `manual` sections give, as choices that go with `options`."""
    builder = traces.builder(mesh, manual)
    params = {index: builder.params[index] for index in traces.step(mesh, options).weights}
    return _priced(traces, mesh, options, params, builder.data_axes, {})


def as_configured(traces: Traces, mesh: ProcessMesh, options: StepOptions) -> Candidate:
    """Return the user's sections, with FSDP on the first dim that is not the pipeline's."""
    stages = options.config.pp_config and options.config.pp_config.mesh_dim
    first = next((name for name in mesh.dim_names if name != stages), mesh.dim_names[0])
    dp = options.config.dp_config or DpConfig(sharding_level=3, mesh_dim=first)
    return propagated(traces, mesh, options, options.with_sections(dp_config=dp))


def data_parallel(
    traces: Traces, mesh: ProcessMesh, options: StepOptions, dp: DpConfig
) -> Candidate:
    """Return data parallelism with none of the user's styles, over all the devices of a stage."""
    sizes = traces.stage_mesh(mesh, options).shape
    free = options.with_sections(dp_config=None, mp_config=None, cp_config=None)
    flat = ProcessMesh(mesh.process_ids, ["dp"])
    if options.config.pp_config:
        stages = options.config.pp_config.model_copy(update={"mesh_dim": "pp"})
        free = free.with_sections(pp_config=stages)
        flat = ProcessMesh(
            np.reshape(mesh.process_ids, (stages_of(mesh, options.config), -1)), ["pp", "dp"]
        )
    found = propagated(traces, flat, free, free.with_sections(dp_config=dp))

    def spread(one: tuple[Any, ...], idle: Any) -> tuple[Any, ...]:
        return tuple(one[-1] if size > 1 else idle for size in sizes)

    params: Any = {
        path: tuple(spread(states, None) for states in three)
        for path, three in found.choices.params.items()
    }
    ops = {
        path: {
            kind: [(shape, spread(words, "")) for shape, words in decisions]
            for kind, decisions in kinds.items()
        }
        for path, kinds in found.choices.ops.items()
    }
    rows = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    choices = Choices(params, min(rows, default=None), ops, found.choices.blocks, rows)
    axes = spread(found.axes, "")
    return dataclasses.replace(found, mesh=mesh, options=options, choices=choices, axes=axes)


def with_saved(candidate: Candidate, more: Saving) -> Candidate:
    """Return the candidate with more products saved."""
    options, costs = candidate.options, candidate.costs
    gain = more.seconds * options.microbatches
    seconds, busy = costs.seconds - gain, costs.compute_seconds - gain
    live = [*costs.live, Live(SAVED, "", "", round(more.bytes))]
    costs = dataclasses.replace(costs, seconds=seconds, compute_seconds=busy, live=live)
    return dataclasses.replace(candidate, options=options.saving(more.names), costs=costs)


def _priced(
    traces: Traces,
    mesh: ProcessMesh,
    options: StepOptions,
    params: Mapping[int, ParamLayout],
    data: DataAxes,
    strategies: Mapping[Op, Strategy],
) -> Candidate:
    step, stages = traces.step(mesh, options), stages_of(mesh, options.config)
    placed = step.place(traces.stage_mesh(mesh, options), params, data, strategies)
    lowered, usage = step.lower(placed, stages)
    costs = estimate(lowered, traces.cluster, usage)
    if options.config.pp_config:
        costs = _of_one_stage(costs, traces.heaviest_stage(mesh, options) or 1, stages, options)

    def states(layout: Layout) -> States:
        return tuple(layout.state(axis) for axis in range(mesh.ndim))  # type: ignore[misc]

    layouts = {
        path: (states(param.stored), states(param.update), states(param.running_sum))
        for path, param in zip(step.paths, map(params.__getitem__, step.stand_ins))
    }
    # The sums and their first zeros have no module's path, so decisions could not tell them apart.
    sums = {add.outputs[0] for adds in step.sums.values() for add in adds}
    sums |= zero_values(placed) if sums else set()
    choices = Choices(layouts, data.storage, record(placed, sums), step.blocks, data.rows)
    axes = axis_kinds(placed, usage, data.rows)
    return Candidate(mesh, options, choices, costs, placed, axes, kind_of(axes, stages))


def _of_one_stage(whole: Estimate, share: float, stages: int, options: StepOptions) -> Estimate:
    """Return a lower bound, with free transfers. A pipeline that may win is priced by task."""
    assert options.config.pp_config is not None
    bubble = (stages - 1) / (options.microbatches * options.config.pp_config.vpp_degree)
    seconds, busy = whole.seconds * share * (1 + bubble), whole.compute_seconds * share
    return Estimate(seconds, busy, round(whole.traffic_bytes * share), whole.live)
