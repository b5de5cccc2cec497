"""Eq. 4 over packed sequences, visiting only the blocks where a query can see a key.

Each block of queries goes through its blocks of keys in turn, and keeps a running softmax. No score matrix is kept
(the backward pass computes the scores again), so memory is linear in the length. The number of blocks visited depends
on the data, and JAX cannot differentiate such a loop, so the backward pass is written by hand.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mpvaa_jax.model.inputs import AnyArray

MASKED_SCORE = -1e30
"""The score of a key that a query does not see. It is finite, so that the difference of two is not NaN."""
_Block = Float[Array, "heads block depth"]
_Blocks = Float[Array, "blocks heads block depth"]
_Carry = TypeVar("_Carry")
_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Pattern(NamedTuple):
    """Which keys each query sees: query `i` sees those from `first[i]` to `last[i]`. Neither falls as `i` rises."""

    first: Int[Array, "*blocks tokens"]
    last: Int[Array, "*blocks tokens"]

    def sees(self, keys: Int[Array, " keys"]) -> Bool[Array, "tokens keys"]:
        """Makes the mask for some keys."""
        return (self.first[:, None] <= keys[None]) & (keys[None] <= self.last[:, None])


class _RunningSoftmax(NamedTuple):
    """A block of queries' sums over the keys so far. A key's weight is exp(score - peak)."""

    peak: Float[Array, "heads block 1"]
    total_weight: Float[Array, "heads block 1"]
    weighted_values: _Block


class _Saved(NamedTuple):
    """What the forward pass leaves for the backward pass. A key's share is exp(score - log_total)."""

    query: _Blocks
    key: _Blocks
    value: _Blocks
    pattern: Pattern
    attended: _Blocks
    log_total: Float[Array, "blocks heads block 1"]


def blocked_attention(
    query: Float[AnyArray, "tokens heads depth"],
    key: Float[AnyArray, "tokens heads depth"],
    value: Float[AnyArray, "tokens heads depth"],
    pattern: Pattern,
    block: int,
) -> Float[Array, "tokens heads depth"]:
    """Computes eq. 4 for `block` tokens at a time. It has a gradient in reverse mode only."""
    tokens, heads, depth = query.shape
    padding = -tokens % block

    def into_blocks(vectors: AnyArray) -> _Blocks:
        padded = jnp.pad(vectors, ((0, padding), (0, 0), (0, 0)))
        return padded.reshape(-1, block, heads, depth).swapaxes(1, 2)

    # The tokens that fill up the last block see only themselves.
    padding_places = jnp.arange(tokens, tokens + padding)
    first = jnp.concatenate([pattern.first, padding_places]).reshape(-1, block)
    last = jnp.concatenate([pattern.last, padding_places]).reshape(-1, block)
    scaled_query = query * depth**-0.5
    attended = _attention(into_blocks(scaled_query), into_blocks(key), into_blocks(value), Pattern(first, last))
    return attended.swapaxes(1, 2).reshape(-1, heads, depth)[:tokens]


def _scores(query: _Block, key: _Block, pattern: Pattern, key_block: Array) -> Float[Array, "heads block block"]:
    """Gives the masked scores of a block of queries against the block of keys with the number `key_block`."""
    block = query.shape[1]
    key_places = key_block * block + jnp.arange(block)
    sees = pattern.sees(key_places)[None]
    return jnp.where(sees, _dot("hqd,hkd->hqk", query, key), MASKED_SCORE)


def _over_key_blocks(pattern: Pattern, add: Callable[[Array, _Carry], _Carry], start: _Carry) -> _Carry:
    """Folds `add` over the numbers of the blocks of keys that a block of queries sees."""
    block = len(pattern.first)
    first_block = pattern.first[0] // block
    last_block = pattern.last[-1] // block
    return jax.lax.fori_loop(first_block, last_block + 1, add, start)


