"""Plain means, and integers and extremes in `aux`, against plain JAX on the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autopar as ap

MESH = ap.ProcessMesh([0, 1], ["dp"])
RNG = np.random.default_rng(0)
PARAMS = {"layers": [{"w": RNG.normal(size=(4, 4)).astype(np.float32)} for _ in range(2)]}
MASK = np.arange(4) < np.array([4, 0, 1, 3, 0, 1, 4])[:, None]  # Rows 1::3 are all padding.
BATCH = {"x": RNG.normal(size=(7, 4)).astype(np.float32), "mask": MASK}


def in_a_scan(y, m):
    def add(sums, column):
        return (sums[0] + (column[0] * column[1]).sum(), sums[1] + column[1].sum()), None

    return jnp.divide(*jax.lax.scan(add, (0.0, 0), (y.T, m.T))[0])


def divided_in_a_scan(y, m, wrap=lambda add: add):
    count = m.sum()

    def add(loss, column):
        return loss - (column[0] * column[1]).sum() / count + column[0].mean(), None

    return jax.lax.scan(wrap(add), 1.0, (y.T, m.T))[0]


def heads_in_a_scan(y, m):
    def head(power):
        return power * ((y**power * m).sum() / jnp.maximum(m.sum(), 1))

    return jax.lax.map(head, jnp.arange(1, 4.0)).mean()


def by_class(y, m):
    classes = (jnp.arange(4) % 2 + m).ravel()
    onehot = jax.nn.one_hot(classes, 3)
    scattered = jax.ops.segment_sum(y.ravel(), classes, 3) / jnp.bincount(classes, length=3)
    return (scattered + (y.ravel() ** 2 @ onehot) / onehot.sum(0)).mean()


def in_a_cond(y, m):
    total, count = (y * m).sum(), m.sum()
    return jax.lax.cond(count > 0, lambda: total / count, lambda: 0.0)


def guarded(y, m):
    count = m.sum()
    return jnp.where(count > 0, (y * m).sum() / jnp.where(count == 0, 1, count), 0)


SPELLINGS = {
    "plain": lambda y, m: (y * m).sum() / m.sum(),
    "where": lambda y, m: y.mean(where=m),
    "average": lambda y, m: jnp.average(y, weights=m),
    "maximum": lambda y, m: jnp.where(m, y, 0).sum() / jnp.maximum(jnp.count_nonzero(m), 1),
    "clip": lambda y, m: (y * m).sum() / (4 * m.sum().clip(1)),
    "epsilon": lambda y, m: jnp.vdot(y, m) / (m.sum() + 0.5),
    "tested": guarded,
    "counted twice": lambda y, m: (y * m).sum() / (m.sum() + (m.sum() == 0)),
    "nan_to_num": lambda y, m: jnp.nan_to_num((y * m).sum() / m.sum()),
    "means": lambda y, m: (y * m).mean() / (m.mean() + 0.1),
    "inverse": lambda y, m: (
        (y * m).sum() * (1 / m.sum()) + (y * ~m).sum() * (1.0 * (~m).sum()) ** -1
    ),
    "normalised": lambda y, m: (y * (m / m.sum())).sum() + (y**2 * (m / m.mean())).mean(),
    "unmasked": lambda y, m: (y * m).sum() / (m.size - (~m).sum()),
    "stopped": lambda y, m: (y * m).sum(1).sum() / jax.lax.stop_gradient(m.sum(1).sum()),
    "terms": lambda y, m: 2 * y.mean(where=m) - (y**2).mean(where=~m) / 3 + y.mean() + 1,
    "stacked": lambda y, m: jnp.stack([y.mean(where=m), y.mean(where=~m)]).mean(),
    "by column": lambda y, m: ((y * m).sum(0) / m.sum(0)).mean(),
    "in a scan": in_a_scan,
    "in a checkpoint": jax.checkpoint(lambda y, m: (y * m).sum() / jnp.maximum(m.sum(), 1)),
    "in a cond": in_a_cond,
    "in both": jax.checkpoint(lambda y, m: 2 * in_a_cond(y, m)),
    "with ap.mean": lambda y, m: ap.mean(y, ~m) + y.mean(where=m),
    "bounded": lambda y, m: (y * m).sum() / jnp.abs(jnp.clip(m.sum(), 1, 1e9)),
    "float power": lambda y, m: (y * m).sum() * m.sum() ** -1.0,
    "by class": by_class,
    "time major": lambda y, m: ((y * m).T.sum(1) / m.T.sum(1)).mean(),
    "divided in a scan": divided_in_a_scan,
    "divided in a scan's checkpoint": lambda y, m: divided_in_a_scan(y, m, jax.checkpoint),
    "heads in a scan": heads_in_a_scan,
    "by row": lambda y, m: ((y * m).sum(1) / (m.sum(1) + 1)).mean(),
}
# Their gradients need the whole batch's loss, and so a forward pass of its own.
NONLINEAR = {
    "perplexity": lambda y, m: jnp.exp(y.mean(where=m)),
    "dice": lambda y, m: 1 - (2 * (y * m).sum() + 1) / (y.sum() + m.sum() + 1),
    "root of a mean": lambda y, m: jnp.sqrt(2 * y.mean() + 1) + y.mean(where=m),
    "free bits": lambda y, m: jnp.maximum(y.mean(), 0.6),
    "two means": lambda y, m: jnp.exp(-y.mean()) * (y * m).mean(),
    "relative error": lambda y, m: jnp.linalg.norm((y - m).ravel()) / jnp.sqrt(m.sum()),
    "nanmean": lambda y, m: jnp.nanmean(jnp.where(m, y, jnp.nan)),
}


def outputs(params, x):
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer["w"])
    return x**2


def loss_of(spellings):
    def loss(params, batch):
        y = outputs(params, batch["x"])
        terms = {name: spelling(y, batch["mask"]) for name, spelling in spellings.items()}
        return sum(terms.values()), terms

    return loss


def make(loss, batch=BATCH, mesh=MESH, **config):
    return ap.parallelize(PARAMS, optax.sgd(0.1), loss, batch, mesh=mesh, config=config)


def assert_whole(output, expected):
    for name, value in expected[1].items():
        np.testing.assert_allclose(output.aux[name], value, rtol=1e-5, err_msg=name)
    np.testing.assert_allclose(output.loss, expected[0], rtol=1e-5)


PIPELINE = {"pp_config": {"split_spec": "layers"}, "mesh": ap.ProcessMesh([0, 1], ["pp"])}


@pytest.mark.parametrize(
    ("spellings", "count", "how"),
    [
        (SPELLINGS, 3, {"dp_config": {}}),
        (NONLINEAR, 7, {"dp_config": {}}),
        pytest.param(SPELLINGS, 7, {"dp_config": {}}, marks=pytest.mark.slow),
        pytest.param(SPELLINGS, 3, PIPELINE, marks=pytest.mark.slow),
        pytest.param(NONLINEAR, 3, PIPELINE, marks=pytest.mark.slow),
    ],
)
def test_microbatches_and_batches_give_the_whole_batchs_numbers(spellings, count, how):
    loss = loss_of(spellings)
    trainer = make(loss, accumulate_steps=count, **how)
    expected, gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(PARAMS, BATCH)
    output, found = trainer.value_and_grad(BATCH)
    assert_whole(output, expected)
    np.testing.assert_allclose([*found.values()], jax.tree.leaves(gradients), atol=1e-5)
    parts = [jax.tree.map(lambda x: x[rows], BATCH) for rows in (np.s_[:6], np.s_[6:])]  # noqa: B023
    assert_whole(trainer.evaluate(parts), expected)
    assert not any("coupled" in note for note in trainer.plan.notes), trainer.plan.notes


def test_a_count_that_depends_on_no_parameter_costs_no_further_forward_pass():
    def products(spelling):
        trainer = make(loss_of({"": spelling}), dp_config={}, accumulate_steps=7)
        (runner,) = trainer._runners.values()
        return sum(op.name == "dot_general" for op in runner.lowered.program.ops)

    assert products(guarded) == products(SPELLINGS["normalised"]) == products(ap.mean)


@pytest.mark.parametrize(
    "by_row",
    [
        lambda y, m: sum((y[i] * m[i]).sum() / (m[i].sum() + 1) for i in range(len(y))) / len(y),
        lambda y, m: jnp.mean((y * m).squeeze().sum(-1) / (m.squeeze().sum(-1) + 1)),
        lambda y, m: ((y * m).T.sum(0) / (m.T.sum(0) + 1)).mean() + y.mean(where=m),
        lambda y, m: jax.lax.map(lambda x: (x[0] * x[1]).sum() / (x[1].sum() + 1), (y, m)).mean(),
    ],
)
def test_a_quotient_that_belongs_to_one_row_is_not_pooled(by_row):
    loss = loss_of({"": by_row})
    trainer = make(loss, dp_config={}, accumulate_steps=7)
    assert_whole(trainer.value_and_grad(BATCH)[0], jax.jit(loss)(PARAMS, BATCH))


def test_a_loss_for_one_batch_size_keeps_its_quotients_by_row():
    def quotient(row):
        return (row[0] * row[1]).sum() / (row[1].sum() + 1)

    loss = loss_of({"": lambda y, m: jax.lax.map(quotient, (y.reshape(3, 4), m)).mean()})
    parts = [jax.tree.map(lambda x: x[rows], BATCH) for rows in (np.s_[:3], np.s_[3:6])]  # noqa: B023
    found = make(loss, parts[0], dp_config={}).evaluate(parts).loss
    assert found == pytest.approx(np.mean([loss(PARAMS, part)[0] for part in parts]), rel=1e-5)


def test_a_scan_that_does_more_than_add_to_its_carry_keeps_its_quotients():
    def decayed(y, m):
        def step(loss, column):
            return loss / 2 + column.sum() / (m.sum() + 1), loss

        last, earlier = jax.lax.scan(step, 1.0, y.T)
        return last + earlier.sum() + divided_in_a_scan(y, m)

    loss = loss_of({"": decayed})
    assert_whole(make(loss, dp_config={}).step(BATCH), jax.jit(loss)(PARAMS, BATCH))


def test_a_batch_of_nothing_but_padding_is_as_in_plain_jax():
    loss = loss_of({name: SPELLINGS[name] for name in ("plain", "maximum", "tested")})
    aux = make(loss, dp_config={}, accumulate_steps=7).step(BATCH | {"mask": MASK & False}).aux
    assert np.isnan(aux["plain"]) and aux["maximum"] == aux["tested"] == 0


def test_the_planner_may_choose_microbatches_for_a_masked_mean():
    batch = {"x": RNG.normal(size=(4096, 4)).astype(np.float32)}
    batch["mask"] = RNG.random((4096, 4)) < (np.arange(4096) % 8 / 8)[:, None]

    def loss(params, batch):
        y = jnp.tanh(outputs(params, batch["x"])[..., None] * jnp.arange(32)).mean(-1)
        return SPELLINGS["maximum"](y, batch["mask"])

    trainer = make(loss, batch, auto_config={"memory_limit": 400_000})
    assert trainer.plan.recipe.config["accumulate_steps"] > 1
    found, expected = trainer.value_and_grad(batch)[1], jax.jit(jax.grad(loss))(PARAMS, batch)
    np.testing.assert_allclose([*found.values()], jax.tree.leaves(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("count", "how"),
    [
        (1, {"dp_config": {}}),
        (3, {"dp_config": {}}),
        pytest.param(3, PIPELINE, marks=pytest.mark.slow),
    ],
)
def test_integers_in_aux_are_exact(count, how):
    def loss(params, batch):
        counts = {"given": batch["tokens"], "next": batch["tokens"] + 1, "fixed": 2**30 + 1}
        return outputs(params, batch["x"]).mean(), (counts, batch["mask"].sum())

    batch = BATCH | {"tokens": np.int32(123_456_789)}
    trainer = make(loss, batch, accumulate_steps=count, **how)
    for counts, kept in (trainer.evaluate([batch, batch]).aux, trainer.step(batch).aux):
        assert jax.tree.map(int, counts) == jax.tree.map(int, loss(PARAMS, batch)[1][0])
        assert count > 1 or (kept.dtype == np.int32 and kept == MASK.sum())


@pytest.mark.parametrize("how", [{"dp_config": {}}, pytest.param(PIPELINE, marks=pytest.mark.slow)])
def test_extremes_in_aux_are_the_whole_batchs(how):
    def loss(params, batch):
        x, lengths = batch["x"], batch["mask"].sum(1)
        return outputs(params, x).mean(), {
            "largest": outputs(params, x).max(),
            "below zero": jax.lax.stop_gradient((-jnp.abs(x)).max(1).max()),
            "least": x.astype(jnp.bfloat16).min().astype(float),
            "longest": (2**30 + lengths).max(),
            "any empty": (lengths == 0).any(),
            "all filled": (lengths > 0).all(),
            "of weights": params["layers"][0]["w"].max(),
        }

    trainer, expected = make(loss, accumulate_steps=3, **how), jax.jit(loss)(PARAMS, BATCH)
    assert trainer.verify(BATCH).ok
    parts = [jax.tree.map(lambda x: x[rows], BATCH) for rows in (np.s_[:6], np.s_[6:])]  # noqa: B023
    for output in (trainer.evaluate(parts), trainer.step(BATCH)):
        assert_whole(output, expected)
        assert output.aux["longest"] == 2**30 + 4
        assert output.aux["any empty"].dtype == bool
