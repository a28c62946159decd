"""Checks of `autopar.comm` that every rank runs, as a thread or, under the launcher, a process.

Each rank can build every rank's data, so NumPy gives the expected values.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autopar import comm
from autopar.errors import AutoparError

REFERENCE = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "prod": np.prod}


def data(shape, dtype):
    """Every rank's array, stacked."""
    values = np.random.default_rng(0).uniform(-4, 4, (comm.get_world_size(), *shape))
    return values > 0 if dtype is bool else values.astype(dtype)


def same(result, expected):
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.tobytes() == expected.tobytes(), (result, expected)


def reduced(result, everyone, op):
    """Exact, unless more than two floats are combined, whose order is XLA's to choose."""
    expected = REFERENCE[op](everyone.astype(np.float64), axis=0)
    if len(everyone) == 2 or op in ("max", "min") or everyone.dtype.kind in "iu":
        same(result, expected.astype(everyone.dtype))
        return
    assert (result.dtype, result.shape) == (everyone.dtype, expected.shape)
    eps = float(jnp.finfo(everyone.dtype).eps)
    np.testing.assert_allclose(np.asarray(result, np.float64), expected, 2 * eps, 16 * eps)


def reductions(rank, size):
    for shape, dtype in [((2, 10, 5), np.float32), ((4, 20, 20), np.float16)]:
        everyone = data(shape, dtype)
        for op in REFERENCE:
            reduced(comm.all_reduce(everyone[rank], op=op), everyone, op)
            result = comm.reduce(jnp.asarray(everyone[rank]), dst=size - 1, op=op)
            if rank == size - 1:
                reduced(result, everyone, op)
            else:
                same(result, everyone[rank])
    for dtype, op in [(jnp.bfloat16, "sum"), (np.int32, "prod"), (np.int8, "min")]:
        everyone = data((3,), dtype)
        reduced(comm.all_reduce(everyone[rank], op), everyone, op)
    for dtype, op in [(np.float32, "sum"), (np.float16, "avg"), (np.int32, "max")]:
        everyone = data((2 * size, 3), dtype)
        own = everyone[:, 2 * rank : 2 * rank + 2]
        reduced(comm.reduce_scatter(everyone[rank], op), own, op)


def movements(rank, size, dtypes=(np.float16, bool)):
    for dtype in dtypes:
        everyone = data((2 * size, 3), dtype)
        x, own = everyone[rank], everyone[:, 2 * rank : 2 * rank + 2]
        same(comm.broadcast(x, src=1), everyone[1])
        same(comm.all_gather(x), everyone)
        same(comm.all_gather(x, tiled=True), np.concatenate(everyone))
        same(comm.all_to_all(x), np.concatenate(own))
        same(comm.scatter(x, src=1), own[1])
        gathered = comm.gather(x, dst=1)
        if rank == 1:
            same(gathered, everyone)
        else:
            assert gathered is None
        same(comm.sendrecv(x, (rank + 1) % size, (rank - 1) % size), everyone[rank - 1])


def more_dtypes(rank, size):
    movements(rank, size, (np.float32, jnp.bfloat16, np.int32, np.uint8, np.int64, np.complex64))


def nothing_is_lost(rank, size):
    same(comm.all_reduce(np.array([2**40 + 1])), np.array([size * (2**40 + 1)]))
    same(comm.broadcast(0.1 + rank, src=1), 1.1)
    same(comm.all_reduce(np.int32(rank), "avg"), np.float32((size - 1) / 2))
    flags = np.array([True, rank == 1, False])
    same(comm.all_reduce(flags), np.int32([size, 1, 0]))
    same(comm.all_reduce(flags, "max"), [True, True, False])
    one_nan_each = np.where(np.arange(size + 1) == rank, np.nan, 1).astype(np.float32)
    for op in ("max", "min"):
        assert np.isnan(comm.all_reduce(one_nan_each, op)).tolist() == [True] * size + [False]
    odd = np.float32([-0.0, np.nan, np.inf, 1e-42])
    same(comm.broadcast(odd if rank == 0 else np.full_like(odd, np.nan), 0), odd)
    same(comm.all_gather(np.float32(rank)), np.arange(size, dtype=np.float32))
    same(comm.all_gather(np.zeros((0, 3), np.float32)), np.zeros((size, 0, 3), np.float32))


def point_to_point(rank, size):
    """The first and last ranks talk while the others do nothing."""
    last = size - 1
    if rank == 0:
        assert comm.send(np.float32(3.5), last) is None
        same(comm.recv(jax.ShapeDtypeStruct((2,), jnp.bfloat16), last), jnp.ones(2, jnp.bfloat16))
    if rank == last:
        same(comm.recv(np.float32(0), 0), np.float32(3.5))
        comm.send(jnp.ones(2, jnp.bfloat16), 0, sync_op=False).wait()


