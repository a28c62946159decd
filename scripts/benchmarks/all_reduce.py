"""Times comm.all_reduce beside torch.distributed with Gloo, on loopback. Needs torch.

    python scripts/benchmarks/all_reduce.py [--nproc 2] [--calls 200]

Both run in the same processes and take turns, so that they meet the same load.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

SIZES = {"4 B": 1, "16 MB": 4 * 2**20}  # float32 elements
WARM_UP_CALLS = 5


def compare(elements: int, calls: int) -> tuple[float, float]:
    """The median seconds of a call on the slowest rank, for autopar and for torch."""
    import jax.numpy as jnp
    import numpy as np
    import torch
    import torch.distributed as dist

    from autopar import comm

    rank, size = comm.get_rank(), comm.get_world_size()
    array, tensor = jnp.full(elements, rank + 1, jnp.float32), torch.empty(elements)
    seconds = np.empty((calls + WARM_UP_CALLS, 2))
    for row in seconds:
        dist.barrier()
        start = time.perf_counter()
        total = comm.all_reduce(array).block_until_ready()
        row[0] = time.perf_counter() - start

        tensor.fill_(rank + 1)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        row[1] = time.perf_counter() - start
    for result in (np.asarray(total), tensor.numpy()):
        np.testing.assert_array_equal(result, size * (size + 1) / 2)
    ours, theirs = comm.all_reduce(seconds[WARM_UP_CALLS:], "max").T
    return statistics.median(ours), statistics.median(theirs)


def run_rank(rendezvous: str, calls: int) -> None:
    import torch.distributed as dist

    from autopar import comm

    rank, size = comm.get_rank(), comm.get_world_size()
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)
    for label, elements in SIZES.items():
        ours, theirs = compare(elements, calls)
        if rank == 0:
            print(
                f"{size} ranks, {label:>5}: autopar {ours * 1e3:7.2f} ms, "
                f"torch {theirs * 1e3:7.2f} ms, ratio {ours / theirs:.2f}"
            )
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--rendezvous", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rendezvous:
        run_rank(args.rendezvous, args.calls)
        return 0
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "autopar", "launch", f"--nproc={args.nproc}"]
        rank = [__file__, f"--calls={args.calls}", f"--rendezvous={folder}/store"]
        return subprocess.call([*launcher, "--devices-per-proc=1", *rank], env=os.environ | env)


if __name__ == "__main__":
    sys.exit(main())
