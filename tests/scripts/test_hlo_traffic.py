import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.hlo_traffic import collectives, traffic

LOCAL = 16 * 8 * 4  # bytes of one device's piece


def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))


def compile_local(fn, dtype=jnp.float32):
    spec = P("a", "b")
    mapped = jax.shard_map(fn, mesh=mesh(), in_specs=spec, out_specs=spec, check_vma=False)
    x = jax.ShapeDtypeStruct((32, 32), dtype, sharding=NamedSharding(mesh(), spec))
    return jax.jit(mapped).lower(x).compile()


def reduce_b(x):
    return jnp.sin(lax.psum(x, "b"))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (jnp.sin, {}),
        (reduce_b, {"all_reduce": 2 * LOCAL * 3 / 4}),
        (lambda x: lax.psum(x, ("a", "b")), {"all_reduce": 2 * LOCAL * 7 / 8}),
        (lambda x: lax.psum((x, x[:8] * 2), "a"), {"all_reduce": 1.5 * LOCAL}),
        (lambda x: lax.all_gather(x, "b", tiled=True), {"all_gather": 3 * LOCAL}),
        (lambda x: lax.psum_scatter(x, "b", tiled=True), {"reduce_scatter": LOCAL * 3 / 4}),
        (lambda x: lax.all_to_all(x, "b", 0, 1, tiled=True), {"all_to_all": LOCAL * 3 / 4}),
        (lambda x: lax.ppermute(x, "a", [(0, 1), (1, 0)]), {"permute": LOCAL}),
    ],
)
def test_each_kind_follows_its_formula(fn, expected):
    assert traffic(compile_local(fn)) == expected


def test_item_size_comes_from_the_dtype():
    compiled = compile_local(lambda x: lax.all_gather(x, "a", tiled=True), jnp.int8)
    assert traffic(compiled) == {"all_gather": LOCAL / 4}


def test_nested_loops_count_once_per_trip():
    def inner(_, x):
        return lax.fori_loop(0, 5, lambda _, y: reduce_b(y), x)

    [found] = collectives(compile_local(lambda x: lax.fori_loop(0, 3, inner, x)))
    assert (found.trips, found.shapes, found.group_size) == (15, ((16, 8),), 4)
    assert found.bytes == 15 * 2 * LOCAL * 3 / 4


def test_a_loop_of_unknown_length_is_not_guessed():
    compiled = compile_local(lambda x: lax.while_loop(lambda y: y[0, 0] > 0, reduce_b, x))
    with pytest.raises(ValueError, match="unknown_trips"):
        traffic(compiled)
    assert traffic(compiled, unknown_trips=2) == {"all_reduce": 2 * 2 * LOCAL * 3 / 4}


def test_a_conditional_counts_as_its_heaviest_branch():
    compiled = compile_local(
        lambda x: lax.cond(x[0, 0] > 0, lambda y: lax.psum(y, "a"), reduce_b, x)
    )
    assert traffic(compiled) == {"all_reduce": 2 * LOCAL * 3 / 4}


def test_collectives_that_the_partitioner_adds():
    x = jax.ShapeDtypeStruct((32, 32), jnp.float32, sharding=NamedSharding(mesh(), P("a", "b")))
    compiled = jax.jit(jnp.sin, out_shardings=NamedSharding(mesh(), P("a"))).lower(x).compile()
    assert traffic(compiled) == {"all_gather": 3 * LOCAL}


def module(instruction):
    return (
        f"HloModule m, num_partitions=8\nENTRY %main (x: f32[8]) -> f32[8] {{\n  {instruction}\n}}"
    )


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{}", 8),
        ("{{0,4},{1,5},{2,6},{3,7}}", 2),
        ("[2,4]<=[4,2]T(1,0)", 4),
        ("mesh['a'=2,'b'=4] {'a','b'}", 8),
        ("mesh['axis_0'=4,'axis_1'=2], device_ids=([2,2,2]T(0,2,1)) {'axis_0':(2)2}", 2),
    ],
)
def test_every_spelling_of_replica_groups(groups, size):
    text = module(f"ROOT %r = f32[8]{{0}} all-reduce(%x), replica_groups={groups}, channel_id=1")
    assert [c.group_size for c in collectives(text)] == [size]


def test_asynchronous_collectives_are_refused():
    with pytest.raises(ValueError, match="all-gather-start"):
        traffic(module("%r = (f32[1], f32[8]) all-gather-start(%x), replica_groups={}"))
