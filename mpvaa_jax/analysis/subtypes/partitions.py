"""Divides vectors by k-means, and measures whether a division is more than an arbitrary cut through one cloud.

k-means cuts even a featureless cloud in the same place every time, so stability alone proves little. A division must
also be better separated than that of a Gaussian cloud of the same shape, and than that of shuffled records. A skewed
cloud passes those tests too, so there must be a valley between the clusters as well.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

from mpvaa_jax.analysis.subtypes.places import Points, directions

STABLE_OVERLAP = 0.75
"""A cluster is stable if resampling finds it again with this mean Jaccard overlap (Hennig 2007)."""
LEAST_LEAD = 0.03
"""By how much a division's silhouette must pass those of chance, unless all of its clusters stand apart."""
LEAST_VALLEY = 3.0
"""By how many standard errors the patients between two clusters must be fewer than those at either centre."""
_RESAMPLES = 20
_GAUSSIAN_CLOUDS = 3
_STARTS = 5
_MOST_FOR_SILHOUETTE = 2000


class Division(NamedTuple):
    """One way to divide the patients.

    Attributes:
        centres: Each cluster's centre, the largest cluster first, [clusters, components].
        stability: Each cluster's mean overlap with its best match in resampled patients, [clusters].
        valley: How clearly each is parted from the cluster that it is least parted from, [clusters].
        silhouette: How well the clusters are separated, from -1 to 1.
        chance_silhouette: The highest silhouette of as many clusters in data that has no subtypes.
    """

    centres: Float[np.ndarray, "clusters components"]
    stability: Float[np.ndarray, " clusters"]
    valley: Float[np.ndarray, " clusters"]
    silhouette: float
    chance_silhouette: float

    @property
    def lead(self) -> float:
        """How much better the clusters are separated than chance."""
        return self.silhouette - self.chance_silhouette

    @property
    def is_stable(self) -> bool:
        """Whether the clusters are stable on average and better separated than chance, and some stand apart."""
        beats_chance = self.lead > (0 if self.stand_apart.all() else LEAST_LEAD)
        return bool(self.stability.mean() >= STABLE_OVERLAP and beats_chance and self.stand_apart.any())

    @property
    def stand_apart(self) -> Bool[np.ndarray, " clusters"]:
        """Which clusters are stable, and parted by a valley from every other, [clusters]."""
        return (self.stability >= STABLE_OVERLAP) & (self.valley >= LEAST_VALLEY)


def nearest_centre(points: Points, centres: Float[np.ndarray, "clusters components"]) -> Int[np.ndarray, " patients"]:
    """Assigns patients to clusters."""
    return (np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def _centres(points: Points, clusters: int, seed: int) -> Float[np.ndarray, "clusters components"]:
    fitted = KMeans(clusters, n_init=_STARTS, random_state=seed).fit(points)
    return fitted.cluster_centers_[np.argsort(-np.bincount(fitted.labels_, minlength=clusters), kind="stable")]


def _silhouette(points: Points, centres: Float[np.ndarray, "clusters components"]) -> float:
    sample = points[:_MOST_FOR_SILHOUETTE]
    cluster = nearest_centre(sample, centres)
    return float(silhouette_score(sample, cluster)) if 1 < len(set(cluster)) < len(sample) else 0.0


def best_overlaps(
    first: Int[np.ndarray, " patients"], second: Int[np.ndarray, " patients"], clusters: int
) -> Float[np.ndarray, " clusters"]:
    """Finds how well each cluster of one division comes back in another.

    Examples:
        >>> best_overlaps(np.array([0, 0, 1, 1]), np.array([1, 1, 1, 0]), 2).round(2)
        array([0.67, 0.5 ])
    """
    both = np.zeros((clusters, clusters))
    np.add.at(both, (first, second), 1)
    either = both.sum(axis=1, keepdims=True) + both.sum(axis=0) - both
    return (both / either.clip(1)).max(axis=1)


def valleys(points: Points, cluster: Int[np.ndarray, " patients"], clusters: int) -> Float[np.ndarray, " clusters"]:
    """Tests each pair of clusters against the null of one cloud, and gives each cluster's weakest result.

    Their patients are counted in three equal stretches of the line between them: at each median, and halfway. In one
    cloud with one peak, whatever its shape, the middle stretch is never the emptiest but by chance.
    """
    depths = np.where(np.eye(clusters), np.inf, 0)
    for first, second in itertools.combinations(np.unique(cluster), 2):
        pair = points[cluster == first], points[cluster == second]
        line = pair[1].mean(axis=0) - pair[0].mean(axis=0)
        along = [members @ line for members in pair]
        start, end = sorted(map(np.median, along))
        (before, between, after), _ = np.histogram(
            np.concatenate(along), start + (end - start) * (np.arange(4) - 0.5) / 2
        )
        peak = min(before, after)
        depths[first, second] = depths[second, first] = (peak - between) / np.sqrt(max(1, peak + between))
    return depths.min(axis=1)


def divide(points: Points, shuffles: Sequence[Points], counts: Sequence[int], seed: int) -> list[Division]:
    """Divides patients into each of several numbers of clusters."""
    rng = np.random.default_rng(seed)
    gaussians = rng.normal(scale=points.std(axis=0), size=(_GAUSSIAN_CLOUDS, *points.shape))
    clouds = [*shuffles, *map(directions, gaussians)]
    resamples = rng.integers(len(points), size=(_RESAMPLES, len(points)))
    divisions = []
    for clusters in counts:
        centres = _centres(points, clusters, seed)
        cluster = nearest_centre(points, centres)
        again = [_centres(points[drawn], clusters, seed + 1 + number) for number, drawn in enumerate(resamples)]
        overlaps = [best_overlaps(cluster, nearest_centre(points, others), clusters) for others in again]
        by_chance = [_silhouette(cloud, _centres(cloud, clusters, seed)) for cloud in clouds]
        valley = valleys(points, cluster, clusters)
        divisions.append(
            Division(centres, np.mean(overlaps, axis=0), valley, _silhouette(points, centres), max(by_chance))
        )
    return divisions
