"""Turns a view's vectors into a few *components*, each of which the timeline network reads as it reads a lab."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, UInt64

from mpvaa_jax.errors import InputError
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.fingerprints import vector_hashes
from mpvaa_jax.records.vectors import vectors_by_view

_SAMPLED_NUMBERS = 1 << 24
_SAMPLED_VECTORS = (1_000, 20_000)
_WEAKEST_DIRECTION = 1e-3
"""A direction whose spread is under this share of the largest is left out."""


def vector_key(view: str, component: int | None = None) -> str:
    """Gives the key of a view's vectors, or of one of their components."""
    return f"vector/{view}/{'' if component is None else component}"


def whole_of(key: str) -> str:
    """Gives the key of the vectors that a component is part of. Any other key is its own whole."""
    return key.rstrip("0123456789") if key.startswith("vector/") else key


@dataclass(frozen=True)
class Projection:
    """How a view's vectors become components.

    Attributes:
        width: How many numbers a vector has.
        means: The mean of each of them in training patients. It is empty if the components are the numbers themselves.
        weights: For each component, the weight of each number.
    """

    width: int
    means: list[float]
    weights: list[list[float]]

    def __post_init__(self) -> None:
        if {len(row) for row in self.weights} | {len(self.means)} != {self.width if self.weights else 0}:
            raise ValueError("a projection's means and weights must be as wide as its vectors")

    @functools.cached_property
    def _matrix(self) -> Float[np.ndarray, "width components"]:
        return np.array(self.weights).T

    def components(self, vectors: Float[np.ndarray, "rows width"], view: str) -> Float[np.ndarray, "rows components"]:
        """Projects some vectors, in double precision, so that the result does not depend on the others beside them."""
        if vectors.shape[1] != self.width:
            raise InputError(
                f"The vectors of the view {view} have {vectors.shape[1]:,} numbers, and the model trained on "
                f"{self.width:,}. Make them with the same encoder, or give their view another name."
            )
        return ((vectors - np.array(self.means)) @ self._matrix).astype(np.float32) if self.weights else vectors


class _Sample:
    """The vectors with the lowest hashes, which are the same however the cohort is ordered or sharded."""

    def __init__(self, width: int) -> None:
        self._most = int(np.clip(_SAMPLED_NUMBERS // width, *_SAMPLED_VECTORS))
        self._hashes = np.zeros(0, np.uint64)
        self.vectors = np.zeros((0, width), np.float32)

    def add(self, hashes: UInt64[np.ndarray, " rows"], vectors: Float[np.ndarray, "rows width"]) -> None:
        kept = np.argsort(np.append(self._hashes, hashes))[: self._most]
        self._hashes = np.append(self._hashes, hashes)[kept]
        self.vectors = np.concatenate([self.vectors, vectors])[kept]


def _principal_components(vectors: Float[np.ndarray, "rows width"], most: int) -> Projection:
    from sklearn.utils.extmath import randomized_svd

    width = vectors.shape[1]
    if width <= most:
        return Projection(width, [], [])
    means = vectors.mean(axis=0, dtype=float)
    deviations = vectors.std(axis=0, dtype=float)
    scales = np.divide(1, deviations, out=np.zeros(width), where=np.ptp(vectors, axis=0) > 0)
    _, spreads, directions = randomized_svd((vectors - means) * scales, min(most, len(vectors)), random_state=0)
    directions = directions[: max(1, np.count_nonzero(spreads > _WEAKEST_DIRECTION * spreads[0]))]
    return Projection(width, means.tolist(), (directions * scales).tolist())


def fit_projections(cohort: Cohort, training: Bool[np.ndarray, " patients"], most: int) -> dict[str, Projection]:
    """Keeps the vectors of up to `most` numbers as they are, and finds that many principal components of wider ones."""
    samples: dict[str, _Sample] = {}
    for patients, shard in cohort.shards("Sampling vectors") if cohort.sizes["vectors"] else ():
        is_training = training[patients][shard.vectors.patient_id.array.codes]
        hashes = vector_hashes(shard.vectors)
        for view, rows, vectors in vectors_by_view(shard.vectors):
            if is_training[rows].any():
                sample = samples.setdefault(view, _Sample(vectors.shape[1]))
                sample.add(hashes[rows][is_training[rows]], vectors[is_training[rows]])
    return {view: _principal_components(samples[view].vectors, most) for view in sorted(samples)}