def _forward(query: _Blocks, key: _Blocks, value: _Blocks, pattern: Pattern) -> tuple[_Blocks, _Saved]:
    def attend_block(inputs: tuple[Array, Pattern]) -> tuple[Array, Array]:
        block_query, block_pattern = inputs

        def add_keys(key_block: Array, so_far: _RunningSoftmax) -> _RunningSoftmax:
            scores = _scores(block_query, key[key_block], block_pattern, key_block)
            peak = jnp.maximum(so_far.peak, scores.max(axis=-1, keepdims=True))
            weights = jnp.exp(scores - peak)
            # The sums so far were taken against the old peak.
            fade = jnp.exp(so_far.peak - peak)
            weighted_values = so_far.weighted_values * fade
            weighted_values += _dot("hqk,hkd->hqd", weights.astype(value.dtype), value[key_block])
            total_weight = so_far.total_weight * fade + weights.sum(axis=-1, keepdims=True)
            return _RunningSoftmax(peak, total_weight, weighted_values)

        # Under `shard_map` a loop must start from zeros that vary over the devices as its inputs do.
        zeros = jnp.zeros_like(block_query, jnp.float32)
        start = _RunningSoftmax(zeros[..., :1] + MASKED_SCORE, zeros[..., :1], zeros)
        sums = _over_key_blocks(block_pattern, add_keys, start)
        block_attended = (sums.weighted_values / sums.total_weight).astype(block_query.dtype)
        return block_attended, sums.peak + jnp.log(sums.total_weight)

    attended, log_total = jax.lax.map(attend_block, (query, pattern))
    return attended, _Saved(query, key, value, pattern, attended, log_total)


def _backward(saved: _Saved, d_attended: _Blocks) -> tuple[_Blocks, _Blocks, _Blocks, None]:
    """Gives the gradients of the query, the key and the value. `d_x` is the gradient with respect to `x`."""
    query, key, value, pattern, attended, log_total = saved
    # A softmax's gradient is centred on the weighted mean of its weights' gradients, which is this sum.
    centre = jnp.sum(d_attended.astype(jnp.float32) * attended, axis=-1, keepdims=True)

    def add_queries(
        d_key_and_value: tuple[Array, Array], inputs: tuple[Array, Pattern, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        block_query, block_pattern, d_block, block_log_total, block_centre = inputs
        dtype = block_query.dtype

        def add_keys(key_block: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_query, d_key, d_value = so_far
            scores = _scores(block_query, key[key_block], block_pattern, key_block)
            weights = jnp.exp(scores - block_log_total)
            d_weights = _dot("hqd,hkd->hqk", d_block, value[key_block])
            d_scores = (weights * (d_weights - block_centre)).astype(dtype)
            d_query += _dot("hqk,hkd->hqd", d_scores, key[key_block])
            d_key = _add_to_block(d_key, key_block, _dot("hqk,hqd->hkd", d_scores, block_query))
            d_value = _add_to_block(d_value, key_block, _dot("hqk,hqd->hkd", weights.astype(dtype), d_block))
            return d_query, d_key, d_value

        start = (jnp.zeros_like(block_query, jnp.float32), *d_key_and_value)
        d_query, d_key, d_value = _over_key_blocks(block_pattern, add_keys, start)
        return (d_key, d_value), d_query

    zeros = jnp.zeros_like(key, jnp.float32)
    by_query_block = (query, pattern, d_attended, log_total, centre)
    (d_key, d_value), d_query = jax.lax.scan(add_queries, (zeros, zeros), by_query_block)
    return d_query.astype(query.dtype), d_key.astype(key.dtype), d_value.astype(value.dtype), None


def _add_to_block(blocks: _Blocks, number: Array, amount: _Block) -> _Blocks:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[number] + amount, number, 0)


@jax.custom_vjp
def _attention(query: _Blocks, key: _Blocks, value: _Blocks, pattern: Pattern) -> _Blocks:
    attended, _ = _forward(query, key, value, pattern)
    return attended


_attention.defvjp(_forward, _backward)
