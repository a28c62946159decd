"""The proof that microbatches change nothing: what it accepts, and what it must not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import autopar as ap
from autopar.frontends.detection import frontend_for
from autopar.step.batches import inspect_batch
from autopar.step.builder import StepBuilder
from autopar.step.compile import WholeBackend
from autopar.step.config import Config
from autopar.step.microbatching import why_not_split
from autopar.step.options import StepOptions
from autopar.step.spec import make_spec
from support import small_llama, unseen_models

MESH = ap.ProcessMesh([0], ["dp"])


class Net(nnx.Module):
    def __init__(self, extra=None):
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.extra = extra() if extra else jnp.tanh

    def __call__(self, x):
        return self.extra(self.linear(x))


def reason_for(loss, batch, count, make=Net, train=True, **how):
    spec = make_spec(frontend_for(make, None, None, 0), optax.sgd(0.1), {}, None)
    objective = StepBuilder(
        spec, StepOptions.of(Config()), WholeBackend(MESH, ap.Cluster.detect())
    ).objective_for(loss, train=train)
    return why_not_split(objective, inspect_batch(batch)[1], count, **how)


def of_outputs(fn):
    """A loss from a function of the outputs [rows, 6, 4], the labels [rows, 6] and the weights."""
    return lambda model, batch: fn(model(batch["x"]), batch["t"], model.linear.kernel[...])


def batch_of(rows):
    return {"x": np.ones((rows, 6, 4), np.float32), "t": np.ones((rows, 6), np.int32)}


def with_backward(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return identity


def with_tangent(tangent):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda xs, ts: (xs[0], tangent(ts[0])))
    return identity


leaking = jax.custom_vjp(lambda y, _: y)
leaking.defvjp(lambda y, _: (y, None), lambda _, g: (g, g.sum(0)))


def scanned(fn, y):
    return lax.scan(lambda carry, _: (fn(carry), None), y, length=2)[0]


def centred(y):
    return y - y.mean(0)


xent = optax.softmax_cross_entropy_with_integer_labels
SAFE = {
    "masked": lambda y, t, w: ap.mean(xent(y, t), t > 0),
    "plain masked mean": lambda y, t, w: (y[..., 0] * t).sum() / t.sum(),
    "flattened": lambda y, t, w: ap.mean(xent(y.reshape(-1, 4), t.reshape(-1))),
    "time major": lambda y, t, w: ap.mean(y.swapaxes(0, 1).reshape(-1, 4) @ w),
    "len in a shape": lambda y, t, w: ap.mean(y.reshape(len(y), -1) * np.ones((len(y), 1))),
    "our cross entropy": lambda y, t, w: ap.mean(ap.softmax_cross_entropy(y, t)),
    "own row": lambda y, t, w: ap.mean(y[:, 0][jnp.arange(len(y)), t[:, 0]]),
    "plain mean": lambda y, t, w: (optax.huber_loss(y).mean(), (y.argmax(-1) == t).mean()),
    "squared mean": lambda y, t, w: y.mean() ** 2,
    "weight decay": lambda y, t, w: ap.mean(y) + 0.1 * jnp.linalg.norm(w) + ap.mean(w**2),
    "per example": lambda y, t, w: (ap.mean(y), {"top": lax.top_k(y, 2), "rate": 0.5}),
    "positions": lambda y, t, w: ap.mean(y.cumsum(1) * jnp.arange(6)[:, None] + w[t]),
    "bodies": lambda y, t, w: ap.mean(
        lax.cond(w.sum() > 0, jax.checkpoint(jax.nn.relu), lambda y: scanned(jnp.sin, y), y)
    ),
    "summed in a scan": lambda y, t, w: (
        lax.scan(lambda s, y: (s + y.sum(), None), 0.0, y.swapaxes(0, 1))[0] / len(y)
    ),
    "clipped cotangent": lambda y, t, w: ap.mean(with_backward(lambda g: g.clip(-1, 1))(y)),
    "straight through": lambda y, t, w: ap.mean(y @ with_backward(lambda g: 2 * g)(w)),
    "two batches in one": lambda y, t, w: ap.mean(
        jnp.subtract(*jnp.split(jnp.concatenate([y, -y]) @ w, 2))
        * jnp.concatenate([y, y * y])[len(y) :]
    ),
    "a function with a rule": lambda y, t, w: ap.mean(ap.with_spmd_rule(jnp.sin, "bs_->bs_")(y)),
    "fixed noise": lambda y, t, w: ap.mean(y * jax.random.normal(jax.random.key(0), (4,))),
}
COUPLED = {
    "pairs": lambda y, t, w: ap.mean(y.reshape(-1, 2, 24).prod(1)),
    "every other row": lambda y, t, w: ap.mean(y[::2] * y[1::2]),
    "halves": lambda y, t, w: ap.mean(jnp.multiply(*jnp.split(y, 2))),
    "across two batches": lambda y, t, w: ap.mean(y * jnp.concatenate([y, y])[1 : len(y) + 1]),
    "regrouped": lambda y, t, w: ap.mean(y.reshape(6, -1, 4).max(0)),
    "contrastive": lambda y, t, w: ap.mean(jax.nn.logsumexp(y[:, 0] @ y[:, 1].T, 1)),
    "rolled": lambda y, t, w: ap.mean(y * jnp.roll(y, 1, 0)),
    "flipped": lambda y, t, w: ap.mean(y * y[::-1]),
    "shifted": lambda y, t, w: ap.mean(y * lax.pad(y, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)])),
    "window": lambda y, t, w: ap.mean(
        lax.reduce_window(y, 0.0, lax.add, (3, 1, 1), (1,) * 3, "SAME")
    ),
    "looked up": lambda y, t, w: ap.mean(y * y[t[:, 0]]),
    "first row set": lambda y, t, w: ap.mean(y.at[0].set(0)),
    "row numbers": lambda y, t, w: ap.mean(y[:, 0, 0] * (jnp.arange(len(y)) % 2)),
    "numbers as labels": lambda y, t, w: ap.mean(y[:, 0][t[:, 0], jnp.arange(len(y))]),
    "constant by row": lambda y, t, w: ap.mean(y[:, 0, 0] * np.linspace(0, 1, len(y))),
    "float len": lambda y, t, w: ap.mean(y / len(y)),
    "int len": lambda y, t, w: ap.mean(y[..., 0] * (t % len(y))),
    "len in a slice": lambda y, t, w: ap.mean(y[:, len(y) // 4]),
    "len in a power": lambda y, t, w: ap.mean(y ** len(y)),
    "len in a branch": lambda y, t, w: ap.mean(y if len(y) > 8 else -y),
    "len as trips": lambda y, t, w: ap.mean(lax.fori_loop(0, len(y), lambda _, y: y / 2, y)),
    "plain sum": lambda y, t, w: y.sum(),
    "masked mean over len": lambda y, t, w: (y[..., 0] * t).sum() / t.sum() / len(y),
    "squared sum": lambda y, t, w: y.sum() ** 2,
    "squared mean times len": lambda y, t, w: y.mean() ** 2 * len(y),
    "mean to the power of len": lambda y, t, w: y.mean() ** len(y),
    "mean times max": lambda y, t, w: y.mean() * y.max(),
    "count in aux": lambda y, t, w: (ap.mean(y), jnp.ones(len(y)).sum()),
    "len in aux": lambda y, t, w: (ap.mean(y), len(y)),
    "max in aux": lambda y, t, w: (ap.mean(y), y.max()),
    "ranks in aux": lambda y, t, w: (ap.mean(y), y.argsort(0)),
    "histogram": lambda y, t, w: ap.mean(y * jnp.zeros(4).at[t].add(1)),
    "vjp": lambda y, t, w: ap.mean(with_backward(centred)(y)),
    "vjp with len": lambda y, t, w: ap.mean(with_backward(lambda g: g / len(g))(y)),
    "vjp of a weight": lambda y, t, w: ap.mean(y @ with_backward(lambda g: g.clip(-1, 1))(w)),
    "vjp of an unread operand": lambda y, t, w: ap.mean(leaking(y, y.max(0))),
    "jvp": lambda y, t, w: ap.mean(with_tangent(centred)(y)),
    "vjp in bodies": lambda y, t, w: ap.mean(scanned(jax.checkpoint(with_backward(centred)), y)),
    "in a branch": lambda y, t, w: ap.mean(lax.cond(w.sum() > 0, centred, jnp.sin, y)),
    "as a predicate": lambda y, t, w: ap.mean(lax.cond(y.sum() > 0, jnp.cos, jnp.sin, y)),
    "scan over rows": lambda y, t, w: ap.mean(lax.scan(lambda c, y: (y, c * y), y[0], y)[1]),
    "noise by row": lambda y, t, w: ap.mean(y * jax.random.normal(jax.random.key(0), y.shape)),
}


@pytest.mark.parametrize("name", SAFE)
@pytest.mark.parametrize("count", [4, 5, 16])
def test_independent_rows_are_proved(name, count):
    assert reason_for(of_outputs(SAFE[name]), batch_of(16), count) is None


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_get_a_reason(name):
    for count in (2, 4, 16):
        reason = reason_for(of_outputs(COUPLED[name]), batch_of(16), count)
        assert reason and (count == 16 or "fails on" not in reason)


def test_a_single_row_and_unequal_microbatches_have_their_own_proofs():
    special = of_outputs(lambda y, t, w: ap.mean(y * (2 if len(y) == 1 else 3)))
    assert reason_for(special, batch_of(8), 4) is None
    assert "number of rows" in reason_for(special, batch_of(8), 8)
    mean_of_means = of_outputs(lambda y, t, w: ap.mean(y.mean()))
    assert reason_for(mean_of_means, batch_of(8), 2) is None
    assert "number of rows" in reason_for(mean_of_means, batch_of(9), 2)


def square_of(y):
    """[rows, 4, 4], so that a dim which stands in for another has the same length."""
    return y[:, :4]


SQUEEZED = {
    "softmax": lambda y: jax.nn.softmax(y.squeeze(), axis=1),
    "sum": lambda y: y.squeeze().sum(1) ** 2,
    "cumsum": lambda y: y.squeeze().cumsum(1),
    "sort": lambda y: y.squeeze().sort(1) * jnp.arange(4),
    "flip": lambda y: y * jnp.flip(y.squeeze(), 1),
    "index": lambda y: y.squeeze()[:, 0],
    "slice": lambda y: y.squeeze()[:, 1:],
    "take": lambda y: jnp.take(y.squeeze(), np.array([0, 0, 1, 2]), 1),
    "transpose": lambda y: y * y.squeeze().swapaxes(1, -1),
    "broadcast": lambda y: y * y.max(2).squeeze()[:, None],
    "product": lambda y: jnp.tensordot(y.squeeze(), jnp.arange(4.0), (1, 0)),
    "length": lambda y: y * y[:, :, :3].squeeze().shape[1],
    "in a checkpoint": jax.checkpoint(lambda y: y.squeeze().cumsum(1)),
    "in a scan": lambda y: scanned(lambda y: y.squeeze().cumsum(1).reshape(y.shape), y),
    "in a backward pass": with_backward(lambda g: g.squeeze().cumsum(1).reshape(g.shape)),
    "other operand": lambda y: (lambda a, b: a - b if len(y) > 1 else b - a)(y, jnp.sin(y)),
    "other exponent": lambda y: y ** (2 if len(y) > 1 else 3),
}


@pytest.mark.parametrize("name", SQUEEZED)
def test_a_loss_that_means_something_else_on_one_row_gets_a_reason(name):
    loss = of_outputs(lambda y, t, w: ap.mean(SQUEEZED[name](square_of(y))))
    assert reason_for(loss, batch_of(4), 2) is None
    assert "fails on" not in reason_for(loss, batch_of(4), 4)


def test_a_harmless_squeeze_allows_microbatches_of_one_row():
    def loss(y, t, w):
        scores = (y[:, 0] @ w[:, :1]).squeeze()
        return ((scores - t[:, 0]) ** 2).mean() + ap.mean(jax.nn.softmax(y.squeeze()) ** 2)

    assert reason_for(of_outputs(loss), batch_of(4), 4) is None


def test_draws_and_state_stop_the_planner_but_only_coupling_gets_a_note():
    loss, batch = of_outputs(lambda y, t, w: ap.mean(y)), batch_of(8)
    dropping = lambda: Net(lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)))  # noqa: E731
    norming = lambda: Net(lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)))  # noqa: E731
    assert "random numbers" in reason_for(loss, batch, 2, dropping)
    assert reason_for(loss, batch, 2, dropping, exactly=False) is None
    assert "BatchNorm" in reason_for(loss, batch, 2, norming)
    assert "other examples" in reason_for(loss, batch, 2, norming, exactly=False)
    assert reason_for(loss, batch, 2, norming, train=False) is None


@pytest.mark.parametrize("options", [{}, {"scan_layers": True}, {"num_local_experts": 2}])
def test_llama_is_proved(options):
    config = small_llama.LlamaConfig(num_key_value_heads=2, **options)
    make, (batch,) = (lambda: small_llama.Llama(config, rngs=nnx.Rngs(0))), small_llama.batches(1)
    for loss, count in [(small_llama.loss_fn, 2), (small_llama.plain_loss, 8)]:
        assert reason_for(loss, batch, count, make) is None


TIGHT = {"auto_config": {"memory_limit": 50_000, "time_limit": 600}}
X = np.random.default_rng(0).normal(size=(512, 4)).astype(np.float32)


def mlp():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 128, rngs=rngs), jnp.tanh, nnx.Linear(128, 4, rngs=rngs))


def square(model, x):
    return ap.mean((model(x) - 1) ** 2)


def preference(model, x):
    score = model(x)[:, 0].reshape(-1, 2)
    return ap.mean(-jax.nn.log_sigmoid(score[:, 0] - score[:, 1]))


def centred_if_short(model, x):
    return ap.mean((centred(model(x)) if 100 < len(x) < 512 and len(x) % 3 == 0 else model(x)) ** 2)


@pytest.fixture(scope="module")
def planned():
    trainer = ap.parallelize(mlp, optax.sgd(0.1), centred_if_short, X, config=TIGHT)
    assert trainer.plan.recipe.config["accumulate_steps"] > 1
    return trainer


def test_other_losses_and_batches_run_whole_if_they_must(planned):
    model = mlp()
    np.testing.assert_allclose(planned.evaluate([X], preference).loss, preference(model, X), 1e-5)
    out, grads = planned.value_and_grad(X[:384])
    loss, expected = nnx.value_and_grad(centred_if_short)(model, X[:384])
    np.testing.assert_allclose(out.loss, loss, 1e-5)
    expected = expected["layers"][0]["kernel"][...]
    np.testing.assert_allclose(grads["layers.0.kernel"], expected, atol=1e-6)


def test_a_saved_plan_remembers_who_chose_its_microbatches(planned, tmp_path):
    planned.plan.save(path := tmp_path / "plan.json")

    def plan_for(loss, **config):
        return ap.dry_run(
            mlp, optax.sgd(0.1), loss, X, cluster="cpu-8", plan=path, config=config
        ).plan

    assert plan_for(square).recipe == planned.plan.recipe
    with pytest.raises(ap.AutoparError, match=r"planner chose accumulate_steps.*other examples"):
        plan_for(preference)
    count = planned.plan.recipe.config["accumulate_steps"]
    insisted = plan_for(preference, accumulate_steps=count)
    assert not insisted.recipe.planned_steps and "coupled" in " ".join(insisted.notes)


@pytest.mark.parametrize(("loss", "has_note"), [(square, False), (preference, True)])
def test_the_users_own_microbatches_get_a_note_if_rows_are_coupled(loss, has_note):
    config = {"dp_config": {}, "accumulate_steps": 4}
    notes = ap.parallelize(mlp, optax.sgd(0.1), loss, X, config=config).plan.notes
    assert any("accumulate_steps=4" in note for note in notes) == has_note


def test_the_planner_says_why_it_does_not_accumulate():
    with pytest.raises(ap.AutoparError, match=r"would save memory.*other examples \(at reshape"):
        ap.parallelize(mlp, optax.sgd(0.1), preference, X, config=TIGHT)


def test_a_pipelines_microbatches_need_the_proof_too():
    case = unseen_models.stack(layers=2, width=8, hidden=16, rows=8)

    def coupled(model, batch):
        return ap.mean(centred(model(batch["x"])) ** 2)

    def pipelined(loss):
        config = {"pp_config": {"split_spec": "auto"}, "auto_config": {"time_limit": 600}}
        mesh = ap.ProcessMesh([0, 1], ["pp"])
        return ap.parallelize(
            case.model, optax.sgd(0.1), loss, case.batch, mesh=mesh, config=config
        )

    assert pipelined(coupled).plan.pipeline.microbatches == 1
    trainer = pipelined(case.loss_fn)
    assert trainer.plan.pipeline.microbatches == 8 and trainer.plan.recipe.planned_steps
    expected = coupled(jax.device_get(trainer.export()), case.batch)
    np.testing.assert_allclose(trainer.evaluate([case.batch], coupled).loss, expected, 1e-5)


def test_every_kind_of_write_stops_the_planner():
    class Remembering(Net):
        def __init__(self):
            super().__init__()
            self.a, self.b = nnx.Variable(jnp.ones(4)), nnx.Variable(jnp.zeros(4))

    def reading(model, batch):
        return ap.mean(model(batch["x"]) * model.a[...] + model.b[...])

    def swapping(model, batch):
        model.a[...], model.b[...] = model.b[...], model.a[...]
        return reading(model, batch)

    def shrinking(model, batch):
        model.linear.bias[...] = model.linear.bias[...] / 2
        return reading(model, batch)

    assert reason_for(reading, batch_of(8), 2, Remembering) is None
    for loss in (swapping, shrinking):
        assert "updates state" in reason_for(loss, batch_of(8), 2, Remembering)
