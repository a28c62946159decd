"""`verify` fails when a fault is put into the engine, and passes on the same trainer without it."""

import contextlib
import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import autopar as ap
from autopar.frontends import nnx as nnx_frontend
from autopar.frontends import pytree
from autopar.frontends.base import Form, Snapshot
from autopar.ops.attention import cudnn
from autopar.program.ir import Value
from autopar.rewrites.means import MaskedMeans
from autopar.rewrites.precision import operands
from autopar.rules import indexing, registry
from autopar.step import builder as programs
from autopar.step import forward_pass, microbatching, objective, spec, train_step
from autopar.step.objective import Objective
from autopar.step.options import StepOptions
from autopar.training import proofs
from support.kernels import pretend_gpu

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
PREFIX_MASK = np.tri(8, dtype=bool) | (np.arange(8) < 6)
MESH = ap.ProcessMesh([0, 1], ["dp"])
TWO = {"accumulate_steps": 2}


def linear(seed=0):
    return nnx.Linear(4, 4, rngs=nnx.Rngs(seed))


def heads():
    return nnx.Dict(a=linear(), b=linear(1), level=nnx.Variable(0))


def square(model, x):
    return ap.mean((model(x) - 1) ** 2)


def preference(model, x):
    score = model(x)[:, 0].reshape(-1, 2)
    return ap.mean(-jax.nn.log_sigmoid(score[:, 0] - score[:, 1]))


def numbered(model, x):
    return ap.mean((model(x)[:, 0] - jnp.arange(len(x)) % 2) ** 2)


def counted(model, x):
    return square(model, x), jnp.ones(len(x)).sum()


def prefixed(model, x):
    q = model(x)[None, :, None]
    return ap.mean(jax.nn.dot_product_attention(q, q, q, mask=PREFIX_MASK) ** 2)


def rotary(model, x):
    angle = jnp.einsum(
        "i,j->ij", 511 * jnp.arange(8.0), 0.1 ** jnp.arange(4.0), precision="highest"
    )
    return ap.mean((model(x) * jnp.cos(angle)) ** 2)


def scattered(model, x):
    y = ap.reshard(model(x), MESH, [ap.Replicate()]).at[:, 0].set(1)
    return ap.mean(ap.reshard(y, MESH, [ap.Shard(1)]) ** 2 * jnp.arange(4))


def averaged(model, x):
    return ap.mean(((model.a(x) + model.b(x)) / len(model)) ** 2)


def levelled(model, x):
    model.level.set_value(abs(x).mean())
    return square(model.a, x)


def following(model, x):
    model.b.kernel[...] = (model.a.kernel[...] + model.b.kernel[...]) / 2
    return square(model.a, x)


def centred(model, x):
    if not hasattr(model, "first"):
        model.first = nnx.Variable(x.mean(0))
    return square(model, x - model.first[...])


def unproved_microbatches(patch):
    of = StepOptions.of
    patch.setattr(StepOptions, "of", lambda config: of(config).replace(microbatches=2))
    patch.setattr(microbatching, "why_not_split", lambda *args, **kwargs: None)


def mask_taken_for_causal(patch):
    def causal(value):
        is_mask = np.shape(value.constant) == PREFIX_MASK.shape
        return Value(value.aval, np.tri(8, dtype=bool)) if is_mask else value

    def rewrite(program, *args):
        ops = (op.replace(inputs=tuple(map(causal, op.inputs))) for op in program.body)
        return program.replace(body=tuple(ops))

    patch.setattr(programs, "rewritten", rewrite)


def every_dot_narrowed(patch):
    class Everything:
        def __init__(self, program):
            self.after = lambda params: {value for op in program.ops for value in op.outputs}

    patch.setattr(operands, "stays_wide", lambda op: False)
    patch.setattr(operands, "Dataflow", Everything)


def scatter_outside_its_block(patch):
    def scatter_block(primitive, params, access, blocks, table, indices, updates):
        local, mine, _ = access.localise(blocks, table, indices)
        dropping = {**params, "mode": jax.lax.GatherScatterMode.FILL_OR_DROP}
        return [primitive.bind(table, jnp.where(mine[..., None], local, -1), updates, **dropping)]

    patch.setattr(indexing, "_scatter_block", scatter_block)
    patch.setattr(registry, "_build", registry._build.__wrapped__)


def extra_key(patch):
    scoped = nnx_frontend.scoped

    @contextlib.contextmanager
    def marking(model, hooks):
        model.site = (0,)
        with scoped(model, hooks):
            yield

    patch.setattr(nnx_frontend, "scoped", marking)


def first_dtype_kept(patch):
    patch.setattr(forward_pass, "_common_dtype", lambda new, old: old.dtype)