def tasks(rank, size):
    x = np.full(3, rank + 1, np.float32)
    total = np.full(3, size * (size + 1) / 2, np.float32)
    if rank == 0:
        changing = x.copy()
        task = comm.all_reduce(changing, sync_op=False)
        changing[:] = -1
        assert not task.is_completed()  # rank 1 comes only after the message below
        comm.send(np.float32(0), 1)
        same(task.wait(), total)
        assert task.is_completed()
    else:
        if rank == 1:
            comm.recv(np.float32(0), 0)
        same(comm.all_reduce(x), total)
    # Calls on several channels, which the ranks start in opposite orders.
    other, right, left = comm.new_group(), (rank + 1) % size, (rank - 1) % size
    starts = [
        lambda: comm.all_reduce(x, sync_op=False),
        lambda: comm.send(x, right, sync_op=False),
        lambda: comm.recv(x, left, sync_op=False),
        lambda: comm.all_reduce(2 * x, group=other, sync_op=False),
    ]
    for _ in range(10):
        started = {i: starts[i]() for i in (range(4) if rank % 2 else reversed(range(4)))}
        same(started[0].wait(), total)
        started[1].wait()
        same(started[2].wait(), np.full(3, left + 1, np.float32))
        same(started[3].wait(), 2 * total)


def groups(rank, size):
    world = comm.init_parallel_env()
    assert (world.rank(), world.size(), world.name()) == (rank, size, "world")
    assert comm.init_parallel_env() is world
    halves = [comm.new_group(range(start, size, 2)) for start in (0, 1)]
    own, foreign = halves[rank % 2], halves[1 - rank % 2]
    assert (own.rank(), own.size(), foreign.rank()) == (rank // 2, size // 2, -1)
    assert own.name() != foreign.name()
    same(comm.all_gather(np.int32(rank), group=own), np.int32(own.ranks))
    same(comm.broadcast(np.int32(rank), own.ranks[-1], group=own), np.int32(own.ranks[-1]))
    with pytest.raises(AutoparError, match="Only members"):
        comm.barrier(foreign)


def barrier_waits(rank, size):
    if rank == 1:
        time.sleep(0.3)
    arrived = time.time()
    comm.barrier()
    assert time.time() >= comm.all_reduce(arrived, "max")


def disagreements(rank, size):
    x = np.ones((size, 2), np.float32)
    for odd_call, shown in [
        (lambda: comm.all_reduce(x[1:]), f"all_reduce(float32[{size - 1}, 2], op='sum')"),
        (lambda: comm.all_reduce(x.astype(np.int32)), f"all_reduce(int32[{size}, 2], op='sum')"),
        (lambda: comm.all_reduce(x, "max"), "op='max'"),
        (lambda: comm.all_to_all(x[1:]), "all_to_all("),
        (comm.barrier, "barrier()"),
    ]:
        with pytest.raises(AutoparError, match="disagree") as caught:
            odd_call() if rank == 1 else comm.all_reduce(x)
        first, second = str(caught.value).splitlines()[1:3]
        assert "rank 0" in first and f"all_reduce(float32[{size}, 2], op='sum')" in first
        assert "rank 1:" in second and shown in second
    if rank < 2:
        with pytest.raises(AutoparError, match=r"0: send\(float32.*\n.*1: recv\(float32\[2\]"):
            comm.recv(x[0], 0) if rank else comm.send(x, 1)
        with pytest.raises(AutoparError, match=r"(?s)rank 0: send.*rank 1: send.*sendrecv"):
            comm.send(x, 1 - rank)
        same(comm.sendrecv(x * rank, 1 - rank, 1 - rank), x * (1 - rank))
    comm.barrier()
    with pytest.raises(AutoparError, match=r"(?s)rank \d: all_reduce.*rank 1: recv|1: recv.*all_r"):
        comm.recv(x, 0) if rank == 1 else comm.all_reduce(x)
    with pytest.raises(AutoparError, match=f"cannot cut {size + 1} rows into {size}"):
        comm.reduce_scatter(np.ones(size + 1, np.float32))
    same(comm.all_reduce(x), x * size)


def missing_peer(rank, size):
    hasty = comm.new_group(timeout=0.5)
    message = r"barrier\(\) failed: .*rank 1.* did not answer within the deadline of 0.5 s"
    if rank == 1:
        comm.barrier()
    start = time.monotonic()
    with pytest.raises(AutoparError, match=message):  # the latecomer too, rather than go on alone
        comm.barrier(hasty, sync_op=False).wait()
    waited = time.monotonic() - start
    if rank != 1:
        comm.barrier()
    assert 0.5 <= comm.all_reduce(waited, "max") < 30


QUICK = [
    reductions,
    movements,
    nothing_is_lost,
    point_to_point,
    tasks,
    groups,
    barrier_waits,
    disagreements,
    missing_peer,
]


def run(check):
    comm.barrier()
    check(comm.get_rank(), comm.get_world_size())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(globals()[name])
        print("passed", name)
