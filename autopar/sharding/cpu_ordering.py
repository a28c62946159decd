"""Keeping a CPU's collectives in order around the loops and branches that hold some.

XLA's CPU runtime lets a collective begin once the one before it has begun. A plain collective
blocks until it is over, but a loop does not, so the next collective can overtake those inside it.
Devices then meet in different collectives, and the process aborts, hangs or mixes up their data.

The runtime does wait for an op whose result another reads. So the first collective after such a
loop gets its operand through a padding of no width, whose value comes from the loop. XLA's passes
move collectives and drop barriers, so this is done to the scheduled module, through JAX's hook.
In jax 0.10 a module that the hook changes loses its donations, which costs memory and nothing else.
"""

import copy
import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
from jax.extend import xla

from autopar.sharding.hlo_proto import TOKEN, add_fused_computation, add_instruction, parse_module

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_CONTROL_FLOW = ("while", "conditional")
_ELEMENT = "get-tuple-element"
_HOOK: dict[str, Any] = {"stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cpu"}


@contextmanager
def collectives_in_order() -> Iterator[None]:
    """Programs that are compiled for CPUs inside keep their collectives in order."""
    name = f"autopar-{uuid.uuid4()}"  # Other threads may be compiling too.
    xla.register_hlo_module_transformation(_in_order, name=name, **_HOOK)
    try:
        yield
    finally:
        xla.clear_hlo_module_transformation(name, **_HOOK)


@cache
def keep_collectives_in_order() -> None:
    """Does so for the rest of the process, for our loops that end up in the user's own `jit`."""
    xla.register_hlo_module_transformation(_in_order, name="autopar", **_HOOK)


def _in_order(serialized: bytes) -> bytes | None:
    """Returns the module with the waits that it lacks, or None if it lacks none."""
    if not any(opcode.encode() in serialized for opcode in _CONTROL_FLOW):
        return None
    module = parse_module(serialized)
    computations = {each.id: each for each in module.computations}
    senders: set[int] = set()
    is_cached = bool(jax.config.values["jax_compilation_cache_dir"])

    def sends(instruction: Any) -> bool:
        is_collective = instruction.opcode in _COLLECTIVES
        return is_collective or not senders.isdisjoint(instruction.called_computation_ids)

    for each in module.computations:  # A computation comes after those that it calls.
        senders |= {each.id} if any(map(sends, each.instructions)) else set()
    for run in module.schedule.entries:
        if run.computation_id not in senders:
            continue
        sequence = _Sequence(module, computations[run.computation_id], run.sequence)
        for earlier, later in itertools.pairwise([*filter(sends, sequence.instructions)]):
            # Once read from the compilation cache, a loop does not even wait for what is before it.
            unsafe = (earlier, later) if is_cached else (earlier,)
            if all(each.opcode in _COLLECTIVES for each in unsafe):
                continue
            written = _written(earlier, computations)
            if not sequence.waits(later, earlier, written):
                sequence.make_wait(later, earlier, written)
    if len(module.computations) == len(computations):
        return None
    # XLA takes the results' memory spaces anew from the root, which on a CPU has none.
    entry = computations[module.entry_computation_id]
    (root,) = (each for each in entry.instructions if each.id == entry.root_id)
    root.shape.CopyFrom(module.host_program_shape.result)
    module.computations.sort(key=lambda each: each.id in computations)  # The new ones go first.
    return module.SerializeToString()


def _written(instruction: Any, computations: dict[int, Any]) -> list[int]:
    """Returns the positions of the results that the op does not just pass through."""
    if instruction.opcode in _COLLECTIVES:
        return [*range(len(instruction.shape.tuple_shapes))]
    written, bodies = set[int](), instruction.called_computation_ids
    for body in bodies[:1] if instruction.opcode == "while" else bodies:
        by_id = {each.id: each for each in computations[body].instructions}
        root = by_id[computations[body].root_id]
        for index in range(len(instruction.shape.tuple_shapes)):
            source = by_id[root.operand_ids[index]] if root.opcode == "tuple" else root
            while source.opcode in (_ELEMENT, "bitcast"):
                source = by_id[source.operand_ids[0]]
            written |= set() if source.opcode == "parameter" else {index}
    return sorted(written)


