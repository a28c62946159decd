"""What the rules allow. The truth test alone would pass rules that split nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopar.rules  # noqa: F401
from autopar.rules.factors import Blocks, Signature
from autopar.rules.registry import find_rule
from benchmarks.hlo_traffic import traffic


def tensor(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def rule_of(fn, *args):
    """The rule of the last op that `fn` runs."""
    eqn = jax.make_jaxpr(fn)(*args).eqns[-1]
    inputs, outputs = (tuple(v.aval for v in side) for side in (eqn.invars, eqn.outvars))
    return find_rule(eqn.primitive.name, Signature(inputs, outputs, eqn.params))


def splits(rule, ways=2):
    """The states of the inputs and outputs under each factor that one axis may split."""
    options = [o for o in rule.options if o.factor and rule.allows([o], (ways,))]
    return {o.inputs + o.outputs for o in options}


def test_matmul():
    rule = rule_of(jnp.matmul, tensor(5, 7), tensor(7, 3))
    assert splits(rule) == {(0, None, 0), (None, 1, 1), (1, 0, "sum")}
    assert (rule.flops, rule.linear) == (2 * 5 * 7 * 3, ((0,), (1,)))


@pytest.mark.parametrize(
    ("before", "after", "ways", "expected"),
    [
        ((5, 64), (5, 8, 8), 4, {(0, 0), (1, 1)}),
        ((5, 72), (5, 9, 8), 2, {(0, 0)}),
        ((6, 4), (4, 6), 2, {(0, 0)}),
        ((6, 4), (4, 6), 3, set()),
        ((8, 3, 5), (1, 24, 5), 8, {(0, 1), (2, 2)}),
    ],
)
def test_reshape(before, after, ways, expected):
    assert splits(rule_of(lambda x: x.reshape(after), tensor(*before)), ways) == expected


def test_a_finer_factor_splits_once_the_coarser_is_used_up():
    rule = rule_of(jnp.ravel, tensor(2, 6))
    coarse, fine = (option for option in rule.options if option.factor)
    assert rule.allows([coarse, fine], (2, 3))
    assert rule.strategy([fine, coarse]).outputs[0].dims == ((1, 0),)


def test_an_embedding_and_its_gradient_split_the_vocabulary():
    def embed(table, ids):
        return table[ids]

    table, ids = tensor(51, 8), tensor(6, dtype=np.int32)
    assert splits(rule_of(embed, table, ids)) == {(0, None, "sum"), (1, None, 1), (None, 0, 0)}
    gradient = rule_of(jax.grad(lambda *xs: embed(*xs).sum()), table, ids)
    assert splits(gradient) == {(0, None, None, 0), (1, None, 1, 1), ("sum", 0, 0, "sum")}


def test_new_dims_split():
    broadcast = rule_of(lambda x: lax.broadcast_in_dim(x, (4, 6), (1,)), tensor(6))
    assert splits(broadcast) == {(None, 0), (0, 1)}
    bits = rule_of(lambda key: jax.random.bits(key, (4, 6)), jax.random.key(0))
    assert splits(bits) == {(None, 0), (None, 1)}


@pytest.mark.parametrize(
    ("fn", "dtype", "carried"),
    [
        (lambda x: x.T, np.float32, {"sum", "avg", "max", "min"}),
        (lambda x: x.T, np.int32, {"sum", "max", "min"}),
        (lambda x: x.T, np.bool_, set()),
        (lambda x: x / 2, np.float32, {"sum", "avg"}),
        (lambda x: lax.div(x, x), np.int32, set()),
        (lambda x: x.astype(np.float32), jnp.bfloat16, {"sum", "avg", "max", "min"}),
        (lambda x: x.astype(jnp.bfloat16), np.float16, set()),
        (lambda x: x.astype(np.float16), jnp.bfloat16, set()),
    ],
)
def test_what_a_partial_passes_through(fn, dtype, carried):
    options = rule_of(fn, tensor(4, 6, dtype=dtype)).options
    assert {o.inputs[0] for o in options if isinstance(o.inputs[0], str)} == carried


def test_argmax_sends_only_each_devices_best():
    rule = rule_of(lambda x: lax.argmax(x, 1, np.int32), tensor(6, 400))
    blocks = Blocks({"d1": (0,)}, (4,), ("mp",))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), blocks.names)
    run = jax.shard_map(
        lambda x: rule.local(blocks, x),
        mesh=mesh,
        in_specs=jax.P(None, "mp"),
        out_specs=jax.P(),
        check_vma=False,
    )
    (exchange,) = rule.exchanges(blocks)
    assert traffic(jax.jit(run).lower(tensor(6, 400)).compile()) == {exchange.kind: exchange.bytes}
    assert exchange.bytes == 6 * 8 * 3
