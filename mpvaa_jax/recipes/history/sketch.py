"""The count sketch: the leading singular directions of training histories' counts. It uses no labels."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.model.counts import LATEST_BONUS
from mpvaa_jax.recipes.history.histories import TABLES, Histories, build_histories
from mpvaa_jax.recipes.history.layouts import windows
from mpvaa_jax.views.cuts import Cuts, at_visits, has_code
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import token_bounds

_VIEW_SCALE = 0.3
"""The spread of each view's features, and of the number of visits, against the codes'."""
_LEAST_VARIANCE = 0.05
"""Keeps a view that is nearly always absent or constant from being blown up."""
_WEAKEST_DIRECTION = 1e-4
"""A direction whose singular value is under this share of the largest is left out."""
_SAMPLE_TOKENS = 2_000_000
_SAMPLE_CUTS = 30_000


def _sample_cuts(encoded: EncodedCohort, training: Bool[np.ndarray, " patients"], seed: int) -> Cuts:
    """Draws training histories that end at any visit, until there are enough of them or of their tokens."""
    cohort = encoded.cohort
    cuts = at_visits(cohort)
    cuts = cuts[training[cohort.visit_patient[cuts.visit]] & has_code(cohort, cuts)]
    cuts = cuts[np.random.default_rng(seed).permutation(len(cuts))[:_SAMPLE_CUTS]]
    lengths = token_bounds(encoded, cuts).clip(max=encoded.config.max_tokens)
    last_needed = np.searchsorted(np.cumsum(lengths), _SAMPLE_TOKENS)
    return cuts[: last_needed + 1]


def _counts(histories: Histories, codes: int, features: int) -> sparse.csr_array:
    """Gives what `CountPath` maps, a row for each history: codes, features, and the log of the number of visits."""
    columns = histories.columns
    rows = len(histories)
    sizes = dict(zip(TABLES, histories.sizes.T, strict=True))
    visits = sizes["visits"]

    token_history = np.repeat(np.arange(rows), sizes["tokens"])
    repeats = columns["tokens.repeats"]
    in_latest_visit = columns["visits.recency"][columns["tokens.visit"]] == 0
    token_weight = (np.log1p(repeats) / repeats + LATEST_BONUS * in_latest_visit) / np.sqrt(visits[token_history])
    code_block = sparse.csr_array((token_weight, (token_history, columns["tokens.code"])), (rows, codes))

    feature_history = np.repeat(np.arange(rows), sizes["features"])
    feature_weight = columns["features.weight"] / visits[feature_history]
    feature_block = sparse.csr_array((feature_weight, (feature_history, columns["features.id"])), (rows, features))

    length_block = sparse.csr_array(np.log(visits)[:, None])
    return sparse.hstack([code_block, feature_block, length_block], format="csr", dtype=np.float32)


def _column_scales(
    counts: sparse.csr_array, block_sizes: Int[np.ndarray, " blocks"], views: tuple[View, ...]
) -> Float[np.ndarray, " columns"]:
    """Gives the factors that bring each block of columns (the codes, each view, the length) to its wanted spread."""
    column_block = np.repeat(np.arange(len(block_sizes)), block_sizes)
    column_variance = counts.power(2).mean(axis=0, dtype=float) - counts.mean(axis=0, dtype=float) ** 2
    block_variance = np.bincount(column_block, column_variance, len(block_sizes))
    view_spreads = [_VIEW_SCALE if view in views else 0 for view in VIEWS]
    wanted_spread = np.array([1, *view_spreads, _VIEW_SCALE])
    block_scale = wanted_spread / np.sqrt(np.maximum(block_variance, _LEAST_VARIANCE))
    return block_scale[column_block].astype(np.float32)


def _leading_directions(counts: sparse.csr_array, most: int, seed: int) -> Float[np.ndarray, "directions columns"]:
    from sklearn.utils.extmath import randomized_svd

    _, strengths, directions = randomized_svd(counts, min(most, *counts.shape), n_iter=3, random_state=seed)
    return directions[strengths > _WEAKEST_DIRECTION * strengths[0]]


def fit_sketch(
    encoded: EncodedCohort,
    training: Bool[np.ndarray, " patients"],
    views: tuple[View, ...],
    width: int,
    seed: int,
) -> dict[str, Float[np.ndarray, "_rows width"]]:
    """Fits the sketch to a sample of the training histories.

    `views` is the views whose features count. The others' get weights of zero. `width` says how many directions to
    keep. If the counts have fewer, the last columns are zero. Returns the weights of a `CountPath` under which the
    codes' part has a total variance of about 1: `codes` [codes, width], `features` [features, width] and `length` [1,
    width].
    """
    vocabulary = encoded.vocabulary
    codes = len(vocabulary.codes)
    features = sum(vocabulary.feature_counts)
    cuts = _sample_cuts(encoded, training, seed)
    by_window = (build_histories(encoded, cuts[window], graphs=False) for window in windows(encoded, cuts))
    counts = sparse.vstack([_counts(histories, codes, features) for histories in by_window])

    scales = _column_scales(counts, np.array([codes, *vocabulary.feature_counts, 1]), views)
    directions = _leading_directions(counts @ sparse.diags_array(scales), width, seed)
    weights = np.pad(scales[:, None] * directions.T, ((0, 0), (0, width - len(directions))))
    return {"codes": weights[:codes], "features": weights[codes:-1], "length": weights[-1:]}