def _size(shape: Any) -> float:
    """A tuple, a token and an empty array have no element to read, and so are never chosen."""
    is_array = not shape.tuple_shapes and shape.element_type != TOKEN
    return (is_array and math.prod(shape.dimensions)) or math.inf


class _Sequence:
    """A computation's instructions, in the order in which they run."""

    def __init__(self, module: Any, computation: Any, schedule: Any) -> None:
        self._module, self._computation, self._schedule = module, computation, schedule
        self._by_id = {each.id: each for each in computation.instructions}

    @property
    def instructions(self) -> list[Any]:
        return [self._by_id[id_] for id_ in self._schedule.instruction_ids]

    def waits(self, later: Any, earlier: Any, written: Sequence[int]) -> bool:
        following = {earlier.id}
        for each in self.instructions[self._position(earlier) : self._position(later) + 1]:
            is_passed_on = each.opcode == _ELEMENT and each.tuple_index not in written
            if not (is_passed_on and each.operand_ids[0] == earlier.id):
                following |= set() if following.isdisjoint(each.operand_ids) else {each.id}
        return later.id in following

    def make_wait(self, later: Any, earlier: Any, written: Sequence[int]) -> None:
        reader, operands = later, self._operands(later)
        if later.opcode == "while" and later.shape.tuple_shapes:
            reader = self._add(self._position(later), "tuple", later.shape, self._elements(later))
            later.operand_ids[0], operands = reader.id, self._operands(reader)
        at = min(range(len(operands)), key=lambda at: _size(operands[at].shape))
        shape = operands[at].shape
        inputs = [operands[at], self._scalar_from(earlier, written, shape.element_type)]
        widths: Any = {"dimensions": [{}] * len(shape.dimensions)}
        padded = self._add(self._position(reader), "pad", shape, inputs, padding_config=widths)
        reader.operand_ids[at] = padded.id
        # XLA reads a computation's instructions in order, so an operand must come first.
        positions = {id_: position for position, id_ in enumerate(self._schedule.instruction_ids)}
        self._computation.instructions.sort(key=lambda each: positions[each.id])

    def _elements(self, loop: Any) -> list[Any]:
        """Returns the values that a loop starts from."""
        (carry,) = self._operands(loop)
        if carry.opcode == "tuple":
            return self._operands(carry)
        return [
            self._add(self._position(loop), _ELEMENT, shape, [carry], tuple_index=index)
            for index, shape in enumerate(carry.shape.tuple_shapes)
        ]

    def _scalar_from(self, source: Any, written: Sequence[int], element_type: int) -> Any:
        """Reads it right after `source`, whose result may be overwritten before long."""

        def then(opcode: str, shape: Any, **fields: Any) -> Any:
            return self._add(self._position(source) + 1, opcode, shape, [source], **fields)

        if shapes := source.shape.tuple_shapes:
            index = min(written, key=lambda index: _size(shapes[index]))
            source = then(_ELEMENT, shapes[index], tuple_index=index)
        if rank := len(source.shape.dimensions):
            corner = copy.copy(source.shape)
            corner.dimensions[:] = [1] * rank
            source = then("slice", corner, slice_dimensions=[{"limit": 1, "stride": 1}] * rank)
            source = then("reshape", {"element_type": corner.element_type, "layout": {}})
        return then("convert", {"element_type": element_type, "layout": {}})

    def _operands(self, instruction: Any) -> list[Any]:
        return [self._by_id[id_] for id_ in instruction.operand_ids]

    def _position(self, instruction: Any) -> int:
        return [*self._schedule.instruction_ids].index(instruction.id)

    def _add(self, at: int, opcode: str, shape: Any, operands: Sequence[Any], **fields: Any) -> Any:
        if opcode not in ("tuple", _ELEMENT):  # Newer CPU runtimes compute only in fusions.
            body = add_fused_computation(self._module, opcode, shape, operands, **fields)
            opcode, fields = "fusion", {"fusion_kind": "kLoop", "called_computation_ids": [body]}
        added = add_instruction(self._computation, opcode, shape, operands, **fields)
        self._by_id[added.id] = added
        self._schedule.instruction_ids.insert(at, added.id)
        return added
