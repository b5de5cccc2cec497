"""Ridge regression, the probe for labels that are amounts."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import Ridge

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation.probes.logistic import LOGISTIC_PENALTIES
from mpvaa_jax.evaluation.probes.scaling import Scaling, scalings
from mpvaa_jax.evaluation.probes.search import Judge, Probe, best_of

_PENALTIES = (1e6, 3e5, *LOGISTIC_PENALTIES)


def _ridge_path(vectors: Vectors, amounts: Float[np.ndarray, " cases"], scaling: Scaling) -> Iterator[Probe]:
    scaled = scaling(vectors).astype(float)
    for penalty in _PENALTIES:
        model = Ridge(penalty, solver="lsqr").fit(scaled, amounts)
        yield scaling.linear(model.coef_, float(model.intercept_), f"ridge {penalty:g}")


def ridge_probe(vectors: Vectors, amounts: Float[np.ndarray, " cases"], judge: Judge) -> Probe:
    """Fits ridge regression, with the scaling and the penalty that validation cases prefer."""
    return best_of((_ridge_path(vectors, amounts, scaling) for scaling in scalings(vectors)), judge)
