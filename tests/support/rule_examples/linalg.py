from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.lax import linalg

from support.rule_truth import Example, floats, ints

square = floats(5, 3, 3) + 3 * np.eye(3, dtype=np.float32)
positive = square @ square.mT
vectors = floats(5, 3)
solve = partial(linalg.triangular_solve, lower=True)

EXAMPLES = [
    Example("fft", jnp.fft.fft2, floats(5, 4, 2) + 1j),
    Example("fft", jnp.fft.rfft, floats(5, 4), note="real"),
    Example("fft", jnp.fft.irfft, floats(5, 3) + 1j, note="inverse-real"),
    Example("cholesky", linalg.cholesky, positive),
    Example("cholesky_update", linalg.cholesky_update, np.triu(square[0]), vectors[0]),
    Example("eig", linalg.eig, square),
    Example("eigh", linalg.eigh, positive),
    Example("hessenberg", linalg.hessenberg, square),
    Example("householder_product", linalg.householder_product, square, vectors),
    Example("lu", linalg.lu, square),
    Example(
        "lu_pivots_to_permutation",
        lambda pivots: linalg.lu_pivots_to_permutation(pivots, 3),
        ints(5, 3, high=3),
    ),
    Example("ormqr", linalg.ormqr, square, vectors, floats(5, 3, 2)),
    Example("qr", linalg.qr, floats(5, 4, 3)),
    Example("schur", linalg.schur, square),
    Example("svd", linalg.svd, floats(5, 4, 3)),
    Example("symmetric_product", linalg.symmetric_product, square[0], positive[0]),
    Example("triangular_solve", partial(solve, left_side=True), square, floats(5, 3, 4)),
    Example("triangular_solve", solve, square, floats(5, 4, 3), note="right"),
    Example("tridiagonal", linalg.tridiagonal, positive),
    Example(
        "tridiagonal_solve",
        linalg.tridiagonal_solve,
        vectors * np.float32([0, 1, 1]),
        vectors + 4,
        vectors * np.float32([1, 1, 0]),
        floats(5, 3, 2),
    ),
]
