"""An estimate of what one device holds while a lowered Program runs."""

from collections.abc import Container

from autopar.program.ir import Program, Value
from autopar.program.stamps import OpRole
from autopar.sharding.layout import Sizes, local_bytes


def value_bytes(level: Program, sizes: Sizes) -> dict[Value, int]:
    """Per device, for the inputs and results at this level."""
    layouts = dict(zip(level.inputs, level.input_layouts))
    for op in level.body:
        layouts.update(zip(op.outputs, op.placed.outputs))
    return {value: local_bytes(value.aval, layout, sizes) for value, layout in layouts.items()}


def peak_temporaries(level: Program, sizes: Sizes, in_place: Container[Value] = ()) -> int:
    """The most that is live at once beyond the inputs, in program order and with no fusion.

    `in_place` are the outputs that are written over donated inputs.
    """
    held = value_bytes(level, sizes)
    last_read = {v: index for index, op in enumerate(level.body) for v in op.outputs + op.inputs}
    last_read.update(dict.fromkeys(level.outputs, len(level.body)))
    live: set[Value] = set()
    total = peak = 0
    for index, op in enumerate(level.body):
        made = [value for value in op.outputs if value not in in_place]
        live.update(made)
        total += sum(held[value] for value in made)
        peak = max(peak, total + max((peak_temporaries(b, sizes) for b in op.bodies), default=0))
        for value in op.inputs + op.outputs:
            if last_read[value] == index and value in live:
                live.remove(value)
                total -= held[value]
    return peak


def saved_activations(level: Program, sizes: Sizes) -> int:
    """What the forward pass of one microbatch keeps for the backward pass."""
    held = value_bytes(level, sizes)
    made = {value for op in level.body if op.role == OpRole.FORWARD for value in op.outputs}
    read = {value for op in level.body if op.role == OpRole.BACKWARD for value in op.inputs}
    nested = (saved_activations(body, sizes) for op in level.body for body in op.bodies)
    return max(sum(held[value] for value in made & read), max(nested, default=0))
