"""Logistic regression on a few cases, where it is solved for one number a case and not one a column."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.special import expit

from mpvaa_jax.tasks.metrics import auroc_by_column
from mpvaa_jax.tasks.probes.linear import LOGISTIC_PENALTIES
from mpvaa_jax.tasks.probes.search import Vectors, scalings

_MOST_STEPS = 50
_LONGEST_STEP = 4.0
"""The most that a step may change a case's log odds, which keeps Newton's method from overshooting."""
_LAST_STEP = 0.02
"""The error that is left after a step of this size is about its square."""


def _case_weights(
    products: Float[np.ndarray, "cases cases"], labels: Bool[np.ndarray, " cases"]
) -> Float[np.ndarray, "cases penalties"]:
    """Fits under each penalty in turn, by Newton's method. The model's weights are these times the cases' vectors.

    At the optimum, penalty * case weights = labels - probabilities, and the case weights sum to 0.
    """
    cases = len(labels)
    # The last unknown is the bias, and the last equation is the sum.
    design = np.column_stack([products, np.ones(cases)])
    unknowns = np.zeros(cases + 1)
    jacobian = np.zeros((cases + 1, cases + 1))
    jacobian[-1, :-1] = 1
    diagonal = np.diag_indices(cases)
    path = []
    for penalty in LOGISTIC_PENALTIES:
        for _ in range(_MOST_STEPS):
            probability = expit(design @ unknowns)
            jacobian[:-1] = (probability * (1 - probability))[:, None] * design
            jacobian[diagonal] += penalty
            step = np.linalg.solve(jacobian, np.append(labels - probability - penalty * unknowns[:-1], 0))
            length = np.abs(design @ step).max()
            unknowns = unknowns + step / max(1, length / _LONGEST_STEP)
            if length < _LAST_STEP:
                break
        path.append(unknowns[:-1])
    return np.column_stack(path)


def logistic_paths(vectors: Vectors, labels: Bool[np.ndarray, " cases"]) -> list[np.ndarray]:
    """Fits logistic regression under every scaling and penalty. The bias, which changes no ranking, is left out."""
    width = vectors.shape[1]
    used = np.unique(vectors.indices) if sparse.issparse(vectors) else np.arange(width)
    dense = vectors[:, used].toarray() if sparse.issparse(vectors) else vectors
    paths = []
    for scaling in scalings(dense):
        scaled = scaling(dense).astype(float)
        weights = np.zeros((width, len(LOGISTIC_PENALTIES)))
        weights[used] = scaling.factor[:, None] * (scaled.T @ _case_weights(scaled @ scaled.T, labels))
        paths.append(weights)
    return paths


def few_shot_weights(
    vectors: Vectors,
    labels: Bool[np.ndarray, " cases"],
    validation_vectors: Vectors,
    validation_labels: Bool[np.ndarray, " validation"],
) -> Float[np.ndarray, "width 2"]:
    """Fits on a few cases, and chooses by AUROC on a few more. A tie goes to raw vectors and the stronger penalty."""
    raw, standardised = logistic_paths(vectors, labels)
    weights = np.hstack([raw, standardised])
    quality = auroc_by_column(validation_labels, validation_vectors @ weights)
    best_standardised = quality[len(LOGISTIC_PENALTIES) :].argmax()
    return np.column_stack([weights[:, quality.argmax()], standardised[:, best_standardised]])
