import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import autopar as ap
from autopar.models import GPT2, GPT2Config, Llama, LlamaConfig, gpt2_plan, llama_plan
from benchmarks.hlo_traffic import collectives

IDS, LABELS = np.random.default_rng(0).integers(23, size=(2, 6, 10), dtype=np.int32)
BATCH = {"ids": IDS, "labels": LABELS}
ROWS, SEQ, WIDTH = 3, 10, 16  # of one device's residual stream, before any sequence split


def loss_fn(model, batch):
    logits = model(batch["ids"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def assert_one_devices_step(model, plan, params, loss_of, **options):
    """`params` is a flat dict, and `loss_of` takes one. Returns the step's collectives."""
    loss, grads = jax.jit(jax.value_and_grad(loss_of))(params)
    config = {"mp_config": {"parallelize_plan": plan}}
    mesh = ap.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])
    trainer = ap.parallelize(
        model, optax.sgd(1.0), loss_fn, BATCH, mesh=mesh, config=config, **options
    )
    np.testing.assert_allclose(trainer.step(BATCH).loss, loss, rtol=1e-5)
    for path, found in trainer.params.items():
        np.testing.assert_allclose(found, params[path] - grads[path], atol=1e-5, err_msg=path)
        if path.endswith("kernel"):
            assert found.addressable_shards[0].data.size * 2 == found.size, path
    return [c for compiled in trainer.executables.values() for c in collectives(compiled)]


def count(found, kind, elements):
    """How many arrays of that size come out of collectives of that kind in a step."""
    return sum(c.trips for c in found for s in c.shapes if (c.kind, np.prod(s)) == (kind, elements))


@pytest.mark.parametrize(
    ("scan", "tied", "sequence"),
    [
        pytest.param(False, False, False, marks=pytest.mark.slow),
        (True, True, True),
    ],
)
def test_llama(scan, tied, sequence):
    config = LlamaConfig(
        vocab_size=24,
        hidden_size=WIDTH,
        intermediate_size=28,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        scan_layers=scan,
        tie_word_embeddings=tied,
    )
    model = nnx.jit(lambda: Llama(config, rngs=nnx.Rngs(0)))()
    graph, state = nnx.split(model)
    params = {".".join(map(str, path)): v[...] for path, v in nnx.to_flat_state(state)}
    paths = list(params)

    def loss_of(params):
        leaves = [params[path] for path in paths]
        return loss_fn(
            nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves)), BATCH
        )

    plan = llama_plan(config, sequence_parallel=sequence)
    found = assert_one_devices_step(model, plan, params, loss_of)
    stream = ROWS * SEQ * WIDTH
    # Each layer reduces twice in each direction; the embedding and the head do so once.
    if sequence:
        assert count(found, "reduce_scatter", stream // 2) == 10
        assert count(found, "all_reduce", stream) == 0
    else:
        assert count(found, "all_reduce", stream) == 10
        assert {c.kind for c in found} == {"all_reduce"}


@pytest.mark.slow
def test_gpt2():
    model = GPT2(GPT2Config(vocab_size=23, n_positions=12, n_embd=WIDTH, n_layer=1, n_head=2))
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), IDS)
    variables = jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype(s.dtype), shapes)

    def loss_of(params):
        variables = {"params": unflatten_dict(params, sep=".")}
        return loss_fn(functools.partial(model.apply, variables), BATCH)

    params = flatten_dict(variables["params"], sep=".")
    plan = gpt2_plan(sequence_parallel=True)
    found = assert_one_devices_step(model, plan, params, loss_of, variables=variables)
    assert count(found, "reduce_scatter", ROWS * SEQ * WIDTH // 2) >= 4
