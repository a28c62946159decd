"""One small language model, in each frontend and in plain JAX, built from a draw's features.

Its weights are a flat dict by path. The frontends differ only in how they hold and loop over them.
"""

import functools
import itertools
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

# Shorter attention is not fused.
ROWS, LENGTH, WIDTH, HEADS, EXPERTS = 4, 256, 8, 2, 4
# By whether memory is tight. Chunks and recompute pay only if these outweigh attention's scratch.
HIDDEN, VOCAB = {False: 16, True: 192}, {False: 40, True: 1280}
# The leading dims of the layers' weights.
STACKS = {"unrolled": (), "scan": (2,), "nested": (2, 2)}
_QUERY, _KEY = np.s_[:, None], np.s_[None, :]


def layer_shapes(case):
    experts = () if case.experts == "none" else (EXPERTS,)
    hidden = HIDDEN[case.tight]
    shapes = {"up": (*experts, WIDTH, hidden), "down": (*experts, hidden, WIDTH)}
    shapes |= {"router": (WIDTH, EXPERTS)} if experts else {}
    if case.attention != "none":
        keys = WIDTH // HEADS if case.attention == "grouped" else WIDTH
        shapes |= {"query": (WIDTH, WIDTH), "key": (WIDTH, keys), "value": (WIDTH, keys)}
    return shapes | ({"per_head": (HEADS,)} if case.attention in ("bias", "sinks") else {})


def first_weights(case):
    stack, rng = STACKS[case.layers], np.random.default_rng(case.seed)
    tables = ["embed.table"] if case.tied else ["embed.table", "head.table"]
    shapes = dict.fromkeys(tables, (VOCAB[case.tight], WIDTH))
    for prefix in ["layers"] if stack else ["layers.0", "layers.1"]:
        shapes |= {f"{prefix}.{name}": stack + shape for name, shape in layer_shapes(case).items()}
    # Small branches on a large stream keep the model from amplifying 16-bit rounding.
    scales = {"embed.table": 1, "value": 0.15, "down": 0.4 * HIDDEN[case.tight] ** -0.5}

    def scale(path):
        return next((x for end, x in scales.items() if path.endswith(end)), 0.4)

    return {path: rng.normal(0, scale(path), x).astype(np.float32) for path, x in shapes.items()}


def batch_of(case, rng):
    ids = rng.integers(VOCAB[case.tight], size=(ROWS, LENGTH), dtype=np.int32)
    lengths = rng.integers(20, LENGTH, size=ROWS, dtype=np.int32)
    documents = np.cumsum(rng.random((ROWS, LENGTH)) < 0.02, axis=1, dtype=np.int32)
    mask = (np.arange(LENGTH) < lengths[:, None]).astype(np.float32)
    return {"ids": ids, "lengths": lengths, "documents": documents, "mask": mask}


def _normed(x):
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-3)


