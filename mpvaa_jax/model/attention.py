"""Multi-head scaled dot-product attention (eqs. 4-6) over sequences packed end to end."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.config import Kernel
from mpvaa_jax.model.blocked import HIDDEN, Pattern, blocked_attention

_DENSE_TOKENS = 128


@dataclass(frozen=True)
class Compute:
    """How a layer computes, as against what."""

    dtype: Any = jnp.float32
    kernel: Kernel = "auto"
    block: int = 64
    remat: bool = False


def bounds(segment: Int[Array, " tokens"]) -> Pattern:
    """The first and last token of the run of equal segment ids that each token is in."""
    place = jnp.arange(len(segment))
    starts = (segment != jnp.roll(segment, 1)).at[0].set(True)
    first = jax.lax.cummax(jnp.where(starts, place, 0))
    return Pattern(first, jax.lax.cummin(jnp.where(jnp.roll(starts, -1), place, len(segment)), reverse=True))


def _pattern(segment: Int[Array, " tokens"], causal: bool, window: int) -> Pattern:
    place = jnp.arange(len(segment))
    # Padding sees only itself, which keeps its blocks cheap.
    first, last = (jnp.where(segment < 0, place, bound) for bound in bounds(segment))
    if window:
        first, last = jnp.maximum(first, place - window), jnp.minimum(last, place + window)
    return Pattern(first, place if causal else last)


def _with_log_counts(
    query: Array, key: Array, value: Array, counts: Float[Array, " tokens"]
) -> tuple[Array, Array, Array]:
    """One more feature adds the log of its key's count to each score, so that no kernel needs a bias."""

    def extended(x: Array, feature: Array | float) -> Array:
        return jnp.concatenate([x, jnp.broadcast_to(feature, (*x.shape[:2], 1)).astype(x.dtype)], axis=-1)

    depth, logs = query.shape[-1], jnp.log(counts.clip(1))[:, None, None]
    return extended(query * (1 + 1 / depth) ** 0.5, (depth + 1) ** 0.5), extended(key, logs), extended(value, 0)


def attend(
    query: Float[Array, "tokens heads depth"],
    key: Float[Array, "tokens heads depth"],
    value: Float[Array, "tokens heads depth"],
    segment: Int[Array, " tokens"],
    *,
    causal: bool = False,
    window: int = 0,
    compute: Compute = Compute(),
    counts: Float[Array, " tokens"] | None = None,
) -> Float[Array, "tokens heads depth"]:
    """Eq. 4. A token sees its own run of equal `segment` ids (-1 is padding), within `window` places if set.

    With `counts`, each token is attended to as that many copies of itself would be.
    """
    if counts is not None:
        wider = _with_log_counts(query, key, value, counts)
        return attend(*wider, segment, causal=causal, window=window, compute=compute)[..., : value.shape[-1]]
    pattern, kernel = _pattern(segment, causal, window), compute.kernel
    if kernel == "auto":
        backend = jax.default_backend()
        if len(segment) > _DENSE_TOKENS and (window or backend == "cpu"):
            kernel = "blocked"
        else:
            kernel = "fused" if backend == "gpu" and query.dtype == jnp.bfloat16 else "dense"
    if kernel == "blocked":
        return blocked_attention(query, key, value, pattern, compute.block)
    mask, depth = pattern.sees(jnp.arange(len(segment)))[None, None], query.shape[-1]
    # cuDNN wants a depth that is a multiple of 8, and zeros change no score.
    padding = ((0, 0), (0, 0), (0, -depth % 8 if kernel == "fused" else 0))
    query, key, value = (jnp.pad(x, padding)[None] for x in (query, key, value))
    backend_kernel: Any = "cudnn" if kernel == "fused" else "xla"
    out = jax.nn.dot_product_attention(query, key, value, mask=mask, scale=depth**-0.5, implementation=backend_kernel)
    return out[0, ..., :depth]


class MultiHeadAttention(nn.Module):
    """Eqs. 5-7. Self-attention, or attention over a `memory` that has a vector for each token."""

    heads: int
    causal: bool = False
    window: int = 0
    compute: Compute = Compute()

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "tokens width"],
        segment: Int[Array, " tokens"] | None = None,
        memory: Float[Array, "tokens *slots width"] | None = None,
        counts: Float[Array, " tokens"] | None = None,
    ) -> Float[Array, "tokens width"]:
        """With a `slots` axis in `memory`, each token attends to its own slots alone."""
        tokens, width = x.shape
        if width % self.heads:
            raise ValueError(f"The width ({width}) must be a multiple of the number of heads ({self.heads}).")
        segment = jnp.zeros(tokens, int) if segment is None else segment
        memory = x if memory is None else memory

        def dense(name: str) -> nn.Dense:
            return nn.Dense(width, use_bias=False, dtype=self.compute.dtype, name=name)

        query, key, value = (
            dense(name)(source).reshape(*source.shape[:-1], self.heads, -1)
            for name, source in (("query", x), ("key", memory), ("value", memory))
        )
        if memory.ndim == 3:
            out = jax.nn.dot_product_attention(query[:, None], key, value)
        else:
            out = attend(
                query, key, value, segment, causal=self.causal, window=self.window, compute=self.compute, counts=counts
            )
            if self.is_mutable_collection("attention") and not self.is_initializing():
                scores = jnp.einsum("qhd,khd->hqk", query, key) * query.shape[-1] ** -0.5
                scores += 0 if counts is None else jnp.log(counts.clip(1))[None, None]
                sees = _pattern(segment, self.causal, self.window).sees(jnp.arange(tokens))
                self.sow("attention", "weights", jax.nn.softmax(jnp.where(sees[None], scores, HIDDEN)).mean(axis=0))
        return dense("out")(out.reshape(tokens, width))
