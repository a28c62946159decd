import jax
import numpy as np
from jax import lax, random
from jax.experimental import io_callback
from jax.extend.random import threefry2x32_p

from support.rule_truth import Example, floats, ints, primitives

DEVICE = jax.memory.Space.Device
seeds = ints(5, 2, high=1000, dtype=np.uint32)


def per_key(fn):
    return lambda seeds, *args: jax.vmap(fn)(random.wrap_key_data(seeds), *args)


def on_host(call):
    return lambda x: call(np.cumsum, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


EXAMPLES = [
    Example("iota", lambda: lax.broadcasted_iota(np.int32, (5, 4), 1)),
    Example("empty", lambda: lax.empty((5, 4), np.float32)),
    Example(
        "empty2", lambda: primitives()["empty2"].bind(dtype=np.dtype("f4"), memory_space=DEVICE)
    ),
    Example("random_seed", jax.vmap(random.key), ints(5)),
    Example("random_wrap", random.wrap_key_data, seeds),
    Example("random_unwrap", per_key(random.key_data), seeds),
    Example("random_clone", per_key(random.clone), seeds),
    Example("random_fold_in", per_key(random.fold_in), seeds, ints(5)),
    Example("random_split", per_key(random.split), seeds),
    Example("random_bits", per_key(lambda key: random.bits(key, (4,))), seeds),
    Example("random_gamma", per_key(random.gamma), seeds, floats(5, 2, low=1, high=2)),
    Example("random_poisson", per_key(random.poisson), seeds, floats(5, 2, low=1, high=9)),
    Example("threefry2x32", threefry2x32_p.bind, *[ints(5, dtype=np.uint32) for _ in range(4)]),
    Example(
        "rng_bit_generator", lambda key: lax.rng_bit_generator(key, (4,)), ints(4, dtype=np.uint32)
    ),
    Example("pure_callback", on_host(jax.pure_callback), floats(4)),
    Example("io_callback", on_host(io_callback), floats(4)),
    Example("debug_callback", lambda x: jax.debug.callback(np.sum, x), floats(4)),
    Example("debug_print", lambda x: jax.debug.print("{}", x), floats(4)),
]
