"""Multi-head scaled dot-product attention (eqs. 4-6) over sequences packed end to end."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.config import Kernel
from mpvaa_jax.model.blocked import MASKED_SCORE, Pattern, blocked_attention
from mpvaa_jax.model.fused import cudnn_attention, splash_attention, why_not_fused
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.platforms import target_platform

_DENSE_TOKENS = 128
"""Up to this many tokens, the `auto` kernel always computes the whole score matrix."""
_WiderHeads = Float[Array, "tokens heads depth+1"]


@dataclass(frozen=True)
class Compute:
    """How a layer computes. None of this changes its parameters, or its result beyond rounding.

    Attributes:
        dtype: The type of the activations. Parameters are always float32.
        kernel: `dense` computes the whole score matrix, `blocked` only the blocks of it that are not masked,
            and `fused` calls cuDNN or splash attention. `auto` chooses by the device and the length.
        block: How many tokens a block of the `blocked` kernel has.
        remat: Whether the backward pass computes each layer again, which saves memory.
    """

    dtype: Any = jnp.float32
    kernel: Kernel = "auto"
    block: int = 64
    remat: bool = False


def bounds(segment: Int[AnyArray, " tokens"]) -> Pattern:
    """Finds where each token's sequence starts and ends. A sequence is a run of equal segment ids.

    Examples:
        >>> first, last = bounds(np.array([0, 0, 0, 1, 1]))
        >>> first.tolist(), last.tolist()
        ([0, 0, 0, 3, 3], [2, 2, 2, 4, 4])
    """
    tokens = len(segment)
    place = jnp.arange(tokens)
    is_first = jnp.not_equal(segment, jnp.roll(segment, 1)).at[0].set(True)
    first = jax.lax.cummax(jnp.where(is_first, place, 0))
    is_last = jnp.roll(is_first, -1)
    last = jax.lax.cummin(jnp.where(is_last, place, tokens), reverse=True)
    return Pattern(first, last)


def _pattern(segment: Int[AnyArray, " tokens"], causal: bool, window: int) -> Pattern:
    """Gives the range of keys that each query sees."""
    place = jnp.arange(len(segment))
    first, last = bounds(segment)
    # Padding sees only itself, which keeps its blocks cheap.
    is_padding = segment < 0
    first = jnp.where(is_padding, place, first)
    last = jnp.where(is_padding, place, last)
    if window:
        first = jnp.maximum(first, place - window)
        last = jnp.minimum(last, place + window)
    return Pattern(first, place if causal else last)


def _with_log_counts(
    query: Float[AnyArray, "tokens heads depth"],
    key: Float[AnyArray, "tokens heads depth"],
    value: Float[AnyArray, "tokens heads depth"],
    counts: Float[AnyArray, " tokens"],
) -> tuple[_WiderHeads, _WiderHeads, _WiderHeads]:
    """Appends a feature that adds the log of its key's count to each score, so that no kernel needs a bias."""
    tokens, heads, depth = query.shape

    def with_feature(vectors: AnyArray, feature: Array | float) -> Array:
        column = jnp.broadcast_to(feature, (tokens, heads, 1)).astype(vectors.dtype)
        return jnp.concatenate([vectors, column], axis=-1)

    log_counts = jnp.log(counts.clip(1))[:, None, None]
    # Eq. 4 will now divide by the root of depth + 1. The query's two factors make up for that.
    rescaled_query = query * (1 + 1 / depth) ** 0.5
    return with_feature(rescaled_query, (depth + 1) ** 0.5), with_feature(key, log_counts), with_feature(value, 0)


def _automatic_kernel(tokens: int, window: int, dtype: Any, depth: int) -> Kernel:
    """Keeps `blocked`, whose loops depend on the data, off a TPU."""
    platform = target_platform()
    if tokens > _DENSE_TOKENS and (platform == "cpu" or (window and platform == "gpu")):
        return "blocked"
    return "dense" if why_not_fused(dtype, depth) else "fused"


def attend(
    query: Float[AnyArray, "tokens heads depth"],
    key: Float[AnyArray, "tokens heads depth"],
    value: Float[AnyArray, "tokens heads depth"],
    segment: Int[AnyArray, " tokens"],
    *,
    causal: bool = False,
    window: int = 0,
    compute: Compute = Compute(),
    counts: Float[AnyArray, " tokens"] | None = None,
) -> Float[Array, "tokens heads depth"]:
    """Computes eq. 4, softmax(Q Kᵀ / √depth) V, for each head, within each sequence.

    Args:
        query: Q, [tokens, heads, depth].
        key: K, [tokens, heads, depth].
        value: V, [tokens, heads, depth].
        segment: Each token's sequence, [tokens]. A token sees only its own run of equal ids. An id of -1 is
            padding, which sees only itself.
        causal: Whether a token sees no later token.
        window: How many places a token sees on each side, or 0 for no limit.
        compute: The kernel and its block size.
        counts: If given, each token is attended to as this many copies of it would be, [tokens].

    Returns:
        Each token's weighted mean of the values that it sees, [tokens, heads, depth].

    Examples:
        With equal scores, each token gets the mean value of its sequence.

        >>> zeros = np.zeros((3, 1, 1), np.float32)
        >>> value = np.array([1, 3, 7], np.float32).reshape(3, 1, 1)
        >>> attend(zeros, zeros, value, segment=np.array([0, 0, 1])).ravel().tolist()
        [2.0, 2.0, 7.0]
    """
    if counts is not None:
        wider = _with_log_counts(query, key, value, counts)
        attended = attend(*wider, segment, causal=causal, window=window, compute=compute)
        return attended[..., : value.shape[-1]]
    pattern = _pattern(segment, causal, window)
    kernel = compute.kernel
    if kernel == "auto":
        kernel = _automatic_kernel(len(segment), window, query.dtype, query.shape[-1])
    if kernel == "blocked":
        return blocked_attention(query, key, value, pattern, compute.block)
    if kernel == "dense":
        mask = pattern.sees(jnp.arange(len(segment)))[None, None]
        return jax.nn.dot_product_attention(query[None], key[None], value[None], mask=mask, implementation="xla")[0]
    if target_platform() == "tpu":
        sequence = _pattern(segment, causal=False, window=0).first
        return splash_attention(query, key, value, sequence, causal=causal, window=window)
    return cudnn_attention(query, key, value, pattern)


