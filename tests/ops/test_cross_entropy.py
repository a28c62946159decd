import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from benchmarks.hlo_traffic import traffic

MESH = ap.ProcessMesh([0, 1], dim_names=["mp"])


def split(logits):
    return ap.shard_tensor(logits, MESH, [ap.Shard(-1)])


def in_float64(logits, labels, upstream):
    """The loss, the softmax and the logits' gradient."""
    logits = np.asarray(logits).astype(np.float64)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    softmax = odds / odds.sum(-1, keepdims=True)
    is_label = np.arange(logits.shape[-1]) == labels.reshape(*logits.shape[:-1], 1)
    loss = -np.log(softmax[is_label]).reshape(labels.shape)
    return loss, softmax, (softmax - is_label) * upstream.reshape(*logits.shape[:-1], 1)


def with_gradient(logits, labels, upstream):
    loss, pull_back, softmax = jax.vjp(
        lambda x: ap.softmax_cross_entropy(x, labels, return_softmax=True), logits, has_aux=True
    )
    return loss, softmax, *pull_back(upstream)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("rows", "column", "transform"),
    [((10,), (1,), lambda fn: fn), ((3, 10), (), jax.jit), ((2, 10), (1,), ap.to_static)],
    ids=["eager", "jit", "static"],
)
def test_loss_softmax_and_gradient_match_float64(rows, column, transform, dtype):
    rng = np.random.default_rng(0)
    logits = rng.uniform(-40, 40, (*rows, 1000)).astype(dtype)
    labels = rng.integers(1000, size=rows + column, dtype=np.int32)
    upstream = rng.uniform(-10, 10, labels.shape).astype(np.float32)
    loss, softmax, grad = transform(with_gradient)(split(logits), labels, upstream)
    expected = in_float64(logits, labels, upstream)
    assert (loss.shape, loss.dtype, grad.dtype) == (labels.shape, jnp.float32, dtype)
    assert ap.placements_of(softmax) == ap.placements_of(grad) == [ap.Shard(len(rows))]
    np.testing.assert_allclose(loss, expected[0], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(softmax, expected[1], rtol=1e-5, atol=1e-8)
    rounding = max(float(jnp.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(np.asarray(grad, float), expected[2], rtol=rounding, atol=1e-6)


@pytest.mark.parametrize("transform", [jax.jit, ap.to_static])
def test_odd_rows(transform):
    logits = np.tile(np.log([1, 1, 2, 4], dtype=np.float32), (7, 1))
    logits[0] = logits[1, :2] = logits[2, 0] = -np.inf  # row 1 has a whole shard of them
    labels = np.array([-100, 3, 0, 4, -1, 4, 2], np.int32)
    upstream = np.array([1, 1, 1, 1, 1, 0, 1], np.float32)
    loss, _, grad = transform(with_gradient)(split(logits), labels, upstream)
    nan = np.nan
    np.testing.assert_allclose(loss, [0, np.log(1.5), np.inf, nan, nan, nan, np.log(4)], 1e-6)
    expected = [
        [0, 0, 0, 0],
        [0, 0, 1 / 3, -1 / 3],
        [-1, 1 / 7, 2 / 7, 4 / 7],
        [nan] * 4,
        [nan] * 4,
        [0, 0, 0, 0],  # out of range, but masked out of the loss
        [1 / 8, 1 / 8, -3 / 4, 1 / 2],
    ]
    np.testing.assert_allclose(grad, expected, atol=1e-6)


def test_labels_of_any_integer_type_keep_their_meaning():
    logits = np.zeros((2, 200), np.float32)
    wraps_to_3, wraps_to_ignored = np.array([2**32 + 3, 0]), np.array([156, 0], np.uint8)
    assert np.isnan(ap.softmax_cross_entropy(logits, wraps_to_3)).tolist() == [True, False]
    losses = ap.softmax_cross_entropy(logits, wraps_to_ignored)
    np.testing.assert_allclose(losses, np.log(200), 1e-6)
    assert ap.softmax_cross_entropy(logits, wraps_to_ignored, ignore_index=156)[0] == 0


def compiled_gradient(loss_fn, classes, dtype=np.float32):
    labels = np.zeros(64, np.int32)
    step = jax.jit(jax.value_and_grad(lambda x, labels: loss_fn(x, labels).sum()))
    return step.lower(split(np.zeros((64, classes), dtype)), labels).compile()


@pytest.mark.parametrize("classes", [100, 4000])
def test_three_values_per_token_are_sent_and_none_backward(classes):
    args = split(np.zeros((64, classes), np.float32)), np.zeros(64, np.int32)
    forward = jax.jit(ap.softmax_cross_entropy).lower(*args).compile()
    both = compiled_gradient(ap.softmax_cross_entropy, classes)
    static = ap.to_static(jax.value_and_grad(lambda *xs: ap.softmax_cross_entropy(*xs).sum()))
    static(*args)
    for compiled in (forward, both, *static.executables.values()):
        assert traffic(compiled) == {"all_reduce": 3 * 64 * 4}
    assert static.plan.traffic_bytes == 3 * 64 * 4


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_needs_no_more_memory_than_optax(dtype):
    ours, theirs = (
        compiled_gradient(fn, 4000, dtype).memory_analysis().temp_size_in_bytes
        for fn in (ap.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    )
    assert ours <= theirs


def test_vmap_second_derivatives_and_a_users_own_shard_map():
    logits = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32)
    labels = np.array([[0, 5, 2, 2], [1, 3, 4, 0]])
    rows = jax.P("mp")

    def everything(fn, logits):
        mapped = jax.vmap(fn, in_axes=(1, 1), out_axes=1)(logits, labels)
        local = jax.shard_map(fn, mesh=MESH.jax_mesh, in_specs=rows, out_specs=rows)
        curvature = jax.hessian(lambda x: fn(x, labels).sum())(logits)
        return mapped, curvature, jax.grad(lambda x: local(x, labels).sum())(logits)

    fns = ap.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels
    run = jax.jit(everything, static_argnums=0)
    for found, expected in zip(*(run(fn, logits) for fn in fns)):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_logits_on_a_mesh_of_explicit_axes():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("mp",)), jax.P(None, "mp"))
    logits, labels = np.arange(8, dtype=np.float32).reshape(2, 4), np.array([0, 3])
    with jax.set_mesh(sharding.mesh):
        found = with_gradient(jax.device_put(logits, sharding), labels, jnp.ones(2))
    for ours, expected in zip(found, in_float64(logits, labels, np.ones(2))):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_a_trainer_takes_a_vocabulary_that_does_not_divide():
    rng = np.random.default_rng(0)
    # Below zero, padding that was not masked would win. 13 is out of range, but inside the padding.
    model = nnx.Linear(5, 13, bias_init=nnx.initializers.constant(-9), rngs=nnx.Rngs(0))
    x = rng.normal(size=(8, 5)).astype(np.float32)
    labels = np.array([12, 0, -100, 13, 7, 3, 12, 8], np.int32)
    counts = (labels >= 0) & (labels < 13)

    def loss_fn(model, batch):
        losses = ap.softmax_cross_entropy(model(batch[0]), batch[1])
        return ap.mean(losses, weights=batch[2]), losses

    config = {"mp_config": {"parallelize_plan": {"": ap.ColWiseParallel()}}, "accumulate_steps": 2}
    batch = x, labels, counts
    mesh = {"dp": 2, "mp": 4}
    trainer = ap.parallelize(model, optax.sgd(1.0), loss_fn, batch, mesh=mesh, config=config)
    output = trainer.step(batch)
    loss, _, grad = in_float64(model(x[counts]), labels[counts], np.full(6, 1 / 6))
    np.testing.assert_allclose(output.loss, loss.mean(), 1e-6)
    np.testing.assert_array_equal(np.asarray(output.aux)[~counts], [0, np.nan])
    expected = model.kernel[...] - x[counts].T @ grad
    np.testing.assert_allclose(trainer.params["kernel"], expected, atol=1e-6)
    assert trainer.state.params["kernel"][...].addressable_shards[0].data.shape == (5, 4)
    assert not [c for c in trainer.plan.collectives if "mp" in c.mesh_dims and "gather" in c.kind]


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (np.zeros((2, 4), int), np.zeros(2, int), "float logits"),
        (np.zeros(()), np.zeros((), int), "float logits"),
        (np.zeros((2, 4)), np.zeros(2), r"integer class ids of shape \[2\] or \[2, 1\]"),
        (np.zeros((2, 4)), np.zeros((2, 4), int), r"not int32 \[2, 4\]"),
    ],
)
def test_bad_operands_are_refused(logits, labels, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.softmax_cross_entropy(logits, labels)
