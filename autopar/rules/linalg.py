"""FFTs and linear algebra, which split over their batch dims."""

from autopar.rules.aligned import batched, named_dims
from autopar.rules.factors import Dim, Rule, Signature, blockwise, declare
from autopar.rules.linearity import linear_in
from autopar.rules.registry import rule

ON_MATRICES = """
    cholesky cholesky_update eig eigh hessenberg householder_product lu ormqr qr schur
    svd symmetric_product tridiagonal
"""


@rule(*ON_MATRICES.split())
def _on_matrices(op: Signature) -> Rule:
    return blockwise(batched(op, op.inputs[0].ndim - 2))


@rule("lu_pivots_to_permutation")
def _pivots(op: Signature) -> Rule:
    return blockwise(batched(op, op.inputs[0].ndim - 1))


@rule("tridiagonal_solve")
def _tridiagonal_solve(op: Signature) -> Rule:
    return blockwise(batched(op, op.inputs[0].ndim - 1, **linear_in(op, [3])))


@rule("triangular_solve")
def _triangular_solve(op: Signature) -> Rule:
    """Each right-hand side is solved on its own, so they split too."""
    batch = named_dims(op.inputs[0].ndim - 2)
    sides: list[Dim] = [None, "n"] if op.params["left_side"] else ["n", None]
    rhs = batch + (sides if op.inputs[1].ndim == op.inputs[0].ndim else [None])
    return blockwise(declare(op, [[*batch, None, None], rhs], [rhs], **linear_in(op, [1])))


@rule("fft")
def _fft(op: Signature) -> Rule:
    batch_ndim = op.inputs[0].ndim - len(op.params["fft_lengths"])
    return blockwise(batched(op, batch_ndim, **linear_in(op, [0])))
