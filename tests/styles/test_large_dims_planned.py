"""The planner finds each split from the rules' costs, in a plain model with no config."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import autopar as ap
from autopar.models import LlamaConfig
from autopar.models.llama.experts import MixtureOfExperts


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def square_loss(model, x):
    return sum(jnp.mean(out**2) for out in jax.tree.leaves(model(x)))


def planned(build, loss_fn, batch, cluster="h100-8", **options):
    plan = ap.dry_run(build, optax.sgd(0.1), loss_fn, batch, cluster=cluster, **options).plan
    return plan, {collective.kind for collective in plan.collectives}


def test_one_large_image():
    def build():
        first, second = (nnx.Conv(n, 32, (3, 3), rngs=nnx.Rngs(0)) for n in (3, 32))
        return nnx.Sequential(first, nnx.relu, second)

    plan, kinds = planned(build, square_loss, floats(1, 8192, 8192, 3))
    one_activation = 8192 * 8192 * 32 * 4
    assert "permute" in kinds
    assert plan.memory_bytes < one_activation and plan.traffic_bytes < one_activation / 100


def test_a_large_vocabulary():
    def loss_fn(model, batch):
        return ap.mean(ap.softmax_cross_entropy(model(batch[0]), batch[1]))

    batch = floats(4096, 1024), jax.ShapeDtypeStruct((4096,), jnp.int32)
    plan, _ = planned(lambda: nnx.Linear(1024, 256000, rngs=nnx.Rngs(0)), loss_fn, batch)
    assert set(plan.placements["kernel"]) == {ap.Shard(1)}
    assert plan.traffic_bytes < 4096 * 32


def test_large_experts():
    config = LlamaConfig(num_local_experts=8, hidden_size=2048, intermediate_size=8192)
    x = floats(8, 2048, 2048)
    plan, kinds = planned(lambda: MixtureOfExperts(config, rngs=nnx.Rngs(0)), square_loss, x)
    assert set(plan.placements["experts.up_proj.kernel"]) == {ap.Shard(0)}
    assert kinds == {"all_to_all", "all_reduce"}


def test_a_models_own_ring_on_more_devices_than_there_are():
    mesh = ap.ProcessMesh(range(16), ["cp"])

    def loss_fn(model, x):
        return ap.ring_attention(model(x), x, x, mesh=mesh).mean()

    def build():
        return nnx.Linear(64, 64, rngs=nnx.Rngs(0))

    _, kinds = planned(build, loss_fn, floats(1, 65536, 2, 64), "v5e-16", mesh=mesh)
    assert "permute" in kinds and "all_to_all" not in kinds
