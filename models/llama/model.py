"""The Llama decoder. Its modules have the names that Hugging Face's checkpoints use."""

import jax
from flax import nnx

from autopar.models.llama.attention import Attention
from autopar.models.llama.config import LlamaConfig
from autopar.models.llama.mlp import MLP
from autopar.models.llama.projection import projection


def _norm(config: LlamaConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)


class DecoderLayer(nnx.Module):
    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, rngs)
        self.self_attn = Attention(config, rngs=rngs)
        self.post_attention_layernorm = _norm(config, rngs)
        self.mlp = MLP(config, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x)))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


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
        self.norm = _norm(config, rngs)
        if not config.tie_word_embeddings:
            self.lm_head = projection(config.hidden_size, config.vocab_size, config, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.embed_tokens(ids)
        if isinstance(self.layers, DecoderLayer):
            run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            x = run(x, self.layers)
        else:
            for layer in self.layers:
                x = layer(x)
        x = self.norm(x)
        return self.embed_tokens.attend(x) if self.config.tie_word_embeddings else self.lm_head(x)
