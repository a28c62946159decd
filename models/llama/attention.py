"""Grouped-query self-attention with rotary embeddings."""

import jax
from flax import nnx

from autopar.models.causal_attention import causal_attention
from autopar.models.llama.config import LlamaConfig
from autopar.models.llama.projection import projection
from autopar.models.llama.rotary import rotate


class AttentionCore(nnx.Module):
    """A module of its own, so that a context-parallel style can replace it."""

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return causal_attention(q, k, v)


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        kv_width = (config.num_key_value_heads or config.num_attention_heads) * config.head_dim
        self.head_dim = config.head_dim
        self.rope_theta, self.rope_scaling = config.rope_theta, config.rope_scaling
        self.q_proj = projection(width, width, config, rngs)
        self.k_proj = projection(width, kv_width, config, rngs)
        self.v_proj = projection(width, kv_width, config, rngs)
        self.core = AttentionCore()
        self.o_proj = projection(width, width, config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        by_head = (*x.shape[:2], -1, self.head_dim)
        q = rotate(self.q_proj(x).reshape(by_head), self.rope_theta, self.rope_scaling)
        k = rotate(self.k_proj(x).reshape(by_head), self.rope_theta, self.rope_scaling)
        v = self.v_proj(x).reshape(by_head)
        return self.o_proj(self.core(q, k, v).reshape(x.shape))
