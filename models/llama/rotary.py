"""Rotary position embeddings."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import AutoparError
from autopar.models.config_checks import check_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3.1's: long waves are made `factor` times longer, and short ones are left alone."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __post_init__(self) -> None:
        check_positive(self, "factor", "low_freq_factor", "original_max_position_embeddings")
        if not self.high_freq_factor > self.low_freq_factor:
            raise AutoparError("rope_scaling: make high_freq_factor more than low_freq_factor.")

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
        band = [self.low_freq_factor, self.high_freq_factor]
        return frequencies * np.interp(turns, band, [1 / self.factor, 1])


@functools.lru_cache(maxsize=8)
def _rotation(
    seq: int, head_dim: int, theta: float, scaling: RopeScaling | None
) -> tuple[np.ndarray, np.ndarray]:
    """As constants: XLA would work out traced sines anew for each row and head."""
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling is not None:
        frequencies = scaling.apply(frequencies)
    angles = np.arange(seq, dtype=np.float32)[:, None, None] * frequencies.astype(np.float32)
    return np.cos(angles), np.sin(angles)


def rotate(x: jax.Array, theta: float, scaling: RopeScaling | None) -> jax.Array:
    """Rotary embedding of [batch, seq, heads, head_dim].

    Feature i pairs with feature i + head_dim/2, as Hugging Face's weights expect.
    """
    _, seq, _, head_dim = x.shape
    tables = _rotation(seq, head_dim, theta, scaling)
    cos, sin = (table.astype(x.dtype, copy=False) for table in tables)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