def written_parameters_dropped(patch):
    patch.setattr(forward_pass, "_kept_params", lambda new, old: old)


def new_variables_dropped(patch):
    patch.setattr(forward_pass, "is_remade_alike", lambda *args: True)


def scales_left_alone(patch):
    trace = Objective._trace
    patch.setattr(
        Objective, "_trace", lambda *a: dataclasses.replace(trace(*a), set_to_gradient=())
    )


def assignments_kept(patch):
    def run(self, fn, model, key, **how):
        tree = self.build(model, key)
        return fn(tree), pytree._split(tree)._replace(form=model.form)

    patch.setattr(pytree.PytreeFrontend, "run", run)


def scalars_taken_for_constants(patch):
    split = pytree._split

    def without_scalars(tree):
        form, params, mutables = split(tree)
        graph = form.graph | {"bias": tree["bias"]}
        return Snapshot(Form(graph=graph), params | {"bias": None}, mutables)

    patch.setattr(pytree, "_split", without_scalars)


def shared_module_skipped(patch):
    def by_prefix(name, frontend):
        return {path for path in frontend.outline.shapes if path.startswith(f"{name}.")}

    patch.setattr(spec, "params_of_model", by_prefix)


def bound_arguments_overridden(patch):
    patch.setattr(objective, "_binds", lambda fn, name: False)


def masked_means_averaged(patch):
    patch.setattr(MaskedMeans, "_find_ratio", lambda self, op: None)


def functions_of_means_averaged(patch):
    patch.setattr(MaskedMeans, "_follow_means", lambda self, op: None)


def integers_rounded(patch):
    finish = objective.finish
    patch.setattr(train_step, "finish", lambda results: finish(results._replace(integers={})))


def merged(p, x):
    p["w"] = p["w"] + p["bias"]
    return ((x @ p["w"]) ** 2).mean()


def moded(model, x, train):
    return square(model, x) * (2 if train else 1)


def masked(model, x):
    mask = x > 0
    return (model(x) ** 2 * mask).sum() / mask.sum()


def masked_with_noise(model, x, rng):
    mask = (x > 0) & (jnp.arange(4) < 2 + 2 * (x[:, :1] > 0))
    y, count = model(x + jax.random.normal(rng, x.shape)), mask.sum()
    return jnp.where(count > 0, (y**2 * mask).sum() / jnp.maximum(count, 1), 0), count


def root_with_noise(model, x, rng):
    y = model(x + jax.random.normal(rng, x.shape))
    spread = ((y - y.mean()) ** 2).mean()
    return jnp.sqrt((y**4).mean()) + spread, {"largest": y.max(), "exp": jnp.exp(spread)}


def by_column(model, x):
    return ((model(x) ** 2 * (x > 0)).sum(0) / (x > 0).sum(0)).mean()


def with_tokens(model, x):
    return square(model, x), jnp.int32(123_456_789)


WEIGHTS = {"w": X[:4], "bias": np.float32(1)}
FP8 = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
CASES = [
    (unproved_microbatches, linear, counted, {}, "aux_errors"),
    (unproved_microbatches, linear, preference, {}, "grad_errors"),
    (written_parameters_dropped, heads, following, TWO, "state_errors"),
    (assignments_kept, WEIGHTS, merged, {}, "state_errors"),
    (scalars_taken_for_constants, WEIGHTS, merged, {}, "grad_errors"),
    (bound_arguments_overridden, linear, partial(moded, train=False), {}, "grad_errors"),
    (masked_means_averaged, linear, masked, TWO, "grad_errors"),
    (masked_means_averaged, linear, masked_with_noise, {"accumulate_steps": 3}, "grad_errors"),
    (functions_of_means_averaged, linear, root_with_noise, {"accumulate_steps": 3}, "grad_errors"),
    (integers_rounded, linear, with_tokens, {}, "aux_errors"),
]
SLOW_CASES = [
    (unproved_microbatches, linear, numbered, {}, "grad_errors"),
    (mask_taken_for_causal, linear, prefixed, {}, "grad_errors"),
    (every_dot_narrowed, linear, rotary, {"amp": "bfloat16"}, "grad_errors"),
    (scatter_outside_its_block, linear, scattered, {}, "grad_errors"),
    (extra_key, heads, averaged, {}, "grad_errors"),
    (first_dtype_kept, heads, levelled, TWO, "state_errors"),
    (new_variables_dropped, linear, centred, {}, "state_errors"),
    (scales_left_alone, FP8, square, {}, "state_errors"),
]


