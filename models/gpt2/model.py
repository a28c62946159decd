"""GPT-2, with the module names and weight shapes of Hugging Face's checkpoints."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

from autopar.errors import AutoparError
from autopar.models.causal_attention import causal_attention
from autopar.models.config_checks import check_multiple, check_positive, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """Named as in Hugging Face's `config.json`. The defaults are the 124M model's sizes."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    dropout: float = 0.0  # on the embeddings, and on each branch before it joins the residual

    def __post_init__(self) -> None:
        check_positive(self, "vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
        check_positive(self, "layer_norm_epsilon")
        check_rate(self, "dropout")
        check_multiple(self, "n_embd", "n_head")


def _dense(config: GPT2Config, features: int, name: str) -> nn.Dense:
    init = nn.initializers.normal(config.initializer_range)
    return nn.Dense(features, kernel_init=init, name=name)


def _embed(config: GPT2Config, rows: int, name: str) -> nn.Embed:
    init = nn.initializers.normal(config.initializer_range)
    return nn.Embed(rows, config.n_embd, embedding_init=init, name=name)


def _norm(config: GPT2Config, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=config.layer_norm_epsilon, use_fast_variance=False, name=name)


class AttentionCore(nn.Module):
    """A module of its own, so that a context-parallel style can replace it."""

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return causal_attention(q, k, v)


class Attention(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        fused = _dense(config, 3 * config.n_embd, "c_attn")(x)
        by_head = (*x.shape[:2], config.n_head, -1)
        q, k, v = (part.reshape(by_head) for part in jnp.split(fused, 3, axis=-1))
        mixed = AttentionCore(name="core")(q, k, v).reshape(x.shape)
        return _dense(config, config.n_embd, "c_proj")(mixed)


class MLP(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = _dense(self.config, 4 * self.config.n_embd, "c_fc")(x)
        return _dense(self.config, self.config.n_embd, "c_proj")(nn.gelu(hidden, approximate=True))


class Block(nn.Module):
    config: GPT2Config

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        config = self.config
        dropout = nn.Dropout(config.dropout, deterministic=not train, name="dropout")
        x = x + dropout(Attention(config, name="attn")(_norm(config, "ln_1")(x)))
        return x + dropout(MLP(config, name="mlp")(_norm(config, "ln_2")(x)))


class GPT2(nn.Module):
    """Maps token ids [batch, seq] to logits [batch, seq, vocab]. The head is tied to `wte`."""

    config: GPT2Config

    @nn.compact
    def __call__(self, ids: jax.Array, train: bool = False) -> jax.Array:
        config, seq = self.config, ids.shape[1]
        if seq > config.n_positions:
            raise AutoparError(
                f"Rows have {seq} tokens, but this GPT-2 has n_positions={config.n_positions}. "
                "Use shorter rows."
            )
        wte = _embed(config, config.vocab_size, "wte")
        x = wte(ids) + _embed(config, config.n_positions, "wpe")(jnp.arange(seq))
        x = nn.Dropout(config.dropout, deterministic=not train, name="dropout")(x)
        for index in range(config.n_layer):
            x = Block(config, name=f"h_{index}")(x, train)
        return wte.attend(_norm(config, "ln_f")(x))
