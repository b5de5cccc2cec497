"""Cox regression with a ridge penalty, the probe for the time to an event."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation.censoring import Durations, Events, cox_loss
from mpvaa_jax.evaluation.probes.logistic import LOGISTIC_PENALTIES
from mpvaa_jax.evaluation.probes.scaling import Scaling, scalings
from mpvaa_jax.evaluation.probes.search import Judge, Probe, best_of

_MOST_STEPS = 200


def cox_weights(
    vectors: Vectors, durations: Durations, events: Events, penalty: float, start: Float[np.ndarray, " width"]
) -> Float[np.ndarray, " width"]:
    """Fits Cox regression under one penalty."""

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = cox_loss(durations, events, vectors @ weights)
        return loss + penalty / 2 * weights @ weights, vectors.T @ gradient + penalty * weights

    return minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _MOST_STEPS}).x


def _cox_path(vectors: Vectors, durations: Durations, events: Events, scaling: Scaling) -> Iterator[Probe]:
    scaled = scaling(vectors).astype(float)
    weights = np.zeros(scaled.shape[1])
    for penalty in LOGISTIC_PENALTIES:
        weights = cox_weights(scaled, durations, events, penalty, weights)
        yield scaling.linear(weights, 0.0, f"Cox {penalty:g}")


def cox_probe(vectors: Vectors, durations: Durations, events: Events, judge: Judge) -> Probe:
    """Fits Cox regression, with the scaling and the penalty that validation cases prefer."""
    return best_of((_cox_path(vectors, durations, events, scaling) for scaling in scalings(vectors)), judge)
