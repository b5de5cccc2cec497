"""Turns the state, the risks and the sketch into the patient vector. Its weights are fitted, never trained.

The state and the risks go to their leading principal directions, and the sketch lies beside them. Both are then turned
by a random rotation. That changes no distance and no ridge probe, and gives every column about the same spread, so
that standardising the columns does not blow up the weak directions.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.config import Config
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.rows import TimelineBatch

_LEARNED_SHARE = 0.25
"""The share of the vector's width that the state and the risks get, beside a sketch."""
_WEAKEST_DIRECTION = 1e-4
"""A direction whose spread is under this share of the largest is left out."""
_SHORTER_HORIZON_WEIGHT = 0.4
"""The spread of each other horizon, against that of the longest, which says the most about a patient."""
_HORIZON_POWER = -0.5
_NEXT_VISIT_POWER = 1.0
"""A risk is multiplied by this power of its own spread. Within a horizon that brings out the rare events, which mark
the sickest patients. For the next visit it brings out the common conditions, which are what recurs."""
_LEAST_DEVIATION = 0.003
LEAST_VARIANCE = 1e-6


def learned_width(config: Config) -> int:
    """Counts the directions that the state and the risks get."""
    if not config.timeline.summaries_scale:
        return config.model.width
    return max(1, int(_LEARNED_SHARE * config.model.width))


def root_risks(
    network: TimelineNetwork, fused: Float[Array, "slots hidden"], batch: TimelineBatch
) -> Float[Array, "slots horizons common"]:
    """Gives the square roots of the risks that go into the vector, which evens out how much they vary."""
    target = network.targets.in_vector
    if not network.bin_hours:
        return jnp.zeros((len(fused), 0, len(target)))
    return jnp.sqrt(1e-12 - jnp.expm1(-network.hazards_within(fused, batch, target, network.horizon_hours)))


def principal_directions(rows: Any, width: int, seed: int) -> Float[np.ndarray, "columns width"]:
    """Finds the leading singular directions of a dense or sparse matrix. Any that it lacks are zeros."""
    from sklearn.utils.extmath import randomized_svd

    directions = np.zeros((rows.shape[1], width), np.float32)
    _, spreads, found = randomized_svd(rows, min(width, *rows.shape), n_iter=2, random_state=seed)
    found = found[spreads > _WEAKEST_DIRECTION * spreads[0]]
    directions[:, : len(found)] = found.T
    return directions


def _to_spread(
    block: Float[np.ndarray, "samples columns"], factors: Float[np.ndarray, " columns"], spread: float
) -> Float[np.ndarray, " columns"]:
    """Rescales the columns' factors so that the root of their total variance is `spread`."""
    variance = block.var(axis=0) @ factors**2
    return (factors * spread / np.sqrt(variance + LEAST_VARIANCE)).astype(np.float32)


def _risk_factors(roots: Float[np.ndarray, "horizons samples common"], spread: float, power: float) -> list[np.ndarray]:
    """Weighs the horizons, and the risks of each."""
    weights = np.where(np.arange(len(roots)) == len(roots) - 1, 1.0, _SHORTER_HORIZON_WEIGHT)
    return [
        _to_spread(block, (block.std(axis=0) + _LEAST_DEVIATION) ** power, spread * share)
        for block, share in zip(roots, weights / np.linalg.norm(weights), strict=True)
    ]


def fit_learned(
    state: Float[np.ndarray, "samples hidden"],
    roots: Float[np.ndarray, "horizons samples common"],
    network: TimelineNetwork,
) -> Params:
    """Fits the map of the state and the risks, and draws the rotation."""
    config = network.config
    blocks = [state, *roots]
    factors = [_to_spread(state, np.ones(state.shape[1]), config.timeline.state_scale)]
    power = _HORIZON_POWER if network.clock.resolution_hours else _NEXT_VISIT_POWER
    factors += _risk_factors(roots, config.timeline.forecast_scale, power)
    means = [block.mean(axis=0) for block in blocks]
    scaled = np.hstack([(block - mean) * factor for block, mean, factor in zip(blocks, means, factors, strict=True)])
    weights = np.concatenate(factors)[:, None] * principal_directions(scaled, learned_width(config), config.seed)

    width = config.model.width
    rotation, _ = np.linalg.qr(np.random.default_rng(config.seed).standard_normal((width, width), np.float32))
    readout = {"rotation": rotation, "state_weights": weights[: state.shape[1]], "state_means": means[0]}
    if len(roots):
        readout["risk_weights"] = weights[state.shape[1] :].reshape(len(roots), roots.shape[2], -1)
        readout["risk_means"] = np.stack(means[1:])
    return readout


def vector_parts(
    readout: Params,
    fused: Float[Array, "views slots hidden"],
    roots: Float[Array, "slots horizons common"],
    sketched: Float[Array, "slots sketched"],
) -> tuple[Float[Array, "slots width"], Float[Array, "views+2 slots width"]]:
    """Gives the patient vectors, and terms that add up to them: each view's, the sketch's and the risks'."""
    by_view = (fused - readout["state_means"][None, None] / len(fused)) @ readout["state_weights"]
    risks = jnp.zeros_like(by_view[0])
    if roots.shape[1]:
        risks = jnp.tensordot(roots - readout["risk_means"][None], readout["risk_weights"])
    rotation, sketch_rotation = jnp.split(readout["rotation"], [by_view.shape[2]])
    summary = sketched @ sketch_rotation
    vector = (by_view.sum(axis=0) + risks) @ rotation + summary
    return vector, jnp.concatenate([by_view @ rotation, summary[None], (risks @ rotation)[None]])
