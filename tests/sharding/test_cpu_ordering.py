"""On a CPU, no collective overtakes those of a loop or a branch before it."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopar as ap
from autopar.sharding.cpu_ordering import collectives_in_order

MESH = ap.ProcessMesh([0, 1, 2, 3], ["x"])
X = np.random.default_rng(0).normal(size=(4, 64, 64)).astype(np.float32) / 8
INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = .*?\s([a-z-]+)\((%[^)]*)\)", re.MULTILINE)


def independent_parts(x, shift):
    """Loops, branches and plain collectives of one shape, none of which reads another."""

    def turns(y):
        return lax.fori_loop(0, 3, lambda _, y: shift(jnp.tanh(y @ y) + y), y)

    is_finite = jnp.isfinite(x).all()
    branches = [lax.cond(is_finite, turns, lambda y: y, k * x) for k in (1, 2)]
    return jnp.stack([turns(3 * x), *branches, shift(4 * x), turns(5 * x), shift(6 * x)], 1)


def on_devices(x):
    def block(x):
        ring = [(0, 1), (1, 2), (2, 3), (3, 0)]
        return independent_parts(x, lambda y: lax.ppermute(y, "x", ring))

    spec = jax.P("x")
    return jax.shard_map(block, mesh=MESH.jax_mesh, in_specs=spec, out_specs=spec)(x)


def overtaking(compiled, count):
    """The pairs of senders, not both plain, in which the later does not depend on the earlier."""
    reads, senders = {}, []
    for name, opcode, operands in INSTRUCTION.findall(compiled.as_text().partition("ENTRY")[2]):
        direct = re.findall(r"%([\w.-]+)", operands)
        reads[name] = set(direct).union(*(reads.get(each, ()) for each in direct))
        if opcode in ("while", "conditional", "collective-permute"):
            senders.append((name, opcode))
    assert len(senders) == count
    return [
        (earlier, later)
        for (earlier, opcode), (later, next_opcode) in itertools.pairwise(senders)
        if {opcode, next_opcode} != {"collective-permute"} and earlier not in reads[later]
    ]


@pytest.mark.filterwarnings("ignore:An estimated")
def test_each_sender_waits_for_the_loop_or_branch_before_it():
    x, static = ap.shard_tensor(X, MESH, [ap.Shard(0)]), ap.to_static(on_devices)
    first = np.asarray(static(x))
    (compiled,) = static.executables.values()
    assert not overtaking(compiled, 6)
    expected = jax.jit(lambda x: independent_parts(x, lambda y: jnp.roll(y, 1, 0)))(X)
    np.testing.assert_allclose(first, expected, atol=1e-3)
    for _ in range(20):
        np.testing.assert_array_equal(static(x), first)


def test_a_changed_program_keeps_its_donations_and_its_host_memory():
    split = jax.NamedSharding(MESH.jax_mesh, jax.P("x"))
    host = split.with_memory_kind("pinned_host")

    def step(x, state):
        state = jax.device_put(state, jax.memory.Space.Device) + 1
        return on_devices(x), 2 * x, jax.device_put(state, jax.memory.Space.Host)

    args = jax.device_put(X, split), jax.device_put(X, host)
    with collectives_in_order():
        jitted = jax.jit(step, out_shardings=(split, split, host), donate_argnums=0)
        compiled = jitted.lower(*args).compile()
    assert not overtaking(compiled, 6)
    if jax.__version_info__ >= (0, 12, 1):  # The hook of jax 0.10 drops them.
        assert compiled.memory_analysis().alias_size_in_bytes == X.nbytes // 4
    _, doubled, state = compiled(*args)
    assert state.sharding == host
    np.testing.assert_array_equal([doubled, state], [2 * X, X + 1])


def test_two_rings_in_a_plain_jit_take_turns():
    def both(q, k):
        return [ap.ring_attention(x, x, x, mesh=MESH, mesh_dim="x") for x in (q, k)]

    q = np.ones((1, 256, 2, 8), np.float32)
    assert not overtaking(jax.jit(both).lower(q, q).compile(), 2)
