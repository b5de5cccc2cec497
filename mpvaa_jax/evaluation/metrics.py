"""Metrics under many weightings of the cases at once, which is what makes the bootstrap cheap."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

CUTOFFS = (5, 15, 25)
Weights = Float[np.ndarray, "cases replicates"]
Replicates = Float[np.ndarray, " replicates"]


def bootstrap_weights(patient: Int[np.ndarray, " cases"], replicates: int, seed: int) -> Weights:
    """Patients drawn with replacement, each with all their cases. Column 0 is the sample itself."""
    patients, place = np.unique(patient, return_inverse=True)
    rng, count = np.random.default_rng(seed), len(patients)
    drawn = [np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(replicates)]
    return np.ascontiguousarray(np.array([np.ones(count), *drawn], np.float32).T)[place]


def _by_score(labels: np.ndarray, scores: np.ndarray, weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At each positive's score, highest first: the weight of positives there, negatives above, and negatives there."""
    levels = np.unique(-scores[labels])
    level = np.searchsorted(levels, -scores)
    tied = np.append(levels, np.nan)[level] == -scores
    row = np.where(labels, 0, np.where(tied, 2, 1)) * (len(levels) + 1) + level
    sums = sparse.csr_array(
        (np.ones(len(row), np.float32), (row, np.arange(len(row)))), (3 * len(levels) + 3, len(row))
    )
    positive, between, equal = (sums @ weights).reshape(3, len(levels) + 1, -1)[:, :-1].astype(float)
    return positive, np.cumsum(between + equal, axis=0) - equal, equal


def ranking_quality(
    labels: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"], weights: Weights | None = None
) -> tuple[Replicates, Replicates]:
    """AUROC and average precision. NaN in a replicate that lacks a class."""
    weights = np.ones((len(labels), 1), np.float32) if weights is None else weights
    positive, above, equal = _by_score(labels, scores, weights)
    positives, negatives = positive.sum(axis=0), (~labels).astype(np.float32) @ weights
    found = np.cumsum(positive, axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        auroc = 1 - (positive * (above + equal / 2)).sum(axis=0) / (positives * negatives)
        return auroc, (positive * found / np.maximum(found + above + equal, 1e-9)).sum(axis=0) / positives


def mean(values: Float[np.ndarray, " cases"], weights: Weights) -> Replicates:
    return (values.astype(np.float32) @ weights).astype(float) / weights.sum(axis=0)


def best_threshold(labels: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"]) -> float:
    """The score above which calling a case positive is most often right."""
    levels, level = np.unique(scores, return_inverse=True)
    gain = np.concatenate([[0], np.cumsum(np.bincount(level, np.where(labels, -1, 1)))])
    return float(np.concatenate([[-np.inf], (levels[:-1] + levels[1:]) / 2, [np.inf]])[gain.argmax()])


def top_hits(scores: Float[np.ndarray, "cases codes"], truth: sparse.csr_array) -> Bool[np.ndarray, "cases ranks"]:
    """Whether each of the best-scored codes is true. Ties fall by the scores and the columns alone."""
    ranks = min(max(CUTOFFS), scores.shape[1])
    top = np.sort(np.argpartition(-scores, ranks - 1, axis=1)[:, :ranks], axis=1)
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1), axis=1, kind="stable"), 1)
    return np.take_along_axis(truth.astype(bool).toarray(), top, 1)


def ndcg(
    hits: Bool[np.ndarray, "cases ranks"], relevant: Int[np.ndarray, " cases"], cutoff: int
) -> Float[np.ndarray, " cases"]:
    """Eqs. 22-23, with binary relevance."""
    discount = 1 / np.log2(np.arange(cutoff) + 2)
    return hits[:, :cutoff] @ discount[: hits.shape[1]] / np.cumsum(discount)[np.minimum(relevant, cutoff) - 1]


def interval(replicates: Replicates) -> dict[str, float]:
    """The value, and its 95% percentile interval."""
    drawn = replicates[1:][np.isfinite(replicates[1:])]
    low, high = np.percentile(drawn, [2.5, 97.5]) if len(drawn) else (replicates[0], replicates[0])
    return {
        "value": round(float(replicates[0]), 6),
        "low": round(float(low), 6),
        "high": round(float(high), 6),
    }
