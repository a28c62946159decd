"""The passes between `ap.trace` and compiled code. Each returns a new Program."""

from autopar.plan import propagation
from autopar.plan.partition import lower_reshards, partition
from autopar.program.ir import Program

__all__ = ["lower_reshards", "partition", "propagate"]


def propagate(program: Program) -> Program:
    """Place every value, both ways from the sharded arguments and the reshards in the program."""
    return propagation.propagate(program)
