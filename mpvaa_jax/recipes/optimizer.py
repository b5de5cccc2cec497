"""The optimizer that the `train.*` settings describe, for any recipe."""

from typing import Any

import jax
import optax

from mpvaa_jax.config import TrainConfig

_FINAL_RATE_SHARE = 0.02
"""The share of the learning rate that a cosine schedule ends at."""


def _schedule(config: TrainConfig, steps: int) -> optax.Schedule:
    rate = config.learning_rate
    warmup_steps = min(config.warmup_steps, steps // 5)
    if config.schedule == "cosine":
        schedule = optax.cosine_decay_schedule(rate, steps - warmup_steps, alpha=_FINAL_RATE_SHARE)
    else:
        schedule = optax.constant_schedule(rate)
    if not warmup_steps:
        return schedule
    warmup = optax.linear_schedule(rate / warmup_steps, rate, warmup_steps)
    return optax.join_schedules([warmup, schedule], [warmup_steps])


def _is_matrix(params: Any) -> Any:
    return jax.tree.map(lambda weights: weights.ndim > 1, params)


def build_optimizer(config: TrainConfig, steps: int) -> optax.GradientTransformation:
    """Makes AdamW, with clipping and with weight decay on matrices alone. Its structure is part of a checkpoint."""
    clipping = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    adam = optax.adamw(_schedule(config, steps), weight_decay=config.weight_decay, mask=_is_matrix)
    return optax.chain(clipping, adam)
