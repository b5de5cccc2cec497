"""The one small trainer of the baselines: Adam, keeping the weights that are best on validation patients."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from mpvaa_jax.baselines.layers import Weights
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.errors import TrainingError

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
