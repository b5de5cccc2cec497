"""Makes probabilities from scores, and measures how well probabilities match what happened."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import expit, logit

from mpvaa_jax.tasks.metrics import Bootstrap, Replicates

LEAST_SLOPE = 0.05
"""Calibrated scores keep at least this standard deviation, so that calibration never changes their order."""
_SUREST = 1e-12
_STEEPEST = 100.0
"""Where the scores part the classes without an error, the best slope is infinite."""


def spread(scores: Float[np.ndarray, "..."]) -> float:
    """Measures the scale of some scores, to divide by."""
    deviation = float(np.sqrt(scores.var(axis=0).mean()))
    return deviation if deviation > 1e-9 * (1 + np.abs(scores).max()) else 1.0


def _logistic_line(
    scores: Float[np.ndarray, " cases"], targets: Float[np.ndarray, " cases"], least_slope: float
) -> tuple[float, float]:
    """Fits the slope and the intercept of a logistic regression on one score."""
    scale = spread(scores)
    design = np.column_stack([(scores - scores.mean()) / scale, np.ones(len(scores))])

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ line
        loss = (np.logaddexp(0, logits) - targets * logits).mean()
        return loss, design.T @ (expit(logits) - targets) / len(targets)

    bounds = [(least_slope, _STEEPEST), (None, None)]
    slope, intercept = minimize(loss_and_gradient, np.zeros(2), jac=True, bounds=bounds, tol=1e-12).x
    return slope / scale, intercept - slope / scale * scores.mean()


def platt_line(scores: Float[np.ndarray, " cases"], labels: Bool[np.ndarray, " cases"]) -> tuple[float, float]:
    """Fits the slope and intercept of Platt's log odds. Its targets lie inside 0 and 1, so it is never certain."""
    positives = labels.sum()
    negatives = len(labels) - positives
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    return _logistic_line(scores.astype(float), targets, LEAST_SLOPE)


def calibration_slope(
    labels: Bool[np.ndarray, " cases"], probability: Float[np.ndarray, " cases"], weights: Bootstrap
) -> Replicates:
    """Regresses the labels on the predicted log odds. Under 1 the predictions are too extreme, and a constant has 0.

    Each replicate takes one Newton step from the sample's own fit.
    """
    log_odds = logit(probability.clip(_SUREST, 1 - _SUREST))
    if not np.ptp(log_odds):
        return np.zeros(weights.shape[1])
    slope, intercept = _logistic_line(log_odds, labels.astype(float), -_STEEPEST)
    fitted = expit(slope * log_odds + intercept)
    design = np.column_stack([log_odds - log_odds.mean(), np.ones(len(labels))])
    gradient = (design.T * (labels - fitted)) @ weights
    curvatures = np.einsum("ci,cj,c->ijc", design, design, fitted * (1 - fitted)) @ weights
    steps = np.einsum("rj,jr->r", np.linalg.pinv(curvatures.transpose(2, 0, 1))[:, 0], gradient)
    return np.append(slope, slope + steps[1:])