class MultiHeadAttention(nn.Module):
    """Eqs. 5-7: projects the tokens for each head, attends, and projects the joined heads back.

    To read the attention weights, pass `mutable="attention"` to `apply`. Their mean over the heads is then
    stored as `weights`, [tokens, tokens].

    Attributes:
        heads: How many heads share the width.
        causal: Whether a token sees no later token.
        window: How many places a token sees on each side, or 0 for no limit.
        compute: The type of the activations, and the kernel.

    Examples:
        >>> x = np.ones((5, 8), np.float32)
        >>> segment = np.array([0, 0, 0, 1, 1])
        >>> attention = MultiHeadAttention(heads=2)
        >>> variables = attention.init(jax.random.key(0), x, segment)
        >>> attended, sown = attention.apply(variables, x, segment, mutable="attention")
        >>> attended.shape
        (5, 8)
        >>> (weights,) = sown["attention"]["weights"]
        >>> weights[-1].tolist()
        [0.0, 0.0, 0.0, 0.5, 0.5]
    """

    heads: int
    causal: bool = False
    window: int = 0
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self,
        x: Float[AnyArray, "tokens width"],
        segment: Int[AnyArray, " tokens"] | None = None,
        memory: Float[AnyArray, "tokens *memories width"] | None = None,
        counts: Float[AnyArray, " tokens"] | None = None,
    ) -> Float[Array, "tokens width"]:
        """Attends from each token to the tokens of its sequence, or to a memory.

        Args:
            x: What the queries are made from, [tokens, width].
            segment: Each token's sequence, or -1 for padding, [tokens]. By default there is one sequence.
            memory: What the keys and the values are made from, [tokens, width]. By default it is `x`. If it is
                [tokens, memories, width], each token attends to its own memories alone, and nothing is masked.
            counts: If given, each token is attended to as this many copies of it would be, [tokens].

        Returns:
            The attended vectors, [tokens, width].

        Raises:
            ValueError: If the width is not a multiple of the number of heads.
        """
        tokens, width = x.shape
        if width % self.heads:
            raise ValueError(f"The width ({width}) must be a multiple of the number of heads ({self.heads}).")
        if segment is None:
            segment = jnp.zeros(tokens, int)
        if memory is None:
            memory = x

        def project(name: str, source: AnyArray) -> Array:
            return nn.Dense(width, use_bias=False, dtype=self.compute.dtype, name=name)(source)

        def split_heads(vectors: Array) -> Array:
            return vectors.reshape(*vectors.shape[:-1], self.heads, -1)

        # Eq. 6.
        query = split_heads(project("query", x))
        key = split_heads(project("key", memory))
        value = split_heads(project("value", memory))
        if memory.ndim == 3:
            attended = jax.nn.dot_product_attention(query[:, None], key, value)
        else:
            attended = attend(
                query, key, value, segment, causal=self.causal, window=self.window, compute=self.compute, counts=counts
            )
            if self.is_mutable_collection("attention") and not self.is_initializing():
                self.sow("attention", "weights", self._mean_weights(query, key, segment, counts))
        # Eq. 5.
        return project("out", attended.reshape(tokens, width))

    def _mean_weights(
        self,
        query: Float[Array, "tokens heads depth"],
        key: Float[Array, "tokens heads depth"],
        segment: Int[AnyArray, " tokens"],
        counts: Float[AnyArray, " tokens"] | None,
    ) -> Float[Array, "tokens tokens"]:
        """Computes eq. 4's softmax again, since no kernel gives it back, and takes its mean over the heads."""
        tokens, _, depth = query.shape
        scores = jnp.einsum("qhd,khd->hqk", query, key) * depth**-0.5
        if counts is not None:
            scores += jnp.log(counts.clip(1))[None, None]
        sees = _pattern(segment, self.causal, self.window).sees(jnp.arange(tokens))
        weights = jax.nn.softmax(jnp.where(sees[None], scores, MASKED_SCORE))
        return weights.mean(axis=0)
