"""One device's part in ring attention: queries stay, while keys and values go round.

A causal sequence in n blocks would give the last device n times the work of the first. So it is
first cut into 2n chunks, and device i takes chunks i and 2n-1-i. At each turn every device then
has two pairs of chunks to compute, and skips the other two, which the mask hides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.ops import attention_tiles as tiles
from autopar.rules.factors import Blocks
from autopar.rules.neighbours import send

SEQ, GROUP = "seq", "group"


@dataclass(frozen=True)
class Ring:
    blocks: Blocks
    causal: bool
    # Of all the keys, before any padding.
    length: int
    # Of the output and the gradients.
    dtype: Any

    @property
    def ways(self) -> int:
        return self.blocks.ways(SEQ)

    @property
    def chunks(self) -> int:
        """On each device."""
        return 2 if self.causal else 1

    def chunk_length(self, block_length: int) -> int:
        length = -(-block_length // self.chunks)
        return length + -length % tiles.tile_length(length)

    def forward(self, q: Any, k: Any, v: Any) -> list[Any]:
        """The output and each query's logsumexp."""
        queries, kv = self._deal(q, k.shape[2]), (self._deal(k), self._deal(v))

        def visit(q: Any, kv: Any, visible: Any, state: Any, _: Any) -> Any:
            return tiles.attend(q, kv, visible, state), ()

        state, _ = self._circle(visit, queries, kv, tiles.empty_softmax(queries, v), ())
        out = (state.weighted / state.total[..., None]).astype(self.dtype)
        results = out, state.peak + jnp.log(state.total)
        return [self._collect(x, q.shape[1], grouped=True) for x in results]

    def backward(self, q: Any, k: Any, v: Any, *rest: Any) -> list[Any]:
        """The gradients of q, k and v, from the other fields of `Queries`."""
        queries = tiles.Queries(*(self._deal(x, k.shape[2]) for x in (q, *rest)))
        kv = self._deal(k), self._deal(v)
        zeros = partial(jnp.zeros_like, dtype=tiles.wide_type(q.dtype))
        dq, dkv = self._circle(
            tiles.attend_backward, queries, kv, *jax.tree.map(zeros, (queries.q, kv))
        )
        dkv = lax.psum(dkv, self.blocks.axis_names(GROUP))
        dk, dv = (self._collect(grad.astype(self.dtype), k.shape[1]) for grad in dkv)
        return [self._collect(dq.astype(self.dtype), q.shape[1], grouped=True), dk, dv]

    def _circle(self, visit: Callable[..., Any], queries: Any, kv: Any, *sums: Any) -> Any:
        """Visit each pair of chunks. One sum stays with the queries, and one follows the keys."""
        me, last = self.blocks.index(SEQ), self.ways - 1

        def pair(kv: Any, owner: Any, sums: Any, mine: Any, theirs: Any) -> Any:
            visible = partial(
                self._visible, self._number(me, mine), self._number(owner, theirs), kv[0].shape[3]
            )
            parts = visit(
                _take(queries, mine), _take(kv, theirs), visible, *map(_take, sums, (mine, theirs))
            )
            return tuple(map(_put, sums, parts, (mine, theirs)))

        def turn(number: Any, kv: Any, sums: Any) -> Any:
            owner = (me - number) % self.ways
            # The late queries see all early keys. Then either the early ones do too, if the keys
            # come from an earlier device, or the late ones see the late keys as well.
            is_late = jnp.asarray(owner >= me, int)

            def visit_pair(index: Any, sums: Any) -> Any:
                mine = jnp.where(index == 0, self.chunks - 1, is_late)
                return pair(kv, owner, sums, mine, index * is_late)

            staying, following = lax.fori_loop(0, self.chunks, visit_pair, sums)
            return staying, self._pass_on(following)

        if self.causal:
            sums = pair(kv, me, sums, 0, 0)
        if last:
            # The next keys do not wait for this turn's work, so that they travel meanwhile.
            kv, sums = lax.fori_loop(
                0, last, lambda n, held: (self._pass_on(held[0]), turn(n, *held)), (kv, sums)
            )
        return turn(last, kv, sums)

    def _number(self, device: Any, chunk: Any) -> Any:
        """The place in the sequence of a device's first or second chunk."""
        return jnp.where(chunk == 0, device, 2 * self.ways - 1 - device)

    def _visible(self, query_chunk: Any, key_chunk: Any, span: int, offsets: Any) -> Any:
        block = -(-self.length // self.ways)
        in_block = key_chunk % self.chunks * span + offsets
        is_real = (in_block < block) & (key_chunk // self.chunks * block + in_block < self.length)
        if not self.causal:
            return is_real
        reach = (query_chunk - key_chunk) * span + jnp.arange(span)
        return is_real[None] & (offsets[None] <= reach[:, None])

    def _pass_on(self, tree: Any) -> Any:
        pairs = [(at, (at + 1) % self.ways) for at in range(self.ways)]
        return send(self.blocks, SEQ, tree, pairs) if self.ways > 1 else tree

    def _deal(self, x: Any, kv_heads: int | None = None) -> Any:
        """[batch, seq, heads, ...] as this device's chunks, in the tiles' order of dims."""
        batch, length, heads, *rest = x.shape
        span = self.chunk_length(length)
        x = jnp.pad(x, [(0, (dim == 1) * (self.chunks * span - length)) for dim in range(x.ndim)])
        by_head = (heads,) if kv_heads is None else (kv_heads, heads // kv_heads)
        x = x.reshape(batch, self.chunks, span, *by_head, *rest)
        x = jnp.moveaxis(x, (1, 2), (0, 2 + len(by_head)))
        return self._early_first(self._swap(x, back=False))

    def _collect(self, x: Any, length: int, grouped: bool = False) -> Any:
        """The inverse of `_deal`."""
        x = self._swap(self._early_first(x), back=True)
        x = jnp.moveaxis(x, (0, 3 + grouped), (1, 2))
        return lax.collapse(lax.collapse(x, 3, 4 + grouped), 1, 3)[:, :length]

    def _swap(self, x: Any, *, back: bool) -> Any:
        if not self.causal or self.ways == 1:
            return x
        halves = []
        for half in range(2):
            numbers = range(half, 2 * self.ways, 2)
            pairs = [(n // 2, min(n, 2 * self.ways - 1 - n)) for n in numbers]
            halves.append(
                send(self.blocks, SEQ, x[half], [(b, a) for a, b in pairs] if back else pairs)
            )
        return jnp.stack(halves)

    def _early_first(self, x: Any) -> Any:
        """An odd device gets its early chunk from a second half, and its late one from a first."""
        return jnp.where(self.blocks.index(SEQ) % 2 == 1, x[::-1], x) if self.causal else x


def _take(tree: Any, chunk: Any) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, chunk, keepdims=False), tree)


def _put(tree: Any, part: Any, chunk: Any) -> Any:
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, chunk, 0), tree, part
    )