@pytest.mark.parametrize(
    ("fault", "model", "loss_fn", "config", "field"),
    [*CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
    ids=[
        f"{case[0].__name__}-{getattr(case[2], '__name__', 'bound')}" for case in CASES + SLOW_CASES
    ],
)
def test_verify_finds_a_fault_in_the_engine(fault, model, loss_fn, config, field, monkeypatch):
    def report():
        how = {"mesh": MESH, "config": {"dp_config": {}, **config}}
        return ap.parallelize(model, optax.sgd(0.1), loss_fn, X, **how).verify(X)

    assert (sound := report()).ok, sound
    fault(monkeypatch)
    faulty = report()
    assert not faulty.ok and max(getattr(faulty, field).values()) > faulty.tolerance, faulty


def test_verify_finds_a_shared_module_that_an_objective_skips(monkeypatch):
    def report():
        encoder = linear()
        models = {name: nnx.Sequential(encoder, linear(1)) for name in ("actor", "critic")}
        losses = {name: lambda m, x, name=name: square(m[name], x) for name in models}
        how = {"mesh": MESH, "config": {"dp_config": {}}}
        trainer = ap.parallelize(models, dict.fromkeys(models, optax.sgd(0.1)), losses, X, **how)
        return trainer.verify(X, "critic")

    assert report().ok
    shared_module_skipped(monkeypatch)
    assert report().grad_errors["critic.layers.0.kernel"] == np.inf


def test_a_mean_that_the_reference_cannot_pool_is_held_to_the_whole_batch():
    config = {"dp_config": {}, **TWO}
    trainer = ap.parallelize(linear, optax.sgd(0.1), by_column, X, mesh=MESH, config=config)
    assert trainer.verify(X).ok


@pytest.mark.parametrize(("roundings", "is_ok"), [(1, True), (100, False)])
def test_replicas_may_differ_only_in_their_last_bits(roundings, is_ok):
    trainer = ap.parallelize(
        WEIGHTS, optax.sgd(0.1), merged, X, mesh=MESH, config={"dp_config": {}}
    )
    arrays = trainer._store.arrays
    (at,) = (index for index, x in enumerate(arrays) if x.shape == (4, 4))
    first, second = arrays[at].addressable_shards
    nudged = np.asarray(second.data) * np.float32(1 + roundings * 2.0**-23)
    copies = [first.data, jax.device_put(nudged, second.device)]
    arrays[at] = jax.make_array_from_single_device_arrays((4, 4), arrays[at].sharding, copies)
    assert (not trainer.verify(X).diverged) == is_ok


def test_a_model_in_16_bits_is_verified_on_the_steps_own_kernel(monkeypatch):
    def loss_fn(p, x):
        q = (x @ p["w"]).astype(jnp.bfloat16)[:, :, None]
        return ap.mean(jax.nn.dot_product_attention(q, q, q, is_causal=True).astype(float) ** 2)

    def is_ok():
        how = {"mesh": MESH, "config": {"dp_config": {}}}
        trainer = ap.parallelize({"w": np.eye(8, dtype="f")}, optax.sgd(0.1), loss_fn, x, **how)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(proofs, "_is_accelerated", lambda: False)
            return trainer.verify(x).ok

    x = np.random.default_rng(0).normal(size=(2, 256, 8)).astype(np.float32)
    ran = pretend_gpu(monkeypatch)
    assert is_ok() and "cudnn" in ran
    kernel = cudnn.bind_cudnn_attention
    monkeypatch.setattr(
        cudnn, "bind_cudnn_attention", lambda *a, **k: [2 * x for x in kernel(*a, **k)]
    )
    jax.clear_caches()
    assert not is_ok()


def test_the_users_own_microbatches_are_part_of_the_reference():
    def loss_fn(model, x):
        y = model(x)
        loss = ap.mean(y @ y.T, weights=x[:, :1] > 0) + y.max()
        return loss, {"rows": y, "best": y.argmax(1), "share": ap.mean(y, weights=x > 0)}

    config = {"dp_config": {}, "accumulate_steps": 3}
    report = ap.parallelize(linear, optax.sgd(0.1), loss_fn, X, mesh=MESH, config=config).verify(X)
    assert report.ok and len(report.aux_errors) == 3, report


def test_an_accelerator_is_asked_for_exact_dots_and_held_to_the_same_tolerance(monkeypatch):
    trainer = ap.parallelize(linear, optax.sgd(0.1), square, X, mesh=MESH, config={"dp_config": {}})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert trainer.verify(X).tolerance == 1e-4
    (trial,) = (runner for (kind, _), runner in trainer._runners.items() if kind == "trial")
    dots = [op for op in trial.lowered.program.ops if op.name == "dot_general"]
    assert {op.params["precision"] for op in dots} == {(jax.lax.Precision.HIGHEST,) * 2}
