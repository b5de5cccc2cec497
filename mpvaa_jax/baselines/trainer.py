"""The one small trainer of the baselines: Adam, keeping the weights that are best on validation patients."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import Array, Float

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.errors import TrainingError

BATCH = 128
RECURRENT = nn.initializers.normal(1.0)
Weights = dict[str, Any]
Sample = Callable[[np.random.Generator, str], Any]
"""Draws a batch from the patients of one part."""
_CHECKS = 10
_VALIDATION_BATCHES = 8
_MOST_PAIRS = 32_768


def pairs_a_step(examples: int, fewest: int) -> int:
    """A hundredth of the examples, so that a large cohort's are gone over as often as a small one's."""
    return int(np.clip(examples // 100, fewest, _MOST_PAIRS))


def dense_weights(rng: np.random.Generator, inputs: int, outputs: int) -> Weights:
    return {
        "w": rng.standard_normal((inputs, outputs), np.float32) * inputs**-0.5,
        "b": np.zeros(outputs, np.float32),
    }


def recurrent_weights(network: nn.Module, seed: int, *inputs: Any) -> Any:
    """Initial weights for cells made with `recurrent_kernel_init=RECURRENT`, whose kernels become orthogonal.

    NumPy does that, because on a CPU two of JAX's batched QR factorisations at once can deadlock its threads.
    """

    def orthogonal(path: tuple[Any, ...], values: np.ndarray) -> np.ndarray:
        if path[-1] != "kernel" or not path[-2].startswith("h"):
            return values
        q, r = np.linalg.qr(values)
        return q * np.sign(np.diagonal(r, axis1=-2, axis2=-1))[..., None, :]

    return traverse_util.path_aware_map(
        orthogonal, jax.device_get(jax.jit(network.init)(jax.random.key(seed), *inputs))
    )


def dense(weights: Weights, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
    return x @ weights["w"] + weights["b"]


def unit_rows(x: Any) -> Any:
    return x / ((x * x).sum(axis=-1, keepdims=True) + 1e-12) ** 0.5


def fit(
    study: Study,
    loss: Callable[[Weights, Any], Float[Array, ""]],
    weights: Weights,
    sample: Sample,
    rate: float = 0.003,
) -> Weights:
    steps, rng = study.config.eval.baseline_steps, np.random.default_rng(study.config.seed)
    optimizer = optax.chain(optax.clip_by_global_norm(5.0), optax.adam(optax.cosine_decay_schedule(rate, steps, 0.05)))

    @jax.jit
    def step(weights: Weights, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, batch), state)
        return optax.apply_updates(weights, updates), state

    state, score, best, lowest = optimizer.init(weights), jax.jit(loss), weights, np.inf
    for done in range(1, steps + 1):
        weights, state = step(weights, state, sample(rng, "train"))
        if done % max(1, steps // _CHECKS) == 0 or done == steps:
            same = np.random.default_rng(0)
            value = sum(float(score(weights, sample(same, "validation"))) for _ in range(_VALIDATION_BATCHES))
            best, lowest = (weights, value) if value < lowest else (best, lowest)
    if not np.isfinite(lowest):
        raise TrainingError("its loss is not finite")
    return jax.device_get(best)
