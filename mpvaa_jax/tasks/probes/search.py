"""A fitted probe, the scalings that let one grid of penalties suit every method, and the search for the best probe."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis
from threadpoolctl import ThreadpoolController

from mpvaa_jax.tasks.metrics import Bootstrap, Replicates

Vectors = Any
"""A float32 array or sparse matrix, with a row for each case."""

_TOLERANCE = 1e-4
"""A probe is worse than the best so far only if it falls short by more than this."""
_FEWEST_CASES_FOR_THREADS = 30_000
_thread_pools = functools.cache(ThreadpoolController)


@dataclass(frozen=True)
class Probe:
    """A fitted model from vectors to scores.

    Attributes:
        predict: Gives the scores of some cases' vectors, with a row for each case.
        choice: The settings that it was fitted with, in words for the report.
        quality: How good it is on validation cases, once it has been judged.
    """

    predict: Callable[[Vectors], np.ndarray]
    choice: str
    quality: float = -np.inf


Judge = Callable[[Probe], float]
"""Measures a probe on validation cases. Higher is better."""


def best_of(paths: Iterable[Iterable[Probe]], judge: Judge, patience: int = 2) -> Probe:
    """Follows each path of ever closer fits until it stops improving, and picks the best probe of all."""
    best: list[Probe] = []
    for path in paths:
        best_quality = -np.inf
        worse_in_a_row = 0
        for probe in path:
            quality = judge(probe)
            best = [max([*best, dataclasses.replace(probe, quality=quality)], key=lambda judged: judged.quality)]
            if quality < best_quality - _TOLERANCE:
                worse_in_a_row += 1
            else:
                worse_in_a_row = 0
            best_quality = max(best_quality, quality)
            if worse_in_a_row == patience:
                break
    return best[0]


def threads_for(cases: int) -> AbstractContextManager[Any]:
    """Keeps a fit on few cases to one thread, since more would slow it down."""
    return _thread_pools().limit(limits=1 if cases < _FEWEST_CASES_FOR_THREADS else None)


def judge_by(quality: Callable[[Any, Bootstrap], Replicates], validation: Vectors) -> Judge:
    """Makes a judge of probes from a measure of their validation scores. Where that is NaN, all probes tie."""
    once_each = np.ones((validation.shape[0], 1), np.float32)
    return lambda probe: float(np.nan_to_num(quality(probe.predict(validation), once_each)[0]))


def as_column(probe: Probe) -> Probe:
    """Makes a probe that gives one number a case give a column of them."""
    return dataclasses.replace(probe, predict=lambda vectors: probe.predict(vectors).astype(float)[:, None])


@dataclass(frozen=True)
class Scaling:
    """A shift and a factor for each column, measured on training cases.

    Attributes:
        name: What the report calls it.
        mean: What is subtracted from dense vectors, [width].
        factor: What each column is then multiplied by, [width]. It is 0 for a column that does not vary.
    """

    name: str
    mean: Float[np.ndarray, " width"]
    factor: Float[np.ndarray, " width"]

    def __call__(self, vectors: Vectors) -> Vectors:
        """Scales vectors. Sparse ones are not centred, which would fill them in."""
        if sparse.issparse(vectors):
            return vectors @ sparse.diags_array(self.factor)
        return (vectors - self.mean) * self.factor

    def linear(
        self, weights: Float[np.ndarray, "width ..."], bias: Float[np.ndarray, " codes"] | float, choice: str
    ) -> Probe:
        """Turns a linear model of scaled vectors into a probe of unscaled ones."""
        return Probe(lambda vectors: self(vectors) @ weights + bias, f"{choice}, {self.name}")


def with_short_indices(vectors: sparse.csr_array) -> sparse.csr_array:
    """Gives sparse vectors 32-bit indices, which are the only ones that scikit-learn's solvers take."""
    indices = vectors.indices.astype(np.int32)
    row_starts = vectors.indptr.astype(np.int32)
    return sparse.csr_array((vectors.data, indices, row_starts), vectors.shape)


def scalings(vectors: Vectors) -> list[Scaling]:
    """Measures the two scalings that every linear probe tries. Both bring the columns' mean variance to 1."""
    if sparse.issparse(vectors):
        mean, variance = mean_variance_axis(vectors, axis=0)
    else:
        mean = vectors.mean(axis=0, dtype=float)
        variance = vectors.var(axis=0, dtype=float)
    rounding_noise = 1e-12 * np.square(mean) + 1e-30
    varies = variance > rounding_noise
    common_deviation = np.sqrt(variance[varies].mean() if varies.any() else 1)
    column_deviation = np.sqrt(np.where(varies, variance, 1))
    mean = mean.astype(np.float32)
    return [
        Scaling("on columns at their own scales", mean, np.where(varies, 1 / common_deviation, 0).astype(np.float32)),
        Scaling("on standardised columns", mean, np.where(varies, 1 / column_deviation, 0).astype(np.float32)),
    ]
