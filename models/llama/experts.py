"""A top-2 mixture of experts, in place of the feed-forward block."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from autopar.models.llama.config import EXPERTS_PER_TOKEN, LlamaConfig
from autopar.models.llama.mlp import MLP
from autopar.models.llama.projection import projection


class MixtureOfExperts(nnx.Module):
    """Maps [batch, seq, hidden] to the same, and a load-balancing loss for each sequence.

    Each expert has a fixed number of seats for each sequence. They go to the earliest tokens, and
    a token that finds none gets nothing from that expert. So a sequence's result depends neither
    on later tokens nor on the other sequences, however the batch is split.
    """

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.capacity_factor = config.expert_capacity_factor
        self.router = projection(config.hidden_size, config.num_local_experts, config, rngs)
        keys = jax.random.split(rngs.params(), config.num_local_experts)
        self.experts = nnx.vmap(lambda key: MLP(config, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        batch, seq, width = x.shape
        odds = jax.nn.softmax(self.router(x).astype(jnp.float32))
        count = odds.shape[-1]
        weights, choices = jax.lax.top_k(odds, EXPERTS_PER_TOKEN)
        weights = (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)

        capacity = min(seq, math.ceil(self.capacity_factor * EXPERTS_PER_TOKEN * seq / count))
        is_chosen = jax.nn.one_hot(choices, count, dtype=jnp.int32)
        asks = is_chosen.sum(2)
        ahead = (is_chosen * (asks.cumsum(1) - asks)[:, :, None]).sum(-1)
        seats = jnp.where(ahead < capacity, choices * capacity + ahead, count * capacity)

        seated = jax.vmap(_seat, in_axes=(0, 0, None))(x, seats, count * capacity)
        run = nnx.vmap(lambda expert, tokens: expert(tokens), in_axes=(0, 1), out_axes=1)
        served = run(self.experts, seated.reshape(batch, count, capacity, width))
        answers = jax.vmap(_collect)(served.reshape(seated.shape), seats)

        # It is 1 when the load is even, and grows as the router favours some experts.
        load = asks.mean(1) / EXPERTS_PER_TOKEN
        return (answers * weights[..., None]).sum(2), count * (load * odds.mean(1)).sum(-1)


def _seat(tokens: jax.Array, seats: jax.Array, count: int) -> jax.Array:
    empty = jnp.zeros((count, tokens.shape[-1]), tokens.dtype)
    return empty.at[seats].add(tokens[:, None], mode="drop")


def _collect(served: jax.Array, seats: jax.Array) -> jax.Array:
    return served.at[seats].get(mode="fill", fill_value=0)
