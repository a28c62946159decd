"""Paddle's ops as the JAX functions that a user would write, with Paddle's attributes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import autopar as ap


def matmul(x, y, trans_x, trans_y):
    return (x.mT if trans_x else x) @ (y.mT if trans_y else y)


def reduction(fn):
    return lambda x, axis, keepdim: fn(x, axis=tuple(axis), keepdims=keepdim)


def layer_norm(x, scale, bias, begin_norm_axis, epsilon):
    axes, shape = tuple(range(begin_norm_axis, x.ndim)), x.shape[begin_norm_axis:]
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    y = (x - mean) * jax.lax.rsqrt(variance + epsilon) * scale.reshape(shape) + bias.reshape(shape)
    return y, mean.squeeze(axes), variance.squeeze(axes)


def split(x, axis, num=None, sections=None):
    return jnp.split(x, num or np.cumsum(sections)[:-1], axis)


def slice_(x, axes, starts, ends):
    index = [slice(None)] * x.ndim
    for axis, start, end in zip(axes, starts, ends):
        index[axis] = slice(start, end)
    return x[tuple(index)]


def cross_entropy(logits, labels, ignore_index, axis=-1, soft_label=False):
    axis %= logits.ndim
    if soft_label:
        loss = optax.softmax_cross_entropy(logits, labels, axis=axis)
    else:
        labels = labels.squeeze(axis)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=axis)
        loss = jnp.where(labels == ignore_index, 0, loss)
    return jax.nn.softmax(logits, axis), jnp.expand_dims(loss, axis)


def parallel_cross_entropy(logits, labels, ignore_index):
    options = {"ignore_index": ignore_index, "return_softmax": True}
    loss, softmax = ap.softmax_cross_entropy(logits, labels, **options)
    return softmax, loss


def conv2d(x, kernel, strides, paddings, data_format):
    numbers = (data_format, "OIHW", data_format)
    padding = [(size, size) for size in paddings]
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=numbers)


OPS = {
    "add_n": lambda *xs: ap.add_n(xs),
    "matmul": matmul,
    "relu": jax.nn.relu,
    "scale": lambda x: 3.0 * x,
    "add": jnp.add,
    "multiply": jnp.multiply,
    "where": jnp.where,
    "sum": reduction(jnp.sum),
    "max": reduction(jnp.max),
    "mean": reduction(jnp.mean),
    "logsumexp": reduction(jax.nn.logsumexp),
    "softmax": jax.nn.softmax,
    "layer_norm": layer_norm,
    "embedding": lambda ids, table: jnp.take(table, ids, axis=0),
    "transpose": lambda x, perm: x.transpose(perm),
    "reshape": lambda x, shape: x.reshape(shape),
    "concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "split": split,
    "slice": slice_,
    "squeeze": lambda x, axis: x.squeeze(tuple(axis)),
    "unsqueeze": lambda x, axis: jnp.expand_dims(x, tuple(axis)),
    "cross_entropy_with_softmax": cross_entropy,
    "c_softmax_with_cross_entropy": parallel_cross_entropy,
    "conv2d": conv2d,
    "pad": lambda x, paddings, value: jnp.pad(
        x, np.reshape(paddings, (-1, 2)), constant_values=value
    ),
}


def dtype_of(case, position):
    if case["op"] == "where" and position == 0:
        return np.bool_
    hard_labels = "cross_entropy" in case["op"] and not case["attrs"].get("soft_label")
    is_index = (case["op"] == "embedding" and position == 0) or (hard_labels and position == 1)
    return np.int32 if is_index else np.float32
