"""What a step should compute: the user's own model and loss, in plain JAX on one device.

`verify` measures the engine against this, so it uses none of the step's code. A frontend only puts
the model together: how the loss is called, and which weights it trains, are worked out anew here.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from autopar.frontends.base import Frontend, Snapshot, by_path, retracing, stream_key
from autopar.ops.mean import Mean, keeping_terms
from autopar.sharding.cpu_ordering import collectives_in_order
from autopar.step.batches import BatchType, unwrapped
from autopar.step.objective import Clock
from autopar.training.pooling import with_pooled_means


class Expected(NamedTuple):
    loss: Any
    # The leaves of `aux`, in order.
    aux: list[Any]
    grads: dict[str, Any]
    # As the forward passes leave them, before the optimizer's update.
    params: dict[str, Any]
    mutables: dict[str, Any]
    # If the passes made variables: the loss on other rows with them, and without them.
    next_losses: tuple[Any, Any] | None


def expected_step(
    frontend: Frontend,
    loss_fn: Callable[..., Any],
    trained: Sequence[str],
    model: Snapshot,
    clock: Clock,
    batch: Any,
    batch_type: BatchType,
    microbatches: int,
    loss_scale: float,
    mesh: jax.sharding.Mesh,
    extremes: Sequence[str | None],
) -> Expected:
    """Microbatch i is rows `i::microbatches`, and sees the model as the one before it left it.

    `extremes` says of each leaf of `aux` whether it ends in a "max" or a "min".
    """
    from autopar.frontends.plain import as_argument  # Flax is slow to import.

    rows = batch_type.rows
    numbers = range(min(microbatches, rows))
    parts = [batch_type.map_rows(itemgetter(np.s_[i::microbatches]), batch) for i in numbers]
    overwritten = [path for path in by_path(model.mutables) if frontend.is_set_to_gradient(path)]

    def forward(model: Snapshot, clock: Clock, number: Any, part: Any, totals: Any = None) -> Any:
        clock = Clock(jax.random.fold_in(clock.key, number), clock.step)
        leaves, structure = jax.tree.flatten(part)
        with_rows = list(itertools.compress(leaves, batch_type.has_rows))
        own_rows = next(map(len, with_rows), 1)

        def call(part: Any, module: Any) -> Any:
            with keeping_terms(len(parts) > 1):
                result = _call(loss_fn, as_argument(module), unwrapped(part), clock)
            loss, aux = result if isinstance(result, tuple) else (result, None)
            leaves = jax.tree.leaves(aux, is_leaf=lambda x: isinstance(x, Mean))
            pairs = zip((loss, *leaves), (None, *extremes), strict=True)
            return [x if extreme else _as_ratios(x, own_rows) for x, extreme in pairs]

        def run(model: Snapshot, with_rows: list[Any]) -> Any:
            given = iter(with_rows)
            mixed = [next(given) if has else x for x, has in zip(leaves, batch_type.has_rows)]
            on_part = functools.partial(call, jax.tree.unflatten(structure, mixed))
            return frontend.run(on_part, model, clock.key, train=True, hooks=None)

        if len(parts) == 1:
            return *run(model, with_rows), []
        outcome, sums = with_pooled_means(run, model, with_rows, totals, own_rows / rows)
        return *outcome, sums

    def backward(
        model: Snapshot, clock: Clock, number: Any, part: Any, totals: Any, whole: Any
    ) -> Any:
        def ratios(params: dict[str, Any], scales: dict[str, Any]) -> Any:
            varied = Snapshot(
                model.form, _replaced(model.params, params), _replaced(model.mutables, scales)
            )
            results, after, _ = forward(varied, clock, number, part, totals)
            return results[0], (results, after)

        given = _picked(model.params, trained), _picked(model.mutables, overwritten)
        own, pull_back, (results, after) = jax.vjp(ratios, *given, has_aux=True)
        slopes = jax.grad(lambda ratios: loss_scale * _value(ratios))(whole or own)
        return results, after, pull_back(slopes)

    def in_turn(step: Callable[..., Any], *more: Any) -> Any:
        now, outcomes, compiled = model, [], _compiled(step, mesh)
        for number, part in enumerate(parts):
            outcome = compiled(now, clock, np.int32(number), part, *more)
            now = outcome[1]
            outcomes.append(outcome)
        return outcomes

    totals = whole = None
    if len(parts) > 1:
        results, _, sums = zip(*in_turn(forward))
        whole = _sum([each[0] for each in results])
        # A first pass that makes variables may take other sums than the later ones.
        totals = _sum(sums) if len({*map(len, sums)}) == 1 else None
    results, models, gradients = zip(*in_turn(backward, totals, whole))
    loss, *aux = (
        getattr(np, extreme)(each) if extreme else _combined(each, rows)
        for each, extreme in zip(zip(*results), (None, *extremes))
    )
    sums = _sum([grads for grads, _ in gradients])
    grads = {path: sums[path] / loss_scale for path in trained}
    peaks = {path: np.max([scales[path] for _, scales in gradients], 0) for path in overwritten}
    after, given, next_losses = models[-1], by_path(model.mutables), None
    mutables = by_path(after.mutables)
    if mutables.keys() > given.keys():
        kept = jax.tree.unflatten(jax.tree.structure(model.mutables), map(mutables.get, given))
        other_rows = batch_type.map_rows(lambda x: x[np.zeros(len(x), int)], parts[0])
        with_them, without = (
            _value(_compiled(forward, mesh)(each, clock, np.int32(0), other_rows)[0][0])
            for each in (after, Snapshot(model.form, after.params, kept))
        )
        next_losses = with_them, without
    return Expected(loss, aux, grads, by_path(after.params), mutables | peaks, next_losses)


def untrained(
    frontend: Frontend, name: str | None, trained: Sequence[str], model: Snapshot, mesh: Any
) -> list[str]:
    """Returns the weights that are not `trained`, of the model or else of the one of this name."""
    from autopar.frontends.plain import weights_in  # Flax is slow to import.

    def marks(module: Any) -> dict[str, Any]:
        weights = weights_in(module if name is None else {name: module[name]})
        return {path: jnp.isnan(x).all() for path, x in weights}

    def run(model: Snapshot) -> dict[str, Any]:
        zeros = jax.tree.map(jnp.zeros_like, model.params)
        marked = {path: x + jnp.nan for path, x in _picked(zeros, trained).items()}
        model = model._replace(params=_replaced(zeros, marked))
        return frontend.run(marks, model, jax.random.key(0), train=True, hooks=None)[0]

    return [path for path, is_marked in _compiled(run, mesh)(model).items() if not is_marked]


def _call(loss_fn: Callable[..., Any], model: Any, batch: Any, clock: Clock) -> Any:
    offers = {"train": True, "step": clock.step, "rng": stream_key(clock.key, "loss_fn's rng")}
    signature = inspect.signature(loss_fn)
    filled, inner = signature.bind_partial(model, batch).arguments, inspect.unwrap(loss_fn)
    while isinstance(inner, functools.partial):
        filled, inner = filled | inner.keywords, inspect.unwrap(inner.func)
    asked = {
        name: offers[name]
        for name, parameter in signature.parameters.items()
        if name in offers.keys() - filled.keys()
        and (name == "train" or parameter.default is parameter.empty)
    }
    return loss_fn(model, batch, **asked)


def _picked(tree: Any, paths: Sequence[str]) -> dict[str, Any]:
    leaves = by_path(tree)
    return {path: leaves[path] for path in paths}


def _replaced(tree: Any, leaves: dict[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), (by_path(tree) | leaves).values())


def _as_ratios(x: Any, rows: int) -> Any:
    """Returns a scalar as a list of (total, weight) pairs.

    An array or an integer stays as it is.
    """
    if not isinstance(x, Mean) and (np.ndim(x) or jnp.issubdtype(jnp.result_type(x), jnp.integer)):
        return x
    mean = x if isinstance(x, Mean) else Mean((), (), (x,))
    plain = [jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32)) for x in mean.plain]
    return [*zip(mean.totals, mean.weights), *((x * rows, jnp.float32(rows)) for x in plain)]


def _value(ratios: Any) -> Any:
    return sum(
        total if weight is None else total * (weight != 0) / jnp.where(weight == 0, 1, weight)
        for total, weight in ratios
    )


def _sum(trees: Any) -> Any:
    def add(*xs: Any) -> Any:
        return np.sum(xs, 0, jnp.promote_types(xs[0].dtype, jnp.float32))

    return jax.tree.map(add, *trees)


def _combined(parts: Any, rows: int) -> Any:
    if isinstance(parts[0], list):
        return _value(_sum(parts))
    if len(parts) == 1 or (not np.ndim(parts[0]) and len({*map(int, parts)}) == 1):
        return parts[0]
    if not np.ndim(parts[0]):
        return np.mean([parts[row % len(parts)] for row in range(rows)])
    return np.stack([parts[row % len(parts)][row // len(parts)] for row in range(rows)])


def _compiled(fn: Callable[..., Any], mesh: jax.sharding.Mesh) -> Callable[..., Any]:
    """`fn` under jit, with its results on the host. A model that names devices gets them all."""
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    alone, together = jax.jit(fn), jax.jit(fn, out_shardings=everywhere)

    def call(*args: Any) -> Any:
        if not _names_devices(retracing(lambda: alone.trace(*args)).jaxpr):
            return jax.tree.map(to_host, alone(*args))
        with collectives_in_order():
            return jax.tree.map(to_host, together(*args))

    return call


def _names_devices(jaxpr: Any) -> bool:
    def names(eqn: Any) -> bool:
        if eqn.primitive.name == "device_put":
            return any(isinstance(to, jax.sharding.Sharding) for to in eqn.params["devices"])
        return eqn.primitive.name in ("shard_map", "sharding_constraint", "reshard")

    return any(
        names(eqn) or any(map(_names_devices, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns
    )


def to_host(x: jax.Array) -> Any:
    """An array that is whole on each of its devices. A key comes back on the default device."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            to_host(jax.random.key_data(x)), impl=jax.random.key_impl(x)
        )
    return np.asarray(x.addressable_data(0))
