"""The linear probes: logistic regression for classes, ridge for amounts, and Cox regression for times to an event."""

import warnings
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Shaped
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from mpvaa_jax.tasks.censoring import Durations, Observed, cox_loss
from mpvaa_jax.tasks.probes.search import Judge, Probe, Scaling, Vectors, best_of, scalings

LOGISTIC_PENALTIES = (1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 1e1, 1.0, 0.1, 0.01)
"""The penalty on the sum of losses, for vectors scaled to a mean variance of 1."""

_RIDGE_PENALTIES = (1e6, 3e5, *LOGISTIC_PENALTIES)

_MOST_COX_STEPS = 200


def _penalised(model: LogisticRegression, penalty: float) -> LogisticRegression:
    """Sets the penalty, which scikit-learn takes as `alpha` from 1.10, and before that as its inverse `C`."""
    if hasattr(model, "alpha"):
        return model.set_params(alpha=penalty)
    return model.set_params(C=1 / penalty)


def _logistic_path(vectors: Vectors, labels: Shaped[np.ndarray, " cases"], scaling: Scaling) -> Iterator[Probe]:
    """Fits under each penalty in turn, starting from the weights of the one before."""
    scaled = scaling(vectors)
    model = LogisticRegression(warm_start=True, max_iter=200)
    for penalty in LOGISTIC_PENALTIES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            _penalised(model, penalty).fit(scaled, labels)
        weights = model.coef_.T.astype(np.float32)
        bias = model.intercept_.astype(np.float32)
        if len(bias) == 1:
            weights = weights[:, 0]
            bias = float(bias[0])
        yield scaling.linear(weights, bias, f"logistic regression with a penalty of {penalty:g}")


def logistic_probe(vectors: Vectors, labels: Shaped[np.ndarray, " cases"], judge: Judge) -> Probe:
    """Fits logistic regression, with the scaling and the penalty that validation cases prefer."""
    paths = (_logistic_path(vectors, labels, scaling) for scaling in scalings(vectors))
    return best_of(paths, judge)


def _ridge_path(vectors: Vectors, amounts: Float[np.ndarray, " cases"], scaling: Scaling) -> Iterator[Probe]:
    scaled = scaling(vectors).astype(float)
    for penalty in _RIDGE_PENALTIES:
        model = Ridge(penalty, solver="lsqr").fit(scaled, amounts)
        yield scaling.linear(model.coef_, float(model.intercept_), f"ridge regression with a penalty of {penalty:g}")


def ridge_probe(vectors: Vectors, amounts: Float[np.ndarray, " cases"], judge: Judge) -> Probe:
    """Fits ridge regression, with the scaling and the penalty that validation cases prefer."""
    return best_of((_ridge_path(vectors, amounts, scaling) for scaling in scalings(vectors)), judge)


def cox_weights(
    vectors: Vectors, durations: Durations, events: Observed, penalty: float, start: Float[np.ndarray, " width"]
) -> Float[np.ndarray, " width"]:
    """Fits Cox regression under one penalty."""

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = cox_loss(durations, events, vectors @ weights)
        return loss + penalty / 2 * weights @ weights, vectors.T @ gradient + penalty * weights

    return minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _MOST_COX_STEPS}).x


def _cox_path(vectors: Vectors, durations: Durations, events: Observed, scaling: Scaling) -> Iterator[Probe]:
    scaled = scaling(vectors).astype(float)
    weights = np.zeros(scaled.shape[1])
    for penalty in LOGISTIC_PENALTIES:
        weights = cox_weights(scaled, durations, events, penalty, weights)
        yield scaling.linear(weights, 0.0, f"Cox regression with a penalty of {penalty:g}")


def cox_probe(vectors: Vectors, durations: Durations, events: Observed, judge: Judge) -> Probe:
    """Fits Cox regression, with the scaling and the penalty that validation cases prefer."""
    return best_of((_cox_path(vectors, durations, events, scaling) for scaling in scalings(vectors)), judge)
