import pytest

from support import comm_checks
from support.processes import launch

QUICK = [check.__name__ for check in comm_checks.QUICK]


@pytest.mark.parametrize(
    ("nproc", "names"),
    [
        (2, QUICK),
        (4, ["movements", "point_to_point", "tasks", "groups"]),
        pytest.param(4, [*QUICK, "more_dtypes"], marks=pytest.mark.slow),
    ],
    ids=["two", "four", "four_in_full"],
)
def test_calls_between_processes(nproc, names):
    job = launch("-m", "support.comm_checks", *names, nproc=nproc, options=["--timeout", 120])
    for rank in range(nproc):
        passed = [line.split()[1] for line in job.lines(rank) if line.startswith("passed ")]
        assert passed == names, job.output
