"""The baseline: a Llama training step in plain JAX, sharded by hand.

One jit, donated state, and constraints on the activations. It uses nothing of autopar's.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

HEADS, LAYERS = 8, 2
Arrays = Mapping[str, Any]


def parameter_spec(path: str, mp: int, fsdp: bool) -> P:
    """Megatron's layout on mp. FSDP takes each matrix's other dim, the model's width."""
    width = "dp" if fsdp else None
    if path.endswith("scale"):
        return P()
    if mp == 1 and path.endswith("kernel"):
        return P(width)  # Gathering along dim 0 measured faster than along dim 1.
    if any(name in path for name in ("embed_tokens", "o_proj", "down_proj")):
        return P("mp", width)
    return P(width, "mp")


def llama_loss(params: Arrays, batch: Arrays, mesh: Mesh) -> jax.Array:
    rows, seq = batch["ids"].shape

    def place(x: jax.Array, features: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("dp", None, features)))

    def widen(x: jax.Array, name: str) -> jax.Array:
        return place(x @ params[f"{name}.kernel"], "mp")

    def narrow(x: jax.Array, name: str) -> jax.Array:
        return place(x @ params[f"{name}.kernel"], None)

    def norm(x: jax.Array, name: str) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        return place(x * scale * params[f"{name}.scale"], None)

    x = place(params["embed_tokens.embedding"][batch["ids"]], None)
    head_dim = x.shape[-1] // HEADS
    angles = np.outer(np.arange(seq), 1e4 ** -(np.arange(0, head_dim, 2) / head_dim))[:, None]
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    for layer in (f"layers.{index}" for index in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            widen(h, f"{layer}.self_attn.{name}_proj").reshape(rows, seq, HEADS, head_dim)
            for name in "qkv"
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q), rotate(k)) * head_dim**-0.5
        weights = jax.nn.softmax(jnp.where(np.tri(seq, dtype=bool), scores, -1e30))
        mixed = place(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape), "mp")
        x = x + narrow(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gated = jax.nn.silu(widen(h, f"{layer}.mlp.gate_proj")) * widen(h, f"{layer}.mlp.up_proj")
        x = x + narrow(gated, f"{layer}.mlp.down_proj")
    logits = widen(norm(x, "norm"), "lm_head")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


class HandwrittenTrainer:
    """Places `weights` on a dp x mp mesh, and compiles the step for batches like `batch`."""

    def __init__(
        self,
        weights: Arrays,
        optimizer: optax.GradientTransformation,
        batch: Arrays,
        *,
        dp: int,
        mp: int,
        fsdp: bool,
    ) -> None:
        mesh = Mesh(np.array(jax.devices()[: dp * mp]).reshape(dp, mp), ("dp", "mp"))
        whole, by_rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("dp"))
        of_params = {path: NamedSharding(mesh, parameter_spec(path, mp, fsdp)) for path in weights}
        of_optimizer = optax.tree_utils.tree_map_params(
            optimizer,
            lambda _, sharding: sharding,
            jax.eval_shape(optimizer.init, weights),
            of_params,
            transform_non_params=lambda _: whole,
        )
        of_state = (of_params, of_optimizer)

        @functools.partial(
            jax.jit,
            in_shardings=(of_state, by_rows),
            out_shardings=(of_state, whole),
            donate_argnums=0,
        )
        def step(state: Any, batch: Arrays) -> tuple[Any, jax.Array]:
            params, moments = state
            loss, grads = jax.value_and_grad(llama_loss)(params, batch, mesh)
            updates, moments = optimizer.update(grads, moments, params)
            return (optax.apply_updates(params, updates), moments), loss

        params = jax.device_put(weights, of_params, may_alias=False)
        self.state = (params, jax.jit(optimizer.init, out_shardings=of_optimizer)(params))
        self.compiled = step.lower(self.state, batch).compile()

    def step(self, batch: Arrays) -> jax.Array:
        self.state, loss = self.compiled(self.state, batch)
        return loss
