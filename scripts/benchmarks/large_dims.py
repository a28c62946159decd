"""Image width, vocabulary, sequence and experts, each split 8 ways: memory and bytes sent.

Every figure is read from a compiled program, so none depends on the machine's load.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.filesize import decimal

import autopar as ap
from autopar.models import LlamaConfig, ResNet, ResNetConfig, resnet_plan
from autopar.models.llama.attention import AttentionCore
from autopar.models.llama.experts import MixtureOfExperts
from benchmarks import measuring
from benchmarks.hlo_traffic import traffic
from benchmarks.workloads import DEVICES, use_cpu_devices

HEADER = ["case", "temporary memory per device", "baseline", "ratio", "sent per device"]
OPTIMIZER = optax.sgd(0.01)


def square_loss(model: Any, x: jax.Array) -> Any:
    return sum(jnp.mean(out**2) for out in jax.tree.leaves(model(x)))


def split_step(build: Callable[[], nnx.Module], x: np.ndarray, plan: dict[str, Any]) -> Any:
    config = {"mp_config": {"parallelize_plan": plan}}
    trainer = ap.parallelize(build, OPTIMIZER, square_loss, x, mesh={"mp": DEVICES}, config=config)
    trainer.step(x).loss.block_until_ready()
    return trainer.executables["step"]


def one_device_step(build: Callable[[], nnx.Module], x: np.ndarray) -> Any:
    """The same step in plain JAX. It is only compiled."""
    parts: Any = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    graph, params, rest = parts

    def step(params: Any, rest: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            return square_loss(nnx.merge(graph, params, rest, copy=True), x)

        value, grads = jax.value_and_grad(loss)(params)
        updates, _ = OPTIMIZER.update(grads, OPTIMIZER.init(params))
        return optax.apply_updates(params, updates), value

    return jax.jit(step, donate_argnums=0).lower(params, rest, x).compile()


def row(case: str, ours: Any, baseline: Any, target: float | None) -> list[str]:
    used, base = (step.memory_analysis().temp_size_in_bytes for step in (ours, baseline))
    sent = ", ".join(f"{kind} {decimal(size)}" for kind, size in sorted(traffic(ours).items()))
    return [case, decimal(used), decimal(base), measuring.against(used / base, target), sent]


def image() -> None:
    def build() -> nnx.Module:
        return ResNet(ResNetConfig(num_classes=10, features=16, depths=(1, 1)), rngs=nnx.Rngs(0))

    x = np.ones((1, 1024, 2048, 3), np.float32)
    whole = one_device_step(build, x)
    rows = [
        row(name, split_step(build, x, resnet_plan(dim=dim)), whole, 0.2)
        for name, dim in (("width", -1), ("height", 0))
    ]
    measuring.print_table(
        "A ResNet's step on a 1024 x 2048 image, against one device", HEADER, rows
    )


def vocabulary() -> None:
    split = ap.to_named_sharding({"mp": DEVICES}, [ap.Shard(1)], 2)

    def compiled(loss: Callable[..., Any], classes: int, dtype: str) -> Any:
        step = jax.jit(jax.value_and_grad(lambda logits, labels: loss(logits, labels).sum()))
        logits = jax.ShapeDtypeStruct((4096, classes), dtype, sharding=split)
        return step.lower(logits, jax.ShapeDtypeStruct((4096,), jnp.int32)).compile()

    losses = ap.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels
    rows = [
        row(f"{classes} classes, {dtype}", ours, theirs, 1)
        for classes, dtype in ((32000, "float32"), (128000, "float32"), (128000, "bfloat16"))
        for ours, theirs in [[compiled(loss, classes, dtype) for loss in losses]]
    ]
    title = "Cross entropy and its gradient on 4096 tokens, against Optax's on the same split"
    measuring.print_table(title, HEADER, rows)


class _Attention(nnx.Module):
    """Causal attention, with just enough weights that q, k and v each need a gradient."""

    def __init__(self) -> None:
        self.gains, self.core = nnx.Param(jnp.ones(3)), AttentionCore()

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.core(*(x * gain for gain in self.gains[...]))


def sequence() -> None:
    rows = []
    for backend, tokens, target in (
        ("p2p", 4096, None),
        ("p2p", 8192, 0.1),
        ("all2all", 4096, None),
    ):
        x = np.ones((1, tokens, 8, 32), np.float32)
        plan = {"": ap.PrepareContextParallel(), "core": ap.ContextParallel(backend, causal=True)}
        steps = split_step(_Attention, x, plan), one_device_step(_Attention, x)
        rows.append(row(f"{backend}, {tokens} tokens", *steps, target))
    title = "Causal attention of 8 heads and its gradient, against plain attention on one device"
    measuring.print_table(title, HEADER, rows)


def experts() -> None:
    x, rows = np.ones((8, 256, 128), np.float32), []
    for width in (512, 2048):
        config = LlamaConfig(num_local_experts=8, intermediate_size=width)

        def build(config: LlamaConfig = config) -> nnx.Module:
            return MixtureOfExperts(config, rngs=nnx.Rngs(0))

        steps = split_step(build, x, {"": ap.ExpertParallel()}), one_device_step(build, x)
        rows.append(row(f"experts of width {width}", *steps, None))
    measuring.print_table("A step of 8 experts on 2048 tokens, against one device", HEADER, rows)


def main() -> None:
    kinds = {kind.__name__: kind for kind in (image, vocabulary, sequence, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", nargs="+", choices=kinds, default=list(kinds))
    args = parser.parse_args()
    use_cpu_devices()
    print(measuring.describe_machine())
    for kind in args.kind:
        kinds[kind]()


if __name__ == "__main__":
    main()
