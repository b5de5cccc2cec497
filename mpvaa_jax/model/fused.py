"""Eq. 4 by the accelerators' own kernels, which never hold a matrix of scores: cuDNN on a GPU, and splash on a TPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.blocked import Pattern
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.platforms import target_platform

_Heads = Float[AnyArray, "tokens heads depth"]
_CUDNN_DEPTH_STEP = 8
"""cuDNN wants a depth that is a multiple of this."""
_CUDNN_LARGEST_DEPTH = 128
_AMPERE = 8.0
_TPU_LANES = 128
"""Splash wants lengths and depths that are multiples of this."""
_LARGEST_SPLASH_BLOCK = 512


def why_not_fused(dtype: Any, depth: int) -> str:
    """Says why the device's own kernels cannot take such heads, or gives an empty string if they can."""
    platform = target_platform()
    if platform not in ("gpu", "tpu"):
        return "they need a GPU or a TPU"
    if dtype != jnp.bfloat16:
        return "they need runtime.dtype=bfloat16"
    if platform == "tpu":
        return ""
    if depth > _CUDNN_LARGEST_DEPTH:
        return f"cuDNN takes heads of at most {_CUDNN_LARGEST_DEPTH} features, and these have {depth}"
    if _compute_capability() < _AMPERE:
        return "cuDNN needs an NVIDIA GPU of the Ampere generation or later"
    return ""


def _compute_capability() -> float:
    """Gives the GPU's generation, or 0 for one that is not NVIDIA's. Without a GPU, any is assumed."""
    capability = getattr(jax.local_devices()[0], "compute_capability", str(_AMPERE))
    return float(capability) if capability[:1].isdecimal() else 0.0


def _cudnn(query: _Heads, key: _Heads, value: _Heads, pattern: Pattern) -> Float[Array, "tokens heads depth"]:
    tokens, _, depth = query.shape
    # Features that are zero change no score.
    padding = ((0, 0), (0, 0), (0, -depth % _CUDNN_DEPTH_STEP))
    query, key, value = (jnp.pad(vectors, padding) for vectors in (query, key, value))
    mask = pattern.sees(jnp.arange(tokens))[None, None]
    attended = jax.nn.dot_product_attention(
        query[None], key[None], value[None], mask=mask, scale=depth**-0.5, implementation="cudnn"
    )
    return attended[0, ..., :depth]


@jax.custom_vjp
def cudnn_attention(query: _Heads, key: _Heads, value: _Heads, pattern: Pattern) -> Float[Array, "tokens heads depth"]:
    """Computes eq. 4 with cuDNN. Under `vmap` it goes row by row, since JAX's own rule for that garbles the mask."""
    return jax.custom_batching.sequential_vmap(_cudnn)(query, key, value, pattern)


def _cudnn_forward(*inputs: Any) -> tuple[Array, Any]:
    return cudnn_attention(*inputs), inputs


@jax.custom_batching.sequential_vmap
def _cudnn_gradients(inputs: Any, d_attended: Array) -> Any:
    *vectors, pattern = inputs
    _, backward = jax.vjp(functools.partial(_cudnn, pattern=pattern), *vectors)
    return backward(d_attended)


cudnn_attention.defvjp(_cudnn_forward, lambda inputs, d_attended: (*_cudnn_gradients(inputs, d_attended), None))


def splash_attention(
    query: _Heads,
    key: _Heads,
    value: _Heads,
    sequence: Int[Array, " tokens"],
    *,
    causal: bool,
    window: int,
    interpret: bool = False,
) -> Float[Array, "tokens heads depth"]:
    """Computes eq. 4 with Pallas's splash attention, among tokens of one `sequence` number, which is below `tokens`."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    tokens, heads, depth = query.shape
    length = tokens + -tokens % _TPU_LANES
    reach = (window or None, 0 if causal else window or None)
    mask = (
        splash.LocalMask((length, length), reach, offset=0) if causal or window else splash.FullMask((length, length))
    )
    block = next(size for size in (_LARGEST_SPLASH_BLOCK, 2 * _TPU_LANES, _TPU_LANES) if length % size == 0)
    sizes = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv")
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**dict.fromkeys(sizes, block), use_fused_bwd_kernel=True),  # type: ignore[arg-type]
        interpret=interpret,
    )

    def by_head(vectors: AnyArray) -> Array:
        return jnp.pad(vectors, ((0, length - tokens), (0, 0), (0, -depth % _TPU_LANES))).swapaxes(0, 1)

    ids = jnp.concatenate([sequence, jnp.arange(tokens, length)])
    attended: Any = kernel(by_head(query * depth**-0.5), by_head(key), by_head(value), splash.SegmentIds(ids, ids))
    return attended.swapaxes(0, 1)[:tokens, :, :depth]
