"""Metrics under many weightings of the cases at once, which is what makes the bootstrap cheap.

`ndcg` implements Eqs. 22-23.
"""

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy import sparse
from scipy.stats import rankdata

Bootstrap = Float[np.ndarray, "cases replicates"]
"""How many times each case counts in each bootstrap replicate. Replicate 0 is the sample itself."""
Replicates = Float[np.ndarray, " replicates"]
"""A metric's value in each bootstrap replicate. The first is its value on the sample itself."""
Interval = dict[str, float]
"""A metric's `value`, and the `low` and `high` ends of its 95% interval."""
DECIMALS = 6
"""How many decimals metrics.json gives."""
_ENTRIES_AT_ONCE = 1 << 24

# A case is a positive, a negative that scores between two positives, or a negative that ties with a positive.
_POSITIVE = 0
_BETWEEN = 1
_TIED = 2
_ROLES = 3


def bootstrap_weights(patient: Int[np.ndarray, " cases"], replicates: int, seed: int) -> Bootstrap:
    """Draws patients with replacement, each with all their cases. A first column of ones is the sample itself."""
    patients, patient_of_case = np.unique(patient, return_inverse=True)
    count = len(patients)
    rng = np.random.default_rng(seed)
    times_drawn: list[np.ndarray] = [np.ones(count)]
    for _ in range(replicates):
        drawn = rng.integers(count, size=count)
        times_drawn.append(np.bincount(drawn, minlength=count))
    by_patient = np.ascontiguousarray(np.array(times_drawn, np.float32).T)
    return by_patient[patient_of_case]


def _weights_by_level(
    labels: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"], weights: Bootstrap
) -> tuple[
    Float[np.ndarray, "levels replicates"],
    Float[np.ndarray, "levels replicates"],
    Float[np.ndarray, "levels replicates"],
]:
    """At each positive's score, highest first: the weight of positives there, negatives above, and negatives there."""
    levels = np.unique(-scores[labels])
    level = np.searchsorted(levels, -scores)
    is_tied = np.append(levels, np.nan)[level] == -scores
    role = np.where(labels, _POSITIVE, np.where(is_tied, _TIED, _BETWEEN))

    # Each role has a bin for each level, and a last one for the negatives below every positive, which is dropped.
    bins_per_role = len(levels) + 1
    bin_of_case = role * bins_per_role + level
    cases = len(labels)
    membership = sparse.csr_array(
        (np.ones(cases, np.float32), (bin_of_case, np.arange(cases))), (_ROLES * bins_per_role, cases)
    )
    totals = (membership @ weights).reshape(_ROLES, bins_per_role, -1)
    positive, between, tied = totals[:, :-1].astype(float)
    above = np.cumsum(between + tied, axis=0) - tied
    return positive, above, tied


def ranking_quality(
    labels: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"], weights: Bootstrap
) -> tuple[Replicates, Replicates]:
    """Computes AUROC and average precision. Either is NaN in a replicate that lacks a class that it needs.

    Examples:
        >>> labels = np.array([True, False, True, False])
        >>> auroc, _ = ranking_quality(labels, np.array([4.0, 3.0, 2.0, 1.0]), weights=np.ones((4, 1)))
        >>> auroc
        array([0.75])
    """
    positive, above, tied = _weights_by_level(labels, scores, weights)
    positives = positive.sum(axis=0)
    negatives = (~labels).astype(np.float32) @ weights
    true_calls = np.cumsum(positive, axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        misordered_pairs = (positive * (above + tied / 2)).sum(axis=0)
        auroc = 1 - misordered_pairs / (positives * negatives)
        calls = np.maximum(true_calls + above + tied, 1e-9)
        average_precision = (positive * true_calls / calls).sum(axis=0) / positives
    return auroc, average_precision


def auroc_by_column(
    labels: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, "cases probes"]
) -> Float[np.ndarray, " probes"]:
    """Computes the AUROC of several probes at once, from the ranks of the positive cases. Both classes must occur."""
    positives = labels.sum()
    mean_rank = rankdata(scores, axis=0)[labels].mean(axis=0)
    return (mean_rank - (positives + 1) / 2) / (len(labels) - positives)


def auroc_over_draws(
    labels: Bool[np.ndarray, " cases"],
    scores: Float[np.ndarray, "cases draws"],
    weights: Bootstrap,
    draw_weights: Float[np.ndarray, "draws replicates"],
) -> Replicates:
    """Averages AUROC over few-shot draws, in replicates that resample both the cases and the draws."""
    positive_weights = weights[labels]
    negative_weights = weights[~labels]
    positives = len(positive_weights)
    negatives = len(negative_weights)
    halves = np.full(2 * negatives, 0.5, np.float32)
    negative_of_half = np.tile(np.arange(negatives), 2)
    ordered_pairs = []
    for draw_scores in scores.T:
        order = np.argsort(draw_scores[labels])
        levels = draw_scores[labels][order]
        # Half of a negative goes before the positives that it ties with, and half after them.
        places = np.concatenate([np.searchsorted(levels, draw_scores[~labels], side) for side in ("left", "right")])
        membership = sparse.csr_array((halves, (places, negative_of_half)), (positives + 1, negatives))
        negatives_below = np.cumsum(membership[:-1] @ negative_weights, axis=0)
        ordered_pairs.append((positive_weights[order] * negatives_below).sum(axis=0, dtype=float))
    pairs = positive_weights.sum(axis=0, dtype=float) * negative_weights.sum(axis=0, dtype=float)
    with np.errstate(invalid="ignore"):
        return np.average(ordered_pairs, axis=0, weights=draw_weights) / pairs


def mean(values: Shaped[np.ndarray, " cases"], weights: Bootstrap) -> Replicates:
    """Averages a value of each case in every replicate."""
    totals = values.astype(np.float32) @ weights
    return totals.astype(float) / weights.sum(axis=0)


def ndcg(
    hits: Bool[np.ndarray, "cases ranks"], relevant: Int[np.ndarray, " cases"], cutoff: int
) -> Float[np.ndarray, " cases"]:
    """Computes the normalised discounted cumulative gain (Eqs. 22-23), with binary relevance.

    Examples:
        >>> ndcg(np.array([[True, False, False], [False, False, True]]), np.array([1, 1]), cutoff=3)
        array([1. , 0.5])
    """
    discount = 1 / np.log2(np.arange(cutoff) + 2)
    gain = hits[:, :cutoff] @ discount[: hits.shape[1]]
    best_gain = np.cumsum(discount)[np.minimum(relevant, cutoff) - 1]
    return gain / best_gain


def interval(replicates: Replicates) -> Interval:
    """Sums up a metric as its value and the 95% percentile interval of its finite replicates, if it has any.

    Examples:
        >>> interval(np.array([0.5, 0.4, np.nan, 0.6]))
        {'value': 0.5, 'low': 0.405, 'high': 0.595}
    """
    value = replicates[0]
    drawn = replicates[1:]
    drawn = drawn[np.isfinite(drawn)]
    low = high = value
    if len(drawn):
        low, high = np.percentile(drawn, [2.5, 97.5])
    return {
        "value": round(float(value), DECIMALS),
        "low": round(float(low), DECIMALS),
        "high": round(float(high), DECIMALS),
    }


def row_blocks(rows: int, width: int) -> list[slice]:
    """Divides rows into blocks that are small enough to hold as dense arrays."""
    step = max(1, _ENTRIES_AT_ONCE // max(1, width))
    return [slice(first, first + step) for first in range(0, max(1, rows), step)]
