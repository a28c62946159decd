import subprocess
import sys

import pytest

from support import comm_checks
from support.processes import environment, free_address, launch, write_script

QUICK = [check.__name__ for check in comm_checks.QUICK]


@pytest.mark.parametrize(
    ("nproc", "names"),
    [
        (2, QUICK),
        (4, ["point_to_point", "tasks", "groups"]),
        pytest.param(4, [*QUICK, "more_dtypes"], marks=pytest.mark.slow),
    ],
    ids=["two", "four", "four_in_full"],
)
def test_calls_between_processes(nproc, names):
    job = launch("-m", "support.comm_checks", *names, nproc=nproc, options=["--timeout", 120])
    for rank in range(nproc):
        passed = [line.split()[1] for line in job.lines(rank) if line.startswith("passed ")]
        assert passed == names, job.output


@pytest.mark.slow
def test_a_rank_that_runs_out_of_data_fails_its_peers_call_at_once(tmp_path):
    source = """
    from autopar import comm
    for batch in range(3 - comm.get_rank()):
        comm.all_reduce(batch)
    """
    job = launch(write_script(tmp_path, source), check=False, timeout=120)
    assert job.status == 1
    assert job.verdict.startswith("the job failed: rank 1 finished early"), job.output
    assert "rank 1 ended without making this call" in job.verdict


@pytest.mark.slow
def test_ranks_that_joined_by_themselves_do_not_hang_when_one_raises(tmp_path):
    source = """
    import sys, jax
    from autopar import _compat, comm
    address, rank = sys.argv[1], int(sys.argv[2])
    _compat.pin_cpu_backend("127.0.0.1", 1, lambda: None)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    print("total", comm.all_reduce(comm.init_parallel_env().rank() + 1))
    1 / (1 - rank)
    comm.barrier()
    """
    command = [sys.executable, write_script(tmp_path, source), free_address()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([*command, rank], env=environment(), **pipes) for rank in "01"]
    try:
        first, second = (rank.communicate(timeout=90)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "total 3" in first and "rank 1 ended without making this call" in first
    assert "ZeroDivisionError" in second
