"""Grouped-query self-attention with rotary embeddings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autopar.models.causal_attention import causal_attention
from autopar.models.llama.config import LlamaConfig
from autopar.models.llama.projection import projection


@functools.lru_cache(maxsize=8)
def _rotation(seq: int, head_dim: int, theta: float) -> tuple[np.ndarray, np.ndarray]:
    """As constants: XLA would work out traced sines anew for each row and head."""
    frequencies = (theta ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
    angles = np.arange(seq, dtype=np.float32)[:, None, None] * frequencies
    return np.cos(angles), np.sin(angles)


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary embedding of [batch, seq, heads, head_dim].

    Feature i pairs with feature i + head_dim/2, as Hugging Face's weights expect.
    """
    _, seq, _, head_dim = x.shape
    cos, sin = (table.astype(x.dtype, copy=False) for table in _rotation(seq, head_dim, theta))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class AttentionCore(nnx.Module):
    """A module of its own, so that a context-parallel style can replace it."""

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return causal_attention(q, k, v)


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        kv_width = (config.num_key_value_heads or config.num_attention_heads) * config.head_dim
        self.head_dim = config.head_dim
        self.rope_theta = config.rope_theta
        self.q_proj = projection(width, width, config, rngs)
        self.k_proj = projection(width, kv_width, config, rngs)
        self.v_proj = projection(width, kv_width, config, rngs)
        self.core = AttentionCore()
        self.o_proj = projection(width, width, config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        by_head = (*x.shape[:2], -1, self.head_dim)
        q = rotate(self.q_proj(x).reshape(by_head), self.rope_theta)
        k = rotate(self.k_proj(x).reshape(by_head), self.rope_theta)
        v = self.v_proj(x).reshape(by_head)
        return self.o_proj(self.core(q, k, v).reshape(x.shape))
