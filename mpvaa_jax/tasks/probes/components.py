"""Principal components of dense or sparse vectors, in memory that does not grow with the square of their width."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from jaxtyping import Float
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from mpvaa_jax.tasks.metrics import row_blocks
from mpvaa_jax.tasks.probes.search import Vectors

_LARGEST_EXACT_SIDE = 6000
"""With more cases than this and more columns too, only the leading principal directions are found."""
_MOST_COLUMNS = 20_000
"""Those are then sought among this many columns, which are the ones that most cases fill."""
_NEGLIGIBLE_ENERGY = 1e-6
"""A direction that is weaker than this share of the strongest is rounding noise."""
_DENSE_SHARE = 0.1
"""Sparse vectors that are fuller than this are quicker to multiply as dense ones."""


def _dense(matrix: Vectors) -> Float[np.ndarray, "rows columns"]:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _column_means(vectors: Vectors) -> Float[np.ndarray, " width"]:
    return np.asarray(vectors.mean(axis=0), np.float32)


def _gram(vectors: Vectors) -> Float[np.ndarray, "width width"]:
    """Multiplies a matrix's transpose by the matrix."""
    cases, width = vectors.shape
    if not sparse.issparse(vectors) or vectors.nnz < _DENSE_SHARE * cases * width:
        return _dense(vectors.T @ vectors)
    by_row = vectors.tocsr()
    gram = np.zeros((width, width), vectors.dtype)
    for rows in row_blocks(cases, width):
        block = by_row[rows].toarray()
        gram += block.T @ block
    return gram


def _strongest_first(
    gram: Float[np.ndarray, "side side"],
) -> tuple[Float[np.ndarray, "side rank"], Float[np.ndarray, " rank"]]:
    energy, basis = scipy.linalg.eigh(gram, driver="evd", overwrite_a=True)
    kept = np.flatnonzero(energy > _NEGLIGIBLE_ENERGY * energy[-1])[::-1]
    return np.ascontiguousarray(basis[:, kept], np.float32), energy[kept].astype(np.float32)


def principal_directions(vectors: Vectors) -> tuple[Float[np.ndarray, "width rank"], Float[np.ndarray, " rank"]]:
    """Finds the directions along which vectors vary, strongest first, and their centred sum of squares along each."""
    cases, width = vectors.shape
    mean = _column_means(vectors)
    if min(cases, width) > _LARGEST_EXACT_SIDE:
        # The leading directions of the uncentred vectors span those of the centred ones.
        span = randomized_svd(vectors, _LARGEST_EXACT_SIDE // 2, n_iter=2, random_state=0)[-1].T
        basis_in_span, energy = principal_directions(vectors @ span - mean @ span)
        return span @ basis_in_span, energy
    if width <= cases:
        return _strongest_first(_gram(vectors) - cases * np.outer(mean, mean))
    centred = _dense(vectors) - mean
    case_basis, energy = _strongest_first(centred @ centred.T)
    return centred.T @ (case_basis / np.sqrt(energy)), energy


@dataclass(frozen=True)
class Components:
    """The principal components of some training vectors.

    Attributes:
        inputs: Gives what `basis` multiplies: some vectors' columns, or their products with the training vectors.
        basis: The map from those to the components, [inputs, rank].
        offset: What is then subtracted, to centre the components, [rank].
        energy: The training vectors' sum of squares along each component, strongest first, [rank].
    """

    inputs: Callable[[Vectors], Vectors]
    basis: Float[np.ndarray, "inputs rank"]
    offset: Float[np.ndarray, " rank"]
    energy: Float[np.ndarray, " rank"]

    @classmethod
    def of(cls, vectors: Vectors) -> "Components":
        """Finds the components."""
        cases, width = vectors.shape
        if sparse.issparse(vectors) and cases < width and cases <= _LARGEST_EXACT_SIDE:
            return cls._by_cases(vectors)
        columns: slice | np.ndarray = slice(None)
        if sparse.issparse(vectors) and width > _MOST_COLUMNS:
            filled = np.bincount(vectors.tocsr().indices, minlength=width)
            columns = np.sort(np.argsort(-filled, kind="stable")[:_MOST_COLUMNS])
        used = vectors[:, columns]
        basis, energy = principal_directions(used)
        return cls(lambda others: others[:, columns], basis, _column_means(used) @ basis, energy)

    @classmethod
    def _by_cases(cls, vectors: sparse.csr_array) -> "Components":
        """Writes each direction as a mix of the training vectors, which are fewer than the columns."""
        products = _gram(vectors.T)
        mean_products = products.mean(axis=0)
        products -= mean_products
        products -= products.mean(axis=1, keepdims=True)
        case_basis, energy = _strongest_first(products)
        basis = (case_basis - case_basis.mean(axis=0)) / np.sqrt(energy)
        transposed = vectors.T.tocsr()
        return cls(lambda others: _dense(others @ transposed), basis, mean_products @ basis, energy)

    def __call__(self, vectors: Vectors, most: int | None = None) -> Float[np.ndarray, "cases rank"]:
        """Computes the components of some vectors, or only the `most` strongest."""
        return self.inputs(vectors) @ np.ascontiguousarray(self.basis[:, :most]) - self.offset[:most]
