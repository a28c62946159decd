"""The Llama decoder. Its modules have the names that Hugging Face's checkpoints use."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from autopar.models.llama.attention import Attention
from autopar.models.llama.config import LlamaConfig
from autopar.models.llama.experts import MixtureOfExperts
from autopar.models.llama.mlp import MLP
from autopar.models.llama.norm import RMSNorm
from autopar.models.llama.projection import projection


class DecoderLayer(nnx.Module):
    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config, rngs=rngs)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = (MixtureOfExperts if config.num_local_experts else MLP)(config, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The new stream and, with experts, each sequence's load-balancing loss."""
        x = x + self.dropout(self.self_attn(self.input_layernorm(x)))
        fed = self.mlp(self.post_attention_layernorm(x))
        branch, imbalance = fed if isinstance(fed, tuple) else (fed, None)
        return x + self.dropout(branch), imbalance


@nnx.jit(static_argnums=0)  # so that many layers are traced once
def _layer(config: LlamaConfig, key: jax.Array) -> DecoderLayer:
    params, dropout = jax.random.split(key)
    return DecoderLayer(config, rngs=nnx.Rngs(params=params, dropout=dropout))


class Llama(nnx.Module):
    """Maps token ids [batch, seq] to logits [batch, seq, vocab].

    One seed gives the same weights whether the layers are unrolled or scanned.
    """

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        init = nnx.initializers.normal(config.initializer_range)
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.hidden_size, embedding_init=init, rngs=rngs
        )
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers = (
            nnx.vmap(lambda key: _layer(config, key))(keys)
            if config.scan_layers
            else nnx.List([_layer(config, key) for key in keys])
        )
        self.norm = RMSNorm(config)
        if not config.tie_word_embeddings:
            self.lm_head = projection(config.hidden_size, config.vocab_size, config, rngs)

    def __call__(self, ids: jax.Array, *, return_router_loss: bool = False) -> Any:
        """`return_router_loss` adds the experts' weighted load-balancing loss, shaped [batch]."""
        x = self.embed_tokens(ids)
        if isinstance(self.layers, DecoderLayer):
            x, imbalances = nnx.scan(lambda x, layer: layer(x))(x, self.layers)
        else:
            imbalances = []
            for layer in self.layers:
                x, imbalance = layer(x)
                imbalances.append(imbalance)
        x = self.norm(x)
        logits = self.embed_tokens.attend(x) if self.config.tie_word_embeddings else self.lm_head(x)
        if not return_router_loss:
            return logits
        if not self.config.num_local_experts:
            return logits, jnp.zeros(len(ids))
        return logits, self.config.router_aux_loss_coef * jnp.asarray(imbalances).mean(0)
