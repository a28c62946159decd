from functools import partial

import numpy as np
from jax import lax

from support.rule_truth import Example, floats, ints

x = floats(5, 4, 3)
# A zero in the padding would win these.
negative, positive = floats(5, 4, low=-3, high=-1), floats(5, 4, low=1, high=3)

EXAMPLES = [
    Example("reduce_sum", lambda x: x.sum((0, 2)), x),
    Example("reduce_sum", lambda x: x.sum(), ints(5, 4), note="int"),
    Example("reduce_max", lambda x: x.max(0), negative),
    Example("reduce_max", lambda x: x.max(0), ints(5, 4, low=-9, high=0), note="int"),
    Example("reduce_min", lambda x: x.min(), positive),
    Example("reduce_prod", lambda x: x.prod(0), positive),
    Example("reduce_and", lambda x: x.all(0), ints(5, 8) > 0),
    Example("reduce_or", lambda x: x.any(0), ints(5, 8) > 7),
    *[
        Example(name, partial(getattr(lax, name), axes=(0,)), ints(3, 4, high=64), note="bits")
        for name in ("reduce_and", "reduce_or", "reduce_xor")
    ],
    Example("reduce", lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (1,)), x),
    Example("argmax", lambda x: x.argmax(0), negative),
    Example("argmax", lambda x: x.argmax(1), ints(4, 7, high=2), note="ties"),
    Example("argmax", lambda x: x.argmax(1), np.where(x > 0.5, np.nan, x), note="nan"),
    Example("argmin", lambda x: x.argmin(0), positive),
    Example("argmin", lambda x: x.argmin(1), ints(4, 7) > 1, note="bool"),
    *[
        Example(name, partial(getattr(lax, name), axis=1, reverse=True), floats(5, 4))
        for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
    ],
    Example("sort", lambda *xs: lax.sort(xs, dimension=1), x, ints(5, 4, 3)),
    Example("top_k", lambda x: lax.top_k(x, 2), x),
    Example("top_k", lambda x: lax.top_k(x, 5, axis=0), x, note="all"),
    Example("approx_top_k", lambda x: lax.approx_max_k(x, 2), floats(5, 4)),
]
