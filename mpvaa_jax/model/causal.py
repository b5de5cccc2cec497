"""The encoder (eqs. 4-10) and mixed pooling (eqs. 11-13) made causal, at a cost that is linear in a row's length.

A row's places are its moments, patient after patient, and then its queries. A place sees itself and the moments that
it follows. Nothing sees a query.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mpvaa_jax.model.accumulating import running
from mpvaa_jax.model.blocked import MASKED_SCORE
from mpvaa_jax.model.inputs import AnyArray

_Heads = Float[Array, "places heads depth"]
_TILES_A_WINDOW = 4
_SLOPE_SPEEDUP = 5.0
"""Adam moves a weight by about its learning rate a step. The slopes are multiplied by this to keep up."""


class Order(NamedTuple):
    """Which moments each place follows, and when it is."""

    first: Int[AnyArray, " places"]
    """The first moment of its patient."""
    stop: Int[AnyArray, " places"]
    """One past the last moment that it follows. For a moment, that is its own number."""
    hours: Float[AnyArray, " places"]


def _odds(
    scores: Float[Array, "*tiles heads queries keys"],
    slopes: Float[Array, " heads"],
    hours_ago: Float[AnyArray, "*tiles queries keys"],
    seen: Bool[AnyArray, "*tiles queries keys"],
) -> Float[Array, "*tiles heads queries keys"]:
    """Computes eq. 4's softmax, with a lower score the longer ago a key was, but does not divide by the sum."""
    distance = jnp.log1p(jnp.where(seen, hours_ago, 0).clip(0))[..., None, :, :]
    bias = -slopes.reshape(*[1] * (scores.ndim - 3), -1, 1, 1) * distance
    scores = scores.astype(jnp.float32) + jnp.where(seen[..., None, :, :], bias, MASKED_SCORE)
    return jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))


