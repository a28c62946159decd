"""The models, batches and layouts that the benchmarks share."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import autopar as ap
from autopar.models import Llama, LlamaConfig, llama_plan

DEVICES = 8
OPTIMIZER = optax.adamw(3e-4)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A Llama of 2 layers and 8 heads, with an untied head."""

    vocab: int
    width: int
    mlp: int
    rows: int
    seq: int

    @property
    def config(self) -> LlamaConfig:
        return LlamaConfig(
            vocab_size=self.vocab,
            hidden_size=self.width,
            intermediate_size=self.mlp,
            num_hidden_layers=2,
            num_attention_heads=8,
        )

    def model(self) -> Llama:
        return Llama(self.config, rngs=nnx.Rngs(0))

    def batch(self) -> dict[str, np.ndarray]:
        ids, labels = np.random.default_rng(0).integers(
            self.vocab, size=(2, self.rows, self.seq), dtype=np.int32
        )
        return {"ids": ids, "labels": labels}


@dataclasses.dataclass(frozen=True)
class Layout:
    dp: int
    mp: int
    fsdp: bool = False  # whether dp also splits parameters and optimizer state

    def autopar_options(self, workload: Workload) -> dict[str, Any]:
        """The `mesh` and `config` that ask `parallelize` for this layout."""
        config: dict[str, Any] = {}
        if self.fsdp:
            # The hand-written step, too, keeps gathered weights for the backward pass.
            config["dp_config"] = {"sharding_level": 3, "reshard_after_forward": False}
        elif self.dp > 1:
            config["dp_config"] = {"sharding_level": 0}
        if self.mp > 1:
            config["mp_config"] = {"parallelize_plan": llama_plan(workload.config)}
        mesh = {name: size for name, size in (("dp", self.dp), ("mp", self.mp)) if size > 1}
        return {"mesh": mesh, "config": config}


WORKLOADS = {
    "many-tokens": Workload(vocab=512, width=128, mlp=384, rows=32, seq=64),
    "wide": Workload(vocab=1024, width=512, mlp=2048, rows=8, seq=16),
    "big-vocab": Workload(vocab=16384, width=128, mlp=384, rows=8, seq=32),
}
LAYOUTS = {
    "dp8": Layout(8, 1),
    "fsdp8": Layout(8, 1, fsdp=True),
    "mp8": Layout(1, 8),
    "fsdp4-mp2": Layout(4, 2, fsdp=True),
    "fsdp2-mp4": Layout(2, 4, fsdp=True),
}


def use_cpu_devices() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_enable_compilation_cache", False)


def loss_fn(model: Llama, batch: dict[str, jax.Array]) -> Any:
    logits = model(batch["ids"])
    return ap.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]))


def weights_of(model: Llama) -> dict[str, np.ndarray]:
    """Copies of the parameters, by dotted path."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): np.array(value[...]) for path, value in flat}
