"""The `forecast` floor: ridge regression from a history's summaries to its future, with no network and no label."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import sparse

from mpvaa_jax.baselines.study import Embedder, Study, Vectors
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.evaluation.probes.components import principal_directions
from mpvaa_jax.evaluation.summaries.futures import futures_of
from mpvaa_jax.evaluation.summaries.histories import Summariser, raw_summaries

_PENALTIES = (1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 3e1, 1e1, 1.0)
_MOST_INPUTS = 4096
_MOST_TRAINING_TIMES = 40_000
_MOST_VALIDATION_TIMES = 8000
_TIMES_AT_ONCE = 2048
_WIDEST = 1024
"""More forecasts than this are projected at random, which keeps the distances between histories."""
_FAINTEST_VARIANCE = 1e-9
"""Forecasts that vary less than this are rounding noise, and are not scaled up."""


def ridge_weights(
    inputs: Vectors, targets: sparse.csr_array, validation_inputs: Vectors, validation_targets: sparse.csr_array
) -> Float[np.ndarray, "inputs targets"]:
    """Fits ridge regression, with the penalty that has the least squared error on validation times.

    Returns the weights, [inputs, targets]. The bias is left out, as a probe has its own.
    """
    mean = inputs.mean(axis=0, dtype=float).astype(np.float32)
    target_mean = targets.mean(axis=0).astype(np.float32)
    basis, energy = principal_directions(inputs)
    products = targets.T @ inputs
    products = products.toarray() if sparse.issparse(products) else products
    along_directions = basis.T @ (products.T - inputs.shape[0] * np.outer(mean, target_mean))

    # The squared error is quadratic in each direction's shrinkage, so no penalty needs predictions of its own.
    components = validation_inputs @ basis - mean @ basis
    covariances = (validation_targets.T @ components).T - np.outer(components.sum(axis=0), target_mean)
    linear = (covariances * along_directions).sum(axis=1, dtype=float)
    quadratic = (components.T @ components).astype(float) * (along_directions @ along_directions.T)
    shrinkages = [1 / (energy + penalty) for penalty in _PENALTIES]
    best = min(shrinkages, key=lambda shrinkage: shrinkage @ quadratic @ shrinkage - 2 * linear @ shrinkage)
    return basis @ (best[:, None] * along_directions)


def _balanced(
    weights: Float[np.ndarray, "inputs targets"], inputs: Vectors, kinds: Shaped[np.ndarray, " targets"]
) -> Float[np.ndarray, "inputs targets"]:
    """Scales each kind's forecasts to a mean variance of 1. Age, which is easy, would otherwise drown the diagnoses."""
    stride = -(-inputs.shape[0] // _MOST_VALIDATION_TIMES)
    variance = (inputs[::stride] @ weights).var(axis=0, dtype=float)
    _, kind = np.unique(kinds, return_inverse=True)
    kind_variance = np.bincount(kind, variance) / np.bincount(kind)
    factor = np.where(kind_variance > _FAINTEST_VARIANCE, kind_variance, 1) ** -0.5
    return (weights * factor[kind]).astype(np.float32)


def _fit_futures(study: Study, columns: Int[np.ndarray, " inputs"]) -> Iterator[np.ndarray]:
    """Gives the weights of each future that some training patient's record holds, each [inputs, targets]."""
    summariser = Summariser.of(study)
    rng = np.random.default_rng(study.config.split.seed)

    def inputs_at(cuts: Cuts) -> Vectors:
        starts = range(0, max(1, len(cuts)), _TIMES_AT_ONCE)
        blocks = [summariser.for_linear(summariser.raw(cuts[at : at + _TIMES_AT_ONCE]))[:, columns] for at in starts]
        return sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)

    for future in futures_of(study):
        training = future.sample(study.training, _MOST_TRAINING_TIMES, rng)
        validation = future.sample(study.parts == "validation", _MOST_VALIDATION_TIMES, rng)
        if len(training):
            inputs = inputs_at(training)
            weights = ridge_weights(inputs, future.targets(training), inputs_at(validation), future.targets(validation))
            yield _balanced(weights, inputs, future.kinds)


def forecast(study: Study) -> Embedder:
    """Fits a ridge to each future of the cohort's clock, at times that are drawn from training patients' records.

    Returns a function from cuts to their forecasts. If no record has a future, there is one column, of zeros.
    """
    summariser = Summariser.of(study)
    columns = summariser.commonest_columns(_MOST_INPUTS)
    weights = np.hstack(list(_fit_futures(study, columns)) or [np.zeros((len(columns), 1), np.float32)])
    if weights.shape[1] > _WIDEST:
        rng = np.random.default_rng(study.config.split.seed)
        weights = weights @ rng.standard_normal((weights.shape[1], _WIDEST), np.float32)
    return lambda cuts: summariser.for_linear(raw_summaries(study, cuts))[:, columns] @ weights
