"""Turns the state, the forecast and the summaries into the patient vector. Its weights are fitted, never trained.

The state and the forecast go to their leading principal directions, and the summaries to theirs. The two results lie
side by side, and are then turned by a random rotation. That changes no distance and no ridge probe, and gives every
column about the same spread, so that standardising the columns does not blow up the weak directions.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse

from mpvaa_jax.config import Config
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.futures import NEXT_VISIT
from mpvaa_jax.recipes.timeline.tallies import Summaries
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.events import KNOTS

_LEARNED_SHARE = 0.25
"""The share of the vector's width that the state and the forecast get, beside a sketch."""
_LATEST_TARGET_WEIGHT = 0.3
"""What a target's being among the latest events counts for in the sketch, against its log(1 + count)."""
_WEAKEST_DIRECTION = 1e-4
"""A direction whose spread is under this share of the largest is left out."""
_OTHER_FUTURE_WEIGHT = 0.4
"""The spread of each other future, against that of the longest horizon, which says the most about a patient."""
_KNOT_WEIGHT = 2.0
_HORIZON_POWER = -0.5
_NEXT_VISIT_POWER = 0.5
"""A forecast's column is multiplied by this power of its own spread. Within a horizon that brings out the rare events,
which mark the sickest patients. For the next visit it brings out the common conditions, which are what recurs."""
_LEAST_DEVIATION = 0.003
_LEAST_VARIANCE = 1e-6


def learned_width(config: Config) -> int:
    """Counts the directions that the state and the forecast get."""
    if not config.timeline.summaries_scale:
        return config.model.width
    return max(1, int(_LEARNED_SHARE * config.model.width))


def readout_shapes(tokens: Tokens, futures: tuple[str, ...], config: Config) -> Params:
    """Works out the shapes of what `fit_learned` and `fit_sketch` give."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float32)

    learned = learned_width(config)
    sketched = config.model.width - learned
    readout = {"state": array(config.model.hidden, learned)}
    readout |= dict.fromkeys(("state_offset", "forecast_offset"), array(learned))
    readout |= {f"forecast_{name}_weights": array(tokens.columns, learned) for name in futures}
    readout |= {f"forecast_{name}_means": array(tokens.columns) for name in futures}
    sketch = {"rotation": array(config.model.width, config.model.width)}
    if sketched:
        sketch |= dict.fromkeys(("ever", "latest"), array(tokens.columns, sketched)) | {"offset": array(sketched)}
        sketch |= dict.fromkeys(("ever_means", "latest_means"), array(tokens.columns))
    return {"readout": readout, "sketch": sketch}


def _principal_directions(rows: Any, width: int, seed: int) -> Float[np.ndarray, "columns width"]:
    """Finds the leading singular directions of a dense or sparse matrix. Any that it lacks are zeros."""
    from sklearn.utils.extmath import randomized_svd

    directions = np.zeros((rows.shape[1], width), np.float32)
    if width:
        _, spreads, found = randomized_svd(rows, min(width, *rows.shape), n_iter=2, random_state=seed)
        found = found[spreads > _WEAKEST_DIRECTION * spreads[0]]
        directions[:, : len(found)] = found.T
    return directions


def _to_spread(
    block: Float[np.ndarray, "samples columns"], factors: Float[np.ndarray, " columns"], spread: float
) -> Float[np.ndarray, " columns"]:
    """Rescales the columns' factors so that the root of their total variance is `spread`."""
    variance = block.var(axis=0) @ factors**2
    return (factors * spread / np.sqrt(variance + _LEAST_VARIANCE)).astype(np.float32)


def _column_weights(tokens: Tokens) -> Float[np.ndarray, " columns"]:
    """Weighs values above presence, and leaves out demographics, whose forecast only repeats what is known."""
    events = tokens.events
    keys = events.targets + KNOTS * events.target_measures
    weights = np.where(np.arange(len(keys)) < tokens.targets, 1.0, _KNOT_WEIGHT)
    return np.where([key.startswith("patient/") for key in keys], 0.0, weights)


def _forecast_factors(
    forecasts: dict[str, Float[np.ndarray, "samples columns"]], tokens: Tokens, spread: float
) -> list[np.ndarray]:
    """Weighs the futures, and the columns of each."""
    main_future = max(forecasts.keys() - {NEXT_VISIT}, default=NEXT_VISIT)
    weights = np.array([1.0 if name == main_future else _OTHER_FUTURE_WEIGHT for name in forecasts])
    spreads = spread * weights / np.linalg.norm(weights)
    factors = []
    for (name, roots), future_spread in zip(forecasts.items(), spreads, strict=True):
        power = _NEXT_VISIT_POWER if name == NEXT_VISIT else _HORIZON_POWER
        column_factors = _column_weights(tokens) * (roots.std(axis=0) + _LEAST_DEVIATION) ** power
        factors.append(_to_spread(roots, column_factors, future_spread))
    return factors


