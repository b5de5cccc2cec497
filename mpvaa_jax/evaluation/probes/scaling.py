"""Scales vectors before a linear probe, so that one grid of penalties suits every method."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation.probes.search import Probe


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
        Scaling("raw", mean, np.where(varies, 1 / common_deviation, 0).astype(np.float32)),
        Scaling("standardised", mean, np.where(varies, 1 / column_deviation, 0).astype(np.float32)),
    ]
