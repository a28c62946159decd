"""The fields of XLA's `hlo.proto` that autopar edits, since jaxlib ships no classes for it.

Protobuf keeps the fields that it does not know, so a module passes through whole.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# The element type of the values that order side effects.
TOKEN = 17
# An instruction's id has that of its computation above this many bits.
_LOCAL_ID_BITS = 32
# By message: each field's number and type. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Module": {
        "computations": (3, ["Computation"]),
        "host_program_shape": (4, "Signature"),
        "entry_computation_id": (6, "int64"),
        "schedule": (7, "Schedule"),
    },
    "Signature": {"result": (2, "Shape")},
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, ["Instruction"]),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "parameter_number": (9, "int64"),
        "fusion_kind": (11, "string"),
        "tuple_index": (13, "int64"),
        "slice_dimensions": (17, ["Slice"]),
        "padding_config": (21, "Padding"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
    },
    "Shape": {
        "element_type": (2, "int64"),
        "dimensions": (3, ["int64"]),
        "tuple_shapes": (4, ["Shape"]),
        "layout": (5, "Default"),
    },
    "Slice": {"limit": (2, "int64"), "stride": (3, "int64")},
    "Padding": {"dimensions": (1, ["Default"])},
    # Any message of which no field is set or read.
    "Default": {},
    "Schedule": {"entries": (1, ["ScheduleEntry"])},
    "ScheduleEntry": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, ["int64"])},
}


def parse_module(serialized: bytes) -> Any:
    return _module_class().FromString(serialized)


@cache
def _module_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            added = message.field.add(name=key, number=number, label=field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                added.label, kind = field.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, kind
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Module"))


def add_instruction(
    computation: Any, opcode: str, shape: Any, operands: Sequence[Any], **fields: Any
) -> Any:
    first = computation.id << _LOCAL_ID_BITS
    id_ = max((each.id + 1 for each in computation.instructions), default=first)
    fields |= {"opcode": opcode, "shape": shape, "operand_ids": [each.id for each in operands]}
    return computation.instructions.add(name=f"wait.{id_}", id=id_, **fields)


def add_fused_computation(
    module: Any, opcode: str, shape: Any, operands: Sequence[Any], **fields: Any
) -> int:
    """Adds the computation of a fusion that has this one op, and returns its id."""
    id_ = max(each.id for each in module.computations) + 1
    body = module.computations.add(name=f"wait.{id_}", id=id_)
    parameters = [
        add_instruction(body, "parameter", operand.shape, [], parameter_number=number)
        for number, operand in enumerate(operands)
    ]
    body.root_id = add_instruction(body, opcode, shape, parameters, **fields).id
    return id_