def fit_learned(
    state: Float[np.ndarray, "samples hidden"],
    forecasts: dict[str, Float[np.ndarray, "samples columns"]],
    tokens: Tokens,
    config: Config,
) -> Params:
    """Fits the map of the state and the forecast."""
    blocks = [state, *forecasts.values()]
    factors = [_to_spread(state, np.ones(state.shape[1]), config.timeline.state_scale)]
    factors += _forecast_factors(forecasts, tokens, config.timeline.forecast_scale)
    means = [block.mean(axis=0) for block in blocks]
    scaled = np.hstack([(block - mean) * factor for block, mean, factor in zip(blocks, means, factors, strict=True)])
    directions = _principal_directions(scaled, learned_width(config), config.seed)
    by_block = np.split(directions, np.cumsum([len(mean) for mean in means])[:-1])
    weights = [factor[:, None] * block for factor, block in zip(factors, by_block, strict=True)]
    offsets = np.stack([-mean @ block for mean, block in zip(means, weights, strict=True)])
    readout = {"state": weights[0], "state_offset": offsets[0], "forecast_offset": offsets[1:].sum(axis=0)}
    for name, block, mean in zip(forecasts, weights[1:], means[1:], strict=True):
        readout |= {f"forecast_{name}_weights": block, f"forecast_{name}_means": mean}
    return readout


def fit_sketch(summaries: Iterable[Float[np.ndarray, "_samples both"]], targets: int, config: Config) -> Params:
    """Fits the map of the summaries, and draws the rotation."""
    rows = sparse.vstack([sparse.csr_array(piece) for piece in summaries], format="csr")
    columns = rows.shape[1] // 2
    scales = np.ones(2 * columns, np.float32)
    scales[columns : columns + targets] = _LATEST_TARGET_WEIGHT
    mean = rows.mean(axis=0, dtype=float)
    variance = (rows.power(2).mean(axis=0, dtype=float) - mean**2) @ scales**2
    scales *= config.timeline.summaries_scale / np.sqrt(max(variance, _LEAST_VARIANCE))

    width = config.model.width
    directions = _principal_directions(rows @ sparse.diags_array(scales), width - learned_width(config), config.seed)
    weights = scales[:, None] * directions
    rotation, _ = np.linalg.qr(np.random.default_rng(config.seed).standard_normal((width, width), np.float32))
    sketch = {"rotation": rotation}
    if weights.size:
        sketch |= {
            "ever": weights[:columns],
            "latest": weights[columns:],
            "offset": -(mean @ weights).astype(np.float32),
            "ever_means": mean[:columns].astype(np.float32),
            "latest_means": mean[columns:].astype(np.float32),
        }
    return sketch


def recentre(params: Params) -> Params:
    """Works the offsets out again after some columns were taken away, so that the mean vector stays where it was.

    `params` is all of the network's parameters. Those of format 2 have no means, and stay as they are.
    """
    readout = dict(params["readout"])
    sketch = dict(params["sketch"])
    futures = [name.removesuffix("_means") for name in readout if name.endswith("_means")]
    if futures:
        readout["forecast_offset"] = -sum(readout[f"{name}_means"] @ readout[f"{name}_weights"] for name in futures)
    if "ever_means" in sketch:
        sketch["offset"] = -sum(sketch[f"{name}_means"] @ sketch[name] for name in ("ever", "latest"))
    return params | {"readout": readout, "sketch": sketch}


def vector_parts(
    params: Params,
    fused: Float[Array, "views slots hidden"],
    forecasts: dict[str, Float[Array, "slots columns"]],
    summaries: Summaries,
) -> tuple[Float[Array, "slots width"], Float[Array, "views+2 slots width"]]:
    """Computes the patient vectors.

    Returns the vectors, [slots, width], and terms that add up to them: each view's, the summaries' and the forecast's.
    """
    readout = params["readout"]
    sketch = params["sketch"]
    views, slots, _ = fused.shape
    learned = len(readout["state_offset"])
    by_view = fused @ readout["state"] + readout["state_offset"] / views
    forecast = jnp.zeros((slots, learned)) + readout["forecast_offset"]
    for name, roots in forecasts.items():
        forecast += roots @ readout[f"forecast_{name}_weights"]
    summary = jnp.zeros((slots, len(sketch["rotation"])))
    if "offset" in sketch:
        sketched = summaries.ever @ sketch["ever"] + summaries.latest @ sketch["latest"] + sketch["offset"]
        summary = sketched @ sketch["rotation"][learned:]

    rotation = sketch["rotation"][:learned]
    vector = (by_view.sum(axis=0) + forecast) @ rotation + summary
    return vector, jnp.concatenate([by_view @ rotation, summary[None], (forecast @ rotation)[None]])