def attend(form, w, x, batch):
    h = _normed(x)
    q, k, v = (
        (h @ w[n]).reshape(len(x), LENGTH, -1, WIDTH // HEADS) for n in ("query", "key", "value")
    )
    if form == "grouped":
        return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    scores, at = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2, jnp.arange(LENGTH)
    allowed, before = at[_QUERY] >= at[_KEY], at < batch["lengths"][:, None, None, None]
    if form == "window":
        allowed &= at[_QUERY] - at[_KEY] < 48
    elif form == "padding":
        allowed = before
    elif form == "prefix":
        allowed |= before
    elif form == "documents":
        allowed &= batch["documents"][:, None, :, None] == batch["documents"][:, None, None, :]
    elif form == "soft_cap":
        scores = 2 * jnp.tanh(scores / 2)
    elif form == "bias":
        scores += w["per_head"][:, None, None] * (at[_QUERY] - at[_KEY]) / 64
    scores = jnp.where(allowed, scores, -1e9)
    if form == "sinks":
        sinks = jnp.broadcast_to(w["per_head"][:, None, None], (*scores.shape[:-1], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1]
    else:
        weights = jax.nn.softmax(scores)
    return x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)


def feed_forward(experts, w, x, batch):
    h = _normed(x)
    if experts == "none":
        return x + jax.nn.gelu(h @ w["up"]) @ w["down"]
    # A token's id decides its two experts by a wide margin, so that rounding changes no choice.
    ids, scores = batch["ids"], h @ w["router"]
    liked = sum(jax.nn.one_hot(i % EXPERTS, EXPERTS) for i in (ids, ids + 1 + ids // 7 % 3))
    chosen = jax.lax.top_k(scores + 50 * liked, 2)[1]
    gates = jax.nn.softmax(jnp.take_along_axis(scores, chosen, -1))
    if experts == "dense":
        shares = (jax.nn.one_hot(chosen, EXPERTS) * gates[..., None]).sum(-2)
        hidden = jax.nn.gelu(jnp.einsum("btd,edh->bteh", h, w["up"]))
        return x + jnp.einsum("bteh,ehd->btd", hidden * shares[..., None], w["down"])
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
    hidden = jax.nn.gelu(jax.lax.ragged_dot(h.reshape(-1, WIDTH)[order // 2], w["up"], sizes))
    copies = jax.lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)]
    return x + (copies.reshape(*gates.shape, WIDTH) * gates[..., None]).sum(-2)


def layer(case, w, x, batch):
    x = x if case.attention == "none" else attend(case.attention, w, x, batch)
    return feed_forward(case.experts, w, x, batch)


def _logits(table, x):
    return _normed(x) @ table.T


# The reference is jitted in pieces, which all draws share.
_attend, _feed_forward = (jax.jit(fn, static_argnums=0) for fn in (attend, feed_forward))
_embed, _head = jax.jit(lambda table, ids: table[ids]), jax.jit(_logits)


def plain_logits(case, weights, batch):
    """With no scan and no sorting of tokens."""
    x, stack = _embed(weights["embed.table"], batch["ids"]), STACKS[case.layers]
    for at in itertools.product(*map(range, stack or (2,))):
        w = {
            name: weights[f"layers.{name}"][at] if stack else weights[f"layers.{at[0]}.{name}"]
            for name in layer_shapes(case)
        }
        mlp = {name: w.pop(name) for name in ("up", "down", "router") if name in w}
        x = x if case.attention == "none" else _attend(case.attention, w, x, batch)
        x = _feed_forward("none" if case.experts == "none" else "dense", mlp, x, batch)
    return _head(weights["embed.table" if case.tied else "head.table"], x)


def _nested(weights):
    tree = traverse_util.unflatten_dict(weights, sep=".")
    return tree | ({"layers": [*tree["layers"].values()]} if "0" in tree["layers"] else {})


def _through(case, call, layers, x):
    """`call(layer, x)` for each layer of a pytree in turn."""
    if case.layers == "unrolled":
        return functools.reduce(lambda x, each: call(each, x), layers, x)
    for _ in STACKS[case.layers]:
        call = functools.partial(_scanned, call)
    return call(layers, x)


def _scanned(call, layers, x):
    return jax.lax.scan(lambda x, each: (call(each, x), None), x, layers)[0]


def _dict_logits(case, tree, batch):
    x = tree["embed"]["table"][batch["ids"]]
    x = _through(case, lambda w, x: layer(case, w, x, batch), tree["layers"], x)
    return _logits(tree["embed" if case.tied else "head"]["table"], x)


class EquinoxLayer(eqx.Module):
    case: Any = eqx.field(static=True)
    up: jax.Array
    down: jax.Array
    router: Any = None
    query: Any = None
    key: Any = None
    value: Any = None
    per_head: Any = None

    def __call__(self, x, batch):
        return layer(self.case, vars(self), x, batch)


class EquinoxModel(eqx.Module):
    case: Any = eqx.field(static=True)
    embed: dict
    layers: Any
    head: Any = None

    def __call__(self, batch):
        x = self.embed["table"][batch["ids"]]
        x = _through(self.case, lambda each, x: each(x, batch), self.layers, x)
        return _logits((self.head or self.embed)["table"], x)


class NnxTable(nnx.Module):
    def __init__(self, table):
        self.table = table

    def __call__(self, x):
        return self.table[...][x] if x.dtype == jnp.int32 else _logits(self.table[...], x)


class NnxLayer(nnx.Module):
    def __init__(self, case, **weights):
        self.case = case
        for name, x in weights.items():
            setattr(self, name, nnx.Param(x))

    def __call__(self, x, batch):
        w = {name: getattr(self, name)[...] for name in layer_shapes(self.case)}
        return layer(self.case, w, x, batch)


class NnxModel(nnx.Module):
    def __init__(self, case, embed, layers, head=None):
        self.case, self.embed = case, NnxTable(nnx.Param(embed["table"]))
        self.layers = nnx.List(layers) if case.layers == "unrolled" else layers
        self.head = NnxTable(self.embed.table if case.tied else nnx.Param(head["table"]))

    def __call__(self, batch):
        def call(each, x):
            return each(x, batch)

        for _ in STACKS[self.case.layers]:
            call = nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        x = self.embed(batch["ids"])
        for each in self.layers if self.case.layers == "unrolled" else [self.layers]:
            x = call(each, x)
        return self.head(x)


class LinenTable(nn.Module):
    case: Any

    @nn.compact
    def __call__(self, x):
        table = self.param("table", nn.initializers.zeros, (VOCAB[self.case.tight], WIDTH))
        return table[x] if x.dtype == jnp.int32 else _logits(table, x)


class LinenLayer(nn.Module):
    case: Any

    @nn.compact
    def __call__(self, x, batch):
        shapes = layer_shapes(self.case).items()
        w = {name: self.param(name, nn.initializers.zeros, shape) for name, shape in shapes}
        return layer(self.case, w, x, batch), None


class LinenModel(nn.Module):
    case: Any

    @nn.compact
    def __call__(self, batch):
        embed, kind = LinenTable(self.case, name="embed"), LinenLayer
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        for length in STACKS[self.case.layers]:
            kind = nn.scan(kind, in_axes=nn.broadcast, length=length, **axes)
        x = embed(batch["ids"])
        for name in ["layers_0", "layers_1"] if self.case.layers == "unrolled" else ["layers"]:
            x, _ = kind(self.case, name=name)(x, batch)
        return (embed if self.case.tied else LinenTable(self.case, name="head"))(x)


def build(case, weights):
    """The arguments that give `parallelize` the model, and the function that calls it."""
    if case.frontend == "dict":
        return {"model": _nested(weights)}, functools.partial(_dict_logits, case)
    if case.frontend == "linen":
        renamed = {
            p.replace("layers.0", "layers_0").replace("layers.1", "layers_1"): x
            for p, x in weights.items()
        }
        variables = {"params": traverse_util.unflatten_dict(renamed, sep=".")}
        return {"model": LinenModel(case), "variables": variables}, _call
    model, block = (NnxModel, NnxLayer) if case.frontend == "nnx" else (EquinoxModel, EquinoxLayer)
    tree = _nested(jax.device_put(weights))
    layers = tree.pop("layers")
    layers = (
        [block(case, **w) for w in layers] if case.layers == "unrolled" else block(case, **layers)
    )
    return {"model": model(case, layers=layers, **tree)}, _call


def _call(model, batch):
    return model(batch)
