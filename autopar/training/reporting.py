"""The Plan of a training step."""

from autopar.plan.report import Plan, describe_program
from autopar.program.ir import Program
from autopar.training.programs import Programs


def step_plan(programs: Programs, step: Program) -> Plan:
    storage = programs.storage
    params = storage.positions(lambda state: state.params)
    groups = {
        "parameters": params,
        "optimizer state": storage.positions(lambda state: state.opt_state),
        "mutable state, replicated": storage.positions(lambda state: state.mutables),
        "batch": range(len(storage.layouts), len(step.inputs)),
    }
    paths = dict(zip(programs.frontend.outline.shapes, params))
    return describe_program(step, paths, groups, donated=len(storage.layouts))
