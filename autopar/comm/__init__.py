"""Eager collectives between ranks: processes, or the threads of `spawn`."""

from autopar.comm.calls import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
    sendrecv,
)
from autopar.comm.current import get_rank, get_world_size, init_parallel_env, new_group
from autopar.comm.threads import spawn

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "sendrecv",
    "spawn",
]
