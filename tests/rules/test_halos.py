"""Each windowed op's `local`, on real blocks: its numbers, and its declared bytes against HLO."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from autopar.rules.factors import Blocks, Signature
from autopar.rules.halos import Slide, measure
from autopar.rules.registry import find_rule
from benchmarks.hlo_traffic import traffic

NAMES = ("a", "b")


def windowed_equations(fn, *shapes):
    """The convs and poolings of `fn` and of its derivatives."""

    def everything(*args):
        out, pull_back = jax.vjp(fn, *args)
        return jax.jvp(fn, args, args), pull_back(out)

    jaxpr = jax.make_jaxpr(everything)(*(jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes))
    found = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name.startswith(("conv_general", "reduce_window", "select_and", "pad")):
            found[eqn.primitive, str(eqn.params), str([v.aval for v in eqn.invars])] = eqn
    return list(found.values())


def rule_of(eqn):
    inputs, outputs = (tuple(v.aval for v in side) for side in (eqn.invars, eqn.outvars))
    return find_rule(eqn.primitive.name, Signature(inputs, outputs, eqn.params))


def check(eqn, factors, sizes, order=None):
    """Split `factors`, one for each mesh axis, and return the bytes that each device sent."""
    rule = rule_of(eqn)
    options = [next(o for o in rule.options if o.factor == name) for name in factors]
    assert rule.allows(options, sizes)
    strategy = rule.strategy(options, order)
    assert rule.runs_locally(strategy)
    blocks, (result,) = Blocks(strategy.splits, sizes, NAMES), strategy.outputs
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(sizes)]).reshape(sizes), NAMES)

    # Small integers add up exactly, and give pooling ties to break. Below zero, a wrong fill wins.
    rng = np.random.default_rng(0)
    args = [rng.integers(-4, 3, v.aval.shape).astype(np.float32) for v in eqn.invars]
    padded = [
        np.pad(x, [(0, p - n) for p, n in zip(layout.padded_shape(x.shape, sizes), x.shape)])
        if x.ndim
        else x
        for x, layout in zip(args, strategy.inputs)
    ]
    run = jax.shard_map(
        lambda *xs: rule.local(blocks, *xs)[0][(None,) * len(result.partial)],
        mesh=mesh,
        in_specs=tuple(layout.spec(NAMES) for layout in strategy.inputs),
        out_specs=result.spec(NAMES),
        check_vma=False,
    )
    compiled = jax.jit(run).lower(*padded).compile()
    expected = np.asarray(eqn.primitive.bind(*args, **eqn.params))
    actual = np.asarray(compiled(*padded)).sum(tuple(range(len(result.partial))))
    assert actual.shape == result.padded_shape(expected.shape, sizes)
    np.testing.assert_array_equal(actual[tuple(map(slice, expected.shape))], expected)

    declared = sum(exchange.bytes for exchange in rule.exchanges(blocks))
    assert dict(traffic(compiled)) == ({"permute": declared} if declared else {})
    return declared


def conv(stride=1, padding=(0, 0), spread=1, dilation=1, groups=1):
    numbers = ("NWC", "WIO", "NWC")
    return lambda x, kernel: lax.conv_general_dilated(
        x, kernel, (stride,), (padding,), (dilation,), (spread,), numbers, groups
    )


def pool(combine, size, stride, padding):
    start = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0}[combine]
    return lambda x: lax.reduce_window(x, start, combine, (1, size), (1, stride), ((0, 0), padding))


def test_a_halo_is_what_the_kernel_overhangs():
    halo = measure(Slide("w", 0, length=32, count=32, stride=1, extent=5, low=2), 4)
    assert list(halo.hops()) == [(-1, 2), (1, 2)]


def test_a_halo_wider_than_a_block_takes_several_hops():
    halo = measure(Slide("w", 0, length=16, count=16, stride=1, extent=7, low=3), 8)
    assert list(halo.hops()) == [(-1, 2), (-2, 1), (1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("width", "taps", "options", "ways", "rows"),
    [
        (16, 3, {"padding": (1, 1)}, 4, [2, 2, 2]),
        (16, 4, {"stride": 4}, 2, [0, 0, 0]),
        (32, 16, {"stride": 16}, 2, [0, 0, 0]),
        (32, 7, {"stride": 2, "padding": (3, 3)}, 4, [5, 5, 3]),
        (8, 3, {"spread": 5, "padding": (5, 5)}, 2, [8, 8, 8]),
        (13, 3, {"stride": 3, "padding": (2, 0), "dilation": 2}, 4, None),
    ],
)
def test_conv_and_both_gradients_split_on_space(width, taps, options, ways, rows):
    equations = windowed_equations(conv(**options), (1, width, 2), (taps, 2, 2))
    sent = [check(eqn, ("space0", None), (ways, 2)) for eqn in equations]
    assert sorted(rule_of(e).factors["space0"].reduce == "sum" for e in equations) == [0, 0, 1]
    if rows is not None:
        assert sorted(sent) == sorted(2 * 4 * count for count in rows)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_axes_cut_one_dim_in_either_order(order):
    forward = windowed_equations(conv(padding=(1, 1)), (1, 16, 2), (3, 2, 2))[0]
    check(forward, ("space0", "space0"), (2, 4), order)


def test_corners_arrive_when_two_dims_are_split():
    def conv2d(x, kernel):
        return lax.conv(x, kernel, (1, 2), "SAME")

    for eqn in windowed_equations(conv2d, (2, 2, 7, 18), (3, 2, 3, 3)):
        check(eqn, ("space0", "space1"), (2, 4))


@pytest.mark.parametrize("factors", [("group", "space0"), ("group", "out"), ("batch", "in")])
def test_grouped_convs_never_reach_the_partitioner(factors):
    for eqn in windowed_equations(conv(padding=(1, 1), groups=2), (2, 8, 4), (3, 2, 4)):
        if factors[0] == "group":
            check(eqn, factors, (2, 2))
        else:
            check(eqn, ("in" if eqn.params["batch_group_count"] > 1 else "batch", None), (2, 4))


@pytest.mark.parametrize(
    ("combine", "width", "window", "ways"),
    [
        (lax.max, 16, (3, 2, (1, 1)), 4),
        (lax.min, 11, (4, 3, (2, 1)), 8),
        (lax.add, 14, (3, 2, (0, 1)), 4),
    ],
)
def test_pooling_and_its_derivatives_split_on_space(combine, width, window, ways):
    for eqn in windowed_equations(pool(combine, *window), (2, width)):
        check(eqn, ("d1", None), (ways, 1))


def test_conv_flops_count_each_product_once():
    equations = windowed_equations(conv(stride=2, groups=2), (3, 16, 4), (2, 2, 6))
    assert {rule_of(eqn).flops for eqn in equations} == {2 * (3 * 8 * 6) * (2 * 2)}


geometry = given(
    width=st.integers(2, 24),
    taps=st.integers(1, 6),
    stride=st.integers(1, 4),
    padding=st.tuples(st.integers(0, 5), st.integers(0, 5)),
    ways=st.sampled_from([2, 3, 4, 8]),
    data=st.data(),
)


@pytest.mark.slow
@settings(max_examples=40)
@geometry
def test_any_conv_geometry(width, taps, stride, padding, ways, data):
    spread, dilation, crop = (data.draw(st.integers(1, 3)) for _ in range(3))
    padding = (padding[0] - crop + 1, padding[1])
    assume((width - 1) * dilation + sum(padding) > (taps - 1) * spread + stride)
    fn = conv(stride, padding, spread, dilation)
    for eqn in windowed_equations(fn, (2, width, 2), (taps, 2, 3)):
        if "space0" in rule_of(eqn).factors:
            check(eqn, ("space0", None), (ways, 1))


@pytest.mark.slow
@settings(max_examples=20)
@geometry
def test_any_pooling_geometry(width, taps, stride, padding, ways, data):
    assume(taps > 1 and width + sum(padding) >= taps + stride)
    combine = data.draw(st.sampled_from([lax.max, lax.min, lax.add]))
    padding = tuple(min(side, taps - 1) for side in padding)
    for eqn in windowed_equations(pool(combine, taps, stride, padding), (2, width)):
        if "d1" in rule_of(eqn).factors:
            check(eqn, ("d1", None), (ways, 1))


@pytest.mark.parametrize("config", [(2, 1, 0), (-1, 3, 1), (0, -2, 0)])
def test_padding_keeps_a_split_and_its_fill(config):
    (eqn,) = jax.make_jaxpr(lambda x: lax.pad(x, 1.0, [(1, 0, 0), config]))(np.ones((2, 15))).eqns
    check(eqn, ("d1", None), (4, 2))
