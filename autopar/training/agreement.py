"""Keeping the processes of a job on one program and one batch."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.comm.agreement import on_each, on_first
from autopar.comm.meeting import name_ranks
from autopar.errors import AutoparError
from autopar.program.ir import Program
from autopar.training.pieces import Piece


def decided_once(decide: Callable[[], str]) -> str:
    """What `decide` returns in process 0. A search with a time limit would differ in each."""
    return on_first("parallelize(...)", decide)


def agreed_step(call: str, pieces: Sequence[Piece]) -> int:
    """The state's step, which is its first leaf, and which a process need not hold."""

    def own() -> int | None:
        held = (p.array for p in pieces if p.leaf == 0 and p.array.sharding.addressable_devices)
        return next((int(array.addressable_data(0)) for array in held), None)

    return next(step for step in on_each(call, own) if step is not None)


def start_together(name: str, program: Program, args: Sequence[Any]) -> None:
    """Before a program's first call. One that differs between processes hangs or gives garbage."""
    ops = [(op.name, [value.shape for value in op.outputs]) for op in program.ops]
    outline = repr((program.mesh, program.input_layouts, program.output_layouts, ops))
    marks = on_each(
        f"{name}({', '.join(map(describe, args))})",
        lambda: [zlib.crc32(outline.encode()), checksum(args)],
    )
    if odd := odd_ones([mark[0] for mark in marks]):
        raise AutoparError(
            f"{name} is another program on {odd} than on rank 0. Give parallelize the same model, "
            "loss, optimizer, mesh and config in every process."
        )
    check_same_batch([mark[1] for mark in marks])


def check_same_batch(checksums: Sequence[int]) -> None:
    if odd := odd_ones(checksums):
        raise AutoparError(
            f"The batch holds other values on {odd} than on rank 0. Every process must pass the "
            "same global batch, so seed your shuffle. If each reads its own rows, use "
            "ap.shard_dataloader(batches, trainer, is_dataset_splitted=True)."
        )


def checksum(arrays: Sequence[Any]) -> int:
    """Of the arrays that this process holds by itself."""
    total = 0
    for x in arrays:
        if isinstance(x, jax.Array):
            if not x.is_fully_addressable:
                continue
            x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        total = zlib.crc32(np.asarray(x).tobytes(), total)
    return total


def describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else type(x).__name__


def odd_ones(values: Sequence[Any]) -> str:
    """The ranks whose value is not rank 0's."""
    return name_ranks(rank for rank, value in enumerate(values) if value != values[0])
