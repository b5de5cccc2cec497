"""The baselines' layers, and their trainer: Adam, keeping the weights that are best on validation patients."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import Array, Float

from mpvaa_jax.errors import TrainingError
from mpvaa_jax.tasks.study import Study

Weights = dict[str, Any]
"""A tree of arrays. Gradients are clipped by a sum in the order of the keys, so a key's name can affect rounding."""

RECURRENT_INIT = nn.initializers.normal(1.0)
"""The `recurrent_kernel_init` of every recurrent cell. `recurrent_weights` makes its draws orthogonal."""

_NORM_EPSILON = 1e-12

BATCH_SIZE = 128
"""How many visits or codes a step takes, unless a method has a reason to differ."""

Loss = Callable[[Weights, Any], Float[Array, ""]]
"""Scores some weights on a batch. It must be pure, since it is compiled."""
Sample = Callable[[np.random.Generator, str], Any]
"""Draws a batch from the patients of one part, "train" or "validation"."""

_MAX_GRADIENT_NORM = 5.0
_FINAL_RATE_SHARE = 0.05
"""The learning rate decays along a cosine to this share of its first value."""
_VALIDATIONS = 10
"""About how many times the weights are validated in one training."""
_VALIDATION_BATCHES = 8
_STEPS_PER_PASS = 100
_MOST_PAIRS = 32_768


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


def pairs_per_step(examples: int, fewest: int) -> int:
    """Sizes a batch of code pairs, so that a large cohort's examples are gone over as often as a small one's.

    Examples:
        >>> [pairs_per_step(examples, fewest=512) for examples in (10**3, 10**6, 10**9)]
        [512, 10000, 32768]
    """
    return int(np.clip(examples // _STEPS_PER_PASS, fewest, _MOST_PAIRS))


def _validation_loss(loss: Loss, weights: Weights, sample: Sample) -> float:
    """Sums the loss over validation batches, which are the same at every call."""
    rng = np.random.default_rng(0)
    return sum(float(loss(weights, sample(rng, "validation"))) for _ in range(_VALIDATION_BATCHES))


def fit(study: Study, loss: Loss, weights: Weights, sample: Sample, learning_rate: float = 0.003) -> Weights:
    """Trains some weights for `eval.baseline_steps` steps."""
    steps = study.config.eval.baseline_steps
    validate_every = max(1, steps // _VALIDATIONS)
    rng = np.random.default_rng(study.config.seed)
    schedule = optax.cosine_decay_schedule(learning_rate, steps, _FINAL_RATE_SHARE)
    optimizer = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(schedule))
    compiled_loss = jax.jit(loss)

    @jax.jit
    def step(weights: Weights, state: Any, batch: Any) -> tuple[Any, Any]:
        gradients = jax.grad(loss)(weights, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    best_weights = weights
    lowest_loss = np.inf
    for steps_done in range(1, steps + 1):
        weights, state = step(weights, state, sample(rng, "train"))
        if steps_done % validate_every == 0 or steps_done == steps:
            validation_loss = _validation_loss(compiled_loss, weights, sample)
            if validation_loss < lowest_loss:
                best_weights = weights
                lowest_loss = validation_loss
    if not np.isfinite(lowest_loss):
        raise TrainingError("its loss is not finite")
    return jax.device_get(best_weights)
