"""The attention that the decoders share."""

import jax
import jax.numpy as jnp


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Attention over [batch, seq, heads, head_dim]. k and v may have fewer heads than q."""
    _, seq, heads, head_dim = q.shape
    # Grouping the queries in their place would make XLA transpose the scores.
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) if x.shape[2] < heads else x for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * head_dim**-0.5
    scores = jnp.where(jnp.tri(seq, dtype=bool), scores, jnp.finfo(jnp.float32).min)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)