def _blocks(x: AnyArray, window: int) -> Array:
    """Cuts the moments into blocks."""
    padded = jnp.pad(x, [(0, -len(x) % window)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(-1, window, *x.shape[1:])


def _with_block_before(blocks: Array, axis: int) -> Array:
    return jnp.concatenate([jnp.roll(blocks, 1, axis=0), blocks], axis=axis)


class _Bands(NamedTuple):
    """The moments that each block can see: its own and the block before's, laid out once as the products want them."""

    keys: Float[Array, "blocks heads depth band"]
    values: Float[Array, "blocks heads band depth"]
    hours: Float[Array, "blocks band"]

    @classmethod
    def of(cls, key: _Heads, value: _Heads, hours: Float[AnyArray, " places"], window: int) -> "_Bands":
        keys = _with_block_before(_blocks(key, window).transpose(0, 2, 3, 1), axis=3)
        values = _with_block_before(_blocks(value, window).swapaxes(1, 2), axis=2)
        return cls(keys, values, _with_block_before(_blocks(hours, window), axis=1))


def _attend_from_moments(
    query: _Heads, bands: _Bands, order: Order, slopes: Float[Array, " heads"], window: int
) -> _Heads:
    moments, heads, depth = query.shape
    query_number = np.arange(moments + -moments % window).reshape(-1, window, 1)
    key_number = query_number[:, :1] + np.arange(-window, window)
    in_window = (key_number <= query_number) & (key_number >= query_number - window)
    seen = in_window & (key_number >= _blocks(order.first, window)[:, :, None])
    hours_ago = _blocks(order.hours, window)[:, :, None] - bands.hours[:, None]

    scores = jnp.einsum("bqhd,bhdk->bhqk", _blocks(query, window), bands.keys)
    odds = _odds(scores, slopes, hours_ago, seen)
    attended = jnp.einsum("bhqk,bhkd->bhqd", odds.astype(query.dtype), bands.values)
    attended = (attended / odds.sum(axis=-1, keepdims=True)).astype(query.dtype)
    return attended.swapaxes(1, 2).reshape(-1, heads, depth)[:moments]


def _seats(
    block: Int[Array, " slots"], blocks: int, size: int
) -> tuple[Int[Array, " slots"], Int[Array, "tiles size"]]:
    """Seats queries in tiles that each serve one block. Gives each one's seat, and who has each seat, or else 0."""
    counts = jnp.bincount(block, length=blocks)
    gaps = -counts % size
    seat = jnp.argsort(jnp.argsort(block)) + (jnp.cumsum(gaps) - gaps)[block]
    tiles = min(len(block), (len(block) + blocks * (size - 1)) // size)
    return seat, jnp.zeros(tiles * size, int).at[seat].set(np.arange(len(block))).reshape(tiles, size)


def _attend_from_queries(
    query: _Heads, key: _Heads, value: _Heads, bands: _Bands, order: Order, slopes: Float[Array, " heads"], window: int
) -> _Heads:
    """Queries whose last moments lie in one block share its keys and those of the block before. Each adds its own."""
    block = (jnp.asarray(order.stop) - 1).clip(0) // window
    blocks = len(bands.hours)
    seat, sitter = _seats(block, blocks, max(1, min(window // _TILES_A_WINDOW, len(block) // blocks)))
    tile_block = block[sitter[:, 0]]
    keys, values, key_hours = (x[tile_block] for x in bands)
    first, stop, hours = (jnp.asarray(column)[sitter][:, :, None] for column in order)
    key_number = window * tile_block[:, None, None] + np.arange(-window, window)[None, None]
    seen = (key_number >= jnp.maximum(first, stop - window)) & (key_number < stop)

    def then_own(of_moments: Array, own: Any) -> Array:
        return jnp.concatenate([of_moments, jnp.broadcast_to(own, (*of_moments.shape[:-1], 1))], axis=-1)

    own_scores = (query * key).sum(axis=-1)[sitter].swapaxes(1, 2)[..., None]
    scores = then_own(jnp.einsum("tqhd,thdk->thqk", query[sitter], keys), own_scores)
    odds = _odds(scores, slopes, then_own(hours - key_hours[:, None], 0), then_own(seen, True))
    weights = (odds / odds.sum(axis=-1, keepdims=True)).astype(value.dtype)
    attended = jnp.einsum("thqk,thkd->tqhd", weights[..., :-1], values).reshape(-1, *query.shape[1:])
    return attended[seat] + weights[..., -1].swapaxes(1, 2).reshape(len(attended), -1, 1)[seat] * value


def _dense_weights(
    query: _Heads, key: _Heads, order: Order, slopes: Float[Array, " heads"], window: int
) -> Float[Array, "heads places places"]:
    """Computes eq. 4's softmax over all places, to be looked at."""
    number = np.arange(len(query))
    first, stop, hours = (column[:, None] for column in order)
    seen = ((number >= jnp.maximum(first, stop - window)) & (number < stop)) | (number == number[:, None])
    odds = _odds(jnp.einsum("qhd,khd->hqk", query, key), slopes, hours - order.hours[None], seen)
    return odds / odds.sum(axis=-1, keepdims=True)


def _initial_slopes(key: Any, shape: tuple[int]) -> Array:
    """Gives each head its own reach, from one that ignores time to one that looks mostly at the latest moments."""
    return jnp.linspace(0, 1.5, shape[0]) / _SLOPE_SPEEDUP


class CausalAttention(nn.Module):
    """Eqs. 4-7 over the last `window` moments, with a bias that falls with the log of the hours since each.

    To read the attention weights, pass `mutable="attention"` to `apply`. Their mean over the heads is then stored as
    `weights`, [places, places].
    """

    heads: int
    window: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[AnyArray, "places width"], order: Order, moments: int) -> Float[Array, "places width"]:
        """Attends from each place to itself and to the moments that it follows."""
        places, width = x.shape
        projected = nn.Dense(3 * width, use_bias=False, dtype=self.dtype, name="query_key_value")(x)
        query, key, value = (part.reshape(places, self.heads, -1) for part in jnp.split(projected, 3, axis=1))
        query *= (width // self.heads) ** -0.5
        slopes = _SLOPE_SPEEDUP * self.param("slopes", _initial_slopes, (self.heads,))

        moment_order = Order(*(column[:moments] for column in order))
        bands = _Bands.of(key[:moments], value[:moments], moment_order.hours, self.window)
        from_moments = _attend_from_moments(query[:moments], bands, moment_order, slopes, self.window)
        query_order = Order(*(column[moments:] for column in order))
        of_queries = (query[moments:], key[moments:], value[moments:])
        from_queries = _attend_from_queries(*of_queries, bands, query_order, slopes, self.window)
        if self.is_mutable_collection("attention") and not self.is_initializing():
            self.sow("attention", "weights", _dense_weights(query, key, order, slopes, self.window).mean(axis=0))
        attended = jnp.concatenate([from_moments, from_queries]).reshape(places, width)
        return nn.Dense(width, use_bias=False, dtype=self.dtype, name="out")(attended)


class CausalLayer(nn.Module):
    """Eqs. 7-10, with each normalisation before its sublayer."""

    heads: int
    window: int
    feedforward: int
    """The width of the feed-forward layer, as a multiple of the states'."""
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[AnyArray, "places width"], order: Order, moments: int) -> Float[Array, "places width"]:
        width = x.shape[1]
        attention = CausalAttention(self.heads, self.window, self.dtype, name="attention")
        attended = x + attention(nn.RMSNorm(name="attention_norm")(x), order, moments)
        normalised = nn.RMSNorm(name="feedforward_norm")(attended)
        hidden = nn.relu(nn.Dense(self.feedforward * width, dtype=self.dtype, name="up")(normalised))
        return attended + nn.Dense(width, dtype=self.dtype, name="down")(hidden)


def running_sum(x: Float[Array, "places width"], order: Order, moments: int) -> Float[Array, "places width"]:
    """Adds up each place and all of the moments that it follows."""
    earlier = jnp.asarray(order.stop - order.first)
    total = running(jnp.add, x[:moments], earlier[:moments])
    latest = (order.stop[moments:] - 1).clip(0)
    return jnp.concatenate([total, x[moments:] + jnp.where(earlier[moments:, None] > 0, total[latest], 0)])


def running_max_and_mean(
    x: Float[Array, "places width"], order: Order, moments: int
) -> tuple[Float[Array, "places width"], Float[Array, "places width"]]:
    """Computes eqs. 11 and 12 at every place, over itself and all of the moments that it follows.

    Examples:
        One patient has two moments, and a query that follows only the first.

        >>> order = Order(first=np.zeros(3, int), stop=np.array([0, 1, 1]), hours=np.zeros(3))
        >>> peak, mean = running_max_and_mean(jnp.array([[4.0], [8.0], [2.0]]), order, moments=2)
        >>> peak.ravel().tolist(), mean.ravel().tolist()
        ([4.0, 8.0, 4.0], [4.0, 6.0, 3.0])
    """
    earlier = jnp.asarray(order.stop - order.first)
    peak = running(lambda own, before: jnp.where(own >= before, own, before), x[:moments], earlier[:moments])
    latest = (order.stop[moments:] - 1).clip(0)
    query_peak = jnp.where(earlier[moments:, None] > 0, jnp.maximum(x[moments:], peak[latest]), x[moments:])
    return jnp.concatenate([peak, query_peak]), running_sum(x, order, moments) / (earlier[:, None] + 1)
