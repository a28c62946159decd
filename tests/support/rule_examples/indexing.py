import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.rule_truth import Example, floats, ints

# Seven rows do not divide, so 7 is a row of the padding. It is as far out of bounds as 99.
table = floats(7, 4)
ids = np.array([[6], [7], [0], [-2], [3], [99], [3], [4], [2]], np.int32)
rows = lax.GatherDimensionNumbers((1,), (0,), (0,))
into_rows = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def lookup(mode, fill=None):
    return lambda table, ids: lax.gather(table, ids, rows, (1, 4), mode=mode, fill_value=fill)


def update(scatter, mode, **promises):
    return lambda table, ids, new: scatter(table, ids, new, into_rows, mode=mode, **promises)


def pick(logits, labels):
    return jnp.take_along_axis(logits, labels, -1)


def windows(x, starts):
    return jax.vmap(lambda at: lax.dynamic_slice(x, at, (1, 2, 3)))(starts)


def gradient(fn):
    return jax.grad(lambda x, at: jnp.sin(fn(x, at)).sum())


ascending = np.array([[1], [2], [4], [5], [6]], np.int32)
promises = {"unique_indices": True, "indices_are_sorted": True}
logits, labels = floats(5, 3, 7), ints(5, 3, 1, high=7)
cube, starts = floats(5, 4, 3), ints(5, 3, high=7)

EXAMPLES = [
    Example("gather", lookup("clip"), table, ids, note="clip"),
    Example("gather", lookup("fill"), table, ids, note="fill-nan"),
    Example("gather", lookup("fill", 5.0), table, ids, note="fill-5"),
    Example("gather", lookup("fill"), ints(7, 4), ids, note="fill-int"),
    Example("gather", lookup("promise_in_bounds"), table, ids, note="promise"),
    Example("gather", lookup("fill"), table > 0, ids, note="bool"),
    Example("gather", lookup("clip"), table, ids.astype(np.uint32), note="unsigned"),
    Example("gather", lookup("clip"), floats(301, 4), ids.astype(np.uint8), note="narrow-ids"),
    Example("gather", pick, logits, labels, note="batched"),
    Example("gather", windows, cube, starts, note="windows"),
    Example("gather", lambda x, at: x[at[0], :, at[1]], cube, ints(2, 5, high=3), note="points"),
    *[
        Example("scatter-add", update(lax.scatter_add, mode), table, ids, floats(9, 4), note=mode)
        for mode in ("clip", "drop", "promise_in_bounds")
    ],
    Example(
        "scatter-add",
        update(lax.scatter_add, "drop", **promises),
        table,
        ascending,
        floats(5, 4),
        note="unique",
    ),
    Example("scatter-add", gradient(pick), logits, labels, note="batched"),
    Example("scatter-add", gradient(windows), cube, starts, note="windows"),
    Example("scatter-sub", update(lax.scatter_sub, "drop"), table, ids, floats(9, 4)),
    Example("scatter-mul", update(lax.scatter_mul, "clip"), table, ids, floats(9, 4)),
    Example("scatter-max", update(lax.scatter_max, "clip"), table - 2, ids, floats(9, 4) - 2),
    Example("scatter-min", update(lax.scatter_min, "drop"), table + 2, ids, floats(9, 4) + 2),
    Example("scatter", update(lax.scatter, "drop", **promises), table, ascending, floats(5, 4)),
    Example("scatter", lambda x, at: x.at[at].apply(jnp.sin), table, ascending[:, 0], note="apply"),
]
