"""The Plan of a pipelined step."""

import collections
import dataclasses
from collections.abc import Sequence

from autopar.pipeline.layers import op_cost
from autopar.pipeline.schedules import idle_over_busy, simulate
from autopar.pipeline.table import Send, Table
from autopar.pipeline.tasks import Task
from autopar.plan.memory import peak_temporaries, value_bytes
from autopar.plan.report import Plan, describe_program
from autopar.plan.timeline import Timeline
from autopar.plan.traffic import Collective, collectives_of
from autopar.program.stamps import OpRole
from autopar.sharding.layout import Sizes, local_bytes
from autopar.sharding.placements import Shard
from autopar.training.pipeline_homes import Held
from autopar.training.pipeline_programs import PipelinePrograms, Staged
from autopar.training.programs import Lowered


def pipeline_plan(programs: PipelinePrograms, step: Lowered) -> Plan:
    """Traffic is that of the stage that sends most, and memory that of the fullest."""
    assert isinstance(step, Staged)
    table, stages, shapes = step.table, range(programs.stages), programs.frontend.outline.shapes
    leaves = [index for index, held in enumerate(programs.homes) for _ in held.stages]
    positions = programs.storage.positions(lambda state: state.params)
    first_pieces = {path: leaves.index(index) for path, index in zip(shapes, positions)}
    plan = describe_program(step.program, first_pieces, {})
    homes = dict(zip(shapes, programs.homes_of(lambda state: state.params)))
    placements = {path: list(plan.placements[path]) for path in shapes}
    for path, held in homes.items():
        if held.cut:
            placements[path][programs.axis] = Shard(held.cut.dim)
    sends = [_collectives(table, stage, programs.pp.mesh_dim) for stage in stages]
    memories = [_memory(programs, table, leaves, stage) for stage in stages]
    busiest = max(stages, key=lambda stage: sum(each.bytes for each in sends[stage]))
    fullest = max(stages, key=lambda stage: sum(memories[stage].values()))
    note = (
        f"Collectives are those of stage {busiest}, which sends most, and memory is that of stage "
        f"{fullest}, which holds most. A parameter lies on its own stage alone."
    )
    return dataclasses.replace(
        plan,
        mesh=programs.mesh,
        placements=placements,
        shapes=dict(shapes),
        collectives=sends[busiest],
        memory=memories[fullest],
        notes=[note, *plan.notes],
        timeline=_timeline(programs, table, homes),
    )


def _timeline(programs: PipelinePrograms, table: Table, homes: dict[str, Held]) -> Timeline:
    schedule = programs.schedule_for(programs.config.accumulate_steps)
    spans, idle = simulate(schedule), idle_over_busy(schedule)
    work = [0.0] * programs.stages
    for task, count in _call_counts(table).items():
        ops = [(op, trips) for op, trips in task.program.walk() if op.rule]
        work[task.stage] += count * sum(op_cost(op) * trips for op, trips in ops)
    return Timeline(
        schedule_mode=programs.pp.schedule_mode,
        microbatches=schedule.microbatches,
        tasks=[[[*action, *spans[action]] for action in row] for row in schedule.rows],
        idle_share=idle / (1 + idle),
        work_shares=[part / sum(work) for part in work],
        stages={
            path: [
                stage or 0
                for stage, length in zip(held.stages, held.cut.lengths if held.cut else [1])
                for _ in range(length)
            ]
            for path, held in homes.items()
        },
    )


def _call_counts(table: Table) -> collections.Counter[Task]:
    return collections.Counter(row.work for row in table.rows if isinstance(row.work, Task))


def _collectives(table: Table, stage: int, mesh_dim: str) -> list[Collective]:
    found = [
        dataclasses.replace(each, bytes=each.bytes * count, count=each.count * count)
        for task, count in _call_counts(table).items()
        if task.stage == stage
        for each in collectives_of(task.program)
    ]
    makers = {value: op for op in table.program.ops for value in op.outputs}
    sent = collections.Counter(
        (value, layout, row.work.target)
        for row in table.rows
        if isinstance(row.work, Send) and row.work.source == stage
        for value, layout in row.work.values
    )
    for (value, layout, target), count in sent.items():
        role = makers[value].role if value in makers else OpRole.FORWARD
        size = local_bytes(value.aval, layout, _sizes(table)) * count
        path = f"(to stage {target})"
        found.append(Collective("permute", path, role, size, (mesh_dim,), value.shape, count))
    return found


def _memory(
    programs: PipelinePrograms, table: Table, leaves: Sequence[int], stage: int
) -> dict[str, int]:
    sizes, program = _sizes(table), table.program
    inputs = value_bytes(program, sizes)
    names = {"params": "parameters", "opt_state": "optimizer state", "mutables": "mutable state"}
    fields = {
        index: name
        for field, name in names.items()
        for index in programs.storage.positions(lambda state, field=field: getattr(state, field))  # type: ignore[misc]
    }
    memory: collections.Counter[str] = collections.Counter(dict.fromkeys(names.values(), 0))
    for index, (value, slots) in enumerate(zip(program.inputs, table.inputs)):
        name = fields.get(leaves[index]) if index < len(leaves) else "batch"
        if name and any(table.slots[slot].stage == stage for slot in slots):
            memory[name] += inputs[value]
    peak, saved = _peak_between_inputs(table, stage)
    memory.update({"saved activations": saved, "other temporaries": peak - saved})
    return {name: size for name, size in memory.items() if size}


def _peak_between_inputs(table: Table, stage: int) -> tuple[int, int]:
    """The most that a stage holds beyond its inputs, and the most that forward passes leave."""
    sizes = _sizes(table)
    extras = {task: _temporaries(table, task) for task in table.donations if task.stage == stage}
    live: dict[int, int] = {}
    activations: set[int] = set()
    peak = saved = 0
    for work, _, outputs, dropped in table.rows:
        if isinstance(work, Task):
            typed = zip(work.program.outputs, work.program.output_layouts)
            peak = max(peak, sum(live.values()) + extras.get(work, 0))
            activations.update(outputs if work.name.startswith("forward") else ())
        for slot, (value, layout) in zip(outputs, typed if isinstance(work, Task) else work.values):
            if table.slots[slot].stage == stage:
                live[slot] = local_bytes(value.aval, layout, sizes)
        saved = max(saved, sum(size for slot, size in live.items() if slot in activations))
        for slot in dropped:
            live.pop(slot, None)
    return max(peak, saved), saved


def _temporaries(table: Table, task: Task) -> int:
    """Outputs are not counted as far as they are written over inputs."""
    program, sizes = task.program, _sizes(table)
    held = value_bytes(program, sizes)
    reused = sum(held[program.inputs[index]] for index in table.donations[task])
    # The last op of each output only names it.
    names = {op.outputs[0] for op in program.body if op.name == "copy"}
    return max(peak_temporaries(program, sizes, names) - reused, 0)


def _sizes(table: Table) -> Sizes:
    assert table.program.mesh is not None
    return tuple(table.program.mesh.shape)
