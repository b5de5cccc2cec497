"""Attention over packed sequences that visits only the blocks where a query can see a key.

It keeps no score matrix (the backward pass computes scores again), so memory is linear in the length.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

HIDDEN = -1e30
Blocks = Float[Array, "blocks heads block depth"]


class Pattern(NamedTuple):
    """Query `i` sees the keys from `first[i]` to `last[i]`. Both rise with `i`."""

    first: Int[Array, "*blocks tokens"]
    last: Int[Array, "*blocks tokens"]

    def sees(self, keys: Int[Array, " keys"]) -> Bool[Array, "tokens keys"]:
        return (self.first[:, None] <= keys[None]) & (keys[None] <= self.last[:, None])


def blocked_attention(
    query: Float[Array, "tokens heads depth"],
    key: Float[Array, "tokens heads depth"],
    value: Float[Array, "tokens heads depth"],
    pattern: Pattern,
    block: int,
) -> Float[Array, "tokens heads depth"]:
    tokens, heads, depth = query.shape
    extra = jnp.arange(tokens, tokens + -tokens % block)

    def split(x: Array) -> Blocks:
        return jnp.pad(x, ((0, len(extra)), (0, 0), (0, 0))).reshape(-1, block, heads, depth).swapaxes(1, 2)

    pattern = Pattern(*(jnp.concatenate([bound, extra]).reshape(-1, block) for bound in pattern))
    out = _attention(split(query * depth**-0.5), split(key), split(value), pattern)
    return out.swapaxes(1, 2).reshape(-1, heads, depth)[:tokens]


_dot = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def _scores(query: Array, key: Array, pattern: Pattern, number: Array) -> Float[Array, "heads block block"]:
    block = query.shape[1]
    return jnp.where(pattern.sees(number * block + jnp.arange(block))[None], _dot("hqd,hkd->hqk", query, key), HIDDEN)


def _over_keys(pattern: Pattern, body: Any, start: Any) -> Any:
    block = len(pattern.first)
    return jax.lax.fori_loop(pattern.first[0] // block, pattern.last[-1] // block + 1, body, start)


def _forward(query: Blocks, key: Blocks, value: Blocks, pattern: Pattern) -> tuple[Blocks, tuple[Any, ...]]:
    def one_block(inputs: tuple[Array, Pattern]) -> tuple[Array, Array]:
        own, sees = inputs

        def add(number: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, out = so_far
            scores = _scores(own, key[number], sees, number)
            higher = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
            out = out * fade + _dot("hqk,hkd->hqd", weights.astype(value.dtype), value[number])
            return higher, total * fade + weights.sum(axis=-1, keepdims=True), out

        zeros = jnp.zeros((*own.shape[:2], 1))
        peak, total, out = _over_keys(sees, add, (zeros + HIDDEN, zeros, jnp.zeros(own.shape)))
        return (out / total).astype(own.dtype), peak + jnp.log(total)

    out, log_total = jax.lax.map(one_block, (query, pattern))
    return out, (query, key, value, pattern, out, log_total)


def _backward(saved: tuple[Any, ...], d_out: Blocks) -> tuple[Blocks, Blocks, Blocks, None]:
    query, key, value, pattern, out, log_total = saved
    centre = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def one_block(d_memory: tuple[Array, Array], inputs: tuple[Any, ...]) -> tuple[tuple[Array, Array], Array]:
        own, sees, d_own, own_log_total, own_centre = inputs

        def add(number: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_query, d_key, d_value = so_far
            weights = jnp.exp(_scores(own, key[number], sees, number) - own_log_total)
            d_scores = (weights * (_dot("hqd,hkd->hqk", d_own, value[number]) - own_centre)).astype(own.dtype)
            return (
                d_query + _dot("hqk,hkd->hqd", d_scores, key[number]),
                _add_at(d_key, number, _dot("hqk,hqd->hkd", d_scores, own)),
                _add_at(d_value, number, _dot("hqk,hqd->hkd", weights.astype(own.dtype), d_own)),
            )

        d_query, d_key, d_value = _over_keys(sees, add, (jnp.zeros(own.shape), *d_memory))
        return (d_key, d_value), d_query

    zeros = jnp.zeros(key.shape)
    (d_key, d_value), d_query = jax.lax.scan(one_block, (zeros, zeros), (query, pattern, d_out, log_total, centre))
    return d_query.astype(query.dtype), d_key.astype(key.dtype), d_value.astype(value.dtype), None


def _add_at(blocks: Blocks, number: Array, amount: Array) -> Blocks:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[number] + amount, number, 0)


@jax.custom_vjp
def _attention(query: Blocks, key: Blocks, value: Blocks, pattern: Pattern) -> Blocks:
    return _forward(query, key, value, pattern)[0]


_attention.defvjp(_forward, _backward)
