"""The layers that the baselines are built from, and their initial weights."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import Array, Float

Weights = dict[str, Any]
"""A tree of arrays. Gradients are clipped by a sum in the order of the keys, so a key's name can affect rounding."""

RECURRENT_INIT = nn.initializers.normal(1.0)
"""The `recurrent_kernel_init` of every recurrent cell. `recurrent_weights` makes its draws orthogonal."""

_NORM_EPSILON = 1e-12


def dense_weights(rng: np.random.Generator, inputs: int, outputs: int) -> Weights:
    """Draws the initial weights of a dense layer."""
    return {
        "w": rng.standard_normal((inputs, outputs), np.float32) * inputs**-0.5,
        "b": np.zeros(outputs, np.float32),
    }


def dense(weights: Weights, inputs: Float[Any, "*batch inputs"]) -> Float[Any, "*batch outputs"]:
    """Applies a dense layer."""
    return inputs @ weights["w"] + weights["b"]


def _orthogonal_if_recurrent(path: tuple[Any, ...], values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Makes a hidden-to-hidden kernel orthogonal. Flax gives those layers names that start with h."""
    if path[-1] != "kernel" or not path[-2].startswith("h"):
        return values
    orthogonal, triangular = np.linalg.qr(values)
    signs = np.sign(np.diagonal(triangular, axis1=-2, axis2=-1))
    return orthogonal * signs[..., None, :]


def recurrent_weights(network: nn.Module, seed: int, *inputs: Any) -> Any:
    """Draws the initial weights of a recurrent network, with orthogonal recurrent kernels.

    NumPy makes them orthogonal, because on a CPU two of JAX's batched QR factorisations at once can deadlock its
    threads.
    """
    variables = jax.jit(network.init)(jax.random.key(seed), *inputs)
    return traverse_util.path_aware_map(_orthogonal_if_recurrent, jax.device_get(variables))


def small_uniform_vectors(rng: np.random.Generator, count: int, width: int) -> Float[np.ndarray, "count width"]:
    """Draws the vectors that GloVe and word2vec start from."""
    return (rng.random((count, width), np.float32) - 0.5) / width**0.5


def unit_rows(vectors: Float[Any, "*batch width"]) -> Float[Any, "*batch width"]:
    """Scales vectors to length 1. A zero vector stays zero."""
    squared_lengths = (vectors * vectors).sum(axis=-1, keepdims=True)
    return vectors / (squared_lengths + _NORM_EPSILON) ** 0.5


def next_visit_loss(logits: Float[Array, "visits codes"], next_codes: Float[Array, "visits codes"]) -> Float[Array, ""]:
    """Scores a forecast against a target that is spread evenly over the next visit's codes."""
    targets = next_codes / next_codes.sum(-1, keepdims=True)
    return optax.softmax_cross_entropy(logits, targets).mean()
