import jax
import jax.numpy as jnp
from jax import lax

from support.rule_truth import Example, floats

WINDOW = (1, 3), (1, 2), ((0, 0), (1, 1))
# A zero in the padding would win a max over these, and a min over their negatives.
rows = floats(3, 10, high=-0.1)


def conv(stride=1, padding=(1, 1), dilation=1, spread=1, feature_groups=1, batch_groups=1):
    return lambda x, kernel: lax.conv_general_dilated(
        x,
        kernel,
        (stride,),
        (padding,),
        (dilation,),
        (spread,),
        ("NWC", "WIO", "NWC"),
        feature_groups,
        batch_groups,
    )


def conv_example(note, fn, x_shape, kernel_shape):
    return Example("conv_general_dilated", fn, floats(*x_shape), floats(*kernel_shape), note=note)


def kernel_gradient(fn):
    def gradient(x, kernel):
        out = jax.eval_shape(fn, x, kernel)
        cotangent = jnp.sin(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape)
        return jax.linear_transpose(lambda kernel: fn(x, kernel), kernel)(cotangent)

    return gradient


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, *WINDOW)


def argmax_pool(x):
    def larger(a, b):
        return tuple(jnp.where(a[0] > b[0], *pair) for pair in zip(a, b))

    columns = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return lax.reduce_window((x, columns), (-jnp.inf, -1), larger, *WINDOW)


EXAMPLES = [
    conv_example("strided", conv(stride=2), (3, 10, 3), (3, 3, 5)),
    conv_example("transposed", conv(dilation=2, spread=2), (1, 7, 2), (3, 2, 2)),
    conv_example("grouped", conv(feature_groups=2), (2, 8, 4), (3, 2, 4)),
    conv_example("batch-groups", conv(batch_groups=2), (4, 8, 2), (3, 2, 4)),
    conv_example("kernel-gradient", kernel_gradient(conv(stride=2)), (3, 10, 3), (3, 3, 5)),
    conv_example(
        "depthwise-gradient", kernel_gradient(conv(feature_groups=4)), (2, 8, 4), (3, 1, 4)
    ),
    Example("reduce_window_sum", lambda x: lax.reduce_window(x, 0.0, lax.add, *WINDOW), rows),
    Example("reduce_window_max", max_pool, rows),
    Example("reduce_window_min", lambda x: lax.reduce_window(x, jnp.inf, lax.min, *WINDOW), -rows),
    Example("reduce_window", argmax_pool, rows),
    Example("select_and_gather_add", lambda x: jax.jvp(max_pool, (x,), (jnp.cos(x),)), rows),
    Example("select_and_scatter_add", jax.grad(lambda x: jnp.sin(max_pool(x)).sum()), rows),
]
