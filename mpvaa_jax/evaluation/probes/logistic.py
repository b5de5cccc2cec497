"""Logistic regression, the probe for labels that are true or false, or one of several classes."""

import warnings
from collections.abc import Iterator

import numpy as np
from jaxtyping import Shaped
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation.probes.scaling import Scaling, scalings
from mpvaa_jax.evaluation.probes.search import Judge, Probe, best_of

LOGISTIC_PENALTIES = (1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 1e1, 1.0, 0.1, 0.01)
"""The penalty on the sum of losses, for vectors scaled to a mean variance of 1."""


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
        yield scaling.linear(weights, bias, f"logistic {penalty:g}")


def logistic_probe(vectors: Vectors, labels: Shaped[np.ndarray, " cases"], judge: Judge) -> Probe:
    """Fits logistic regression, with the scaling and the penalty that validation cases prefer."""
    paths = (_logistic_path(vectors, labels, scaling) for scaling in scalings(vectors))
    return best_of(paths, judge)
