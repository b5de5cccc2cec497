"""The count sketch: the leading singular directions of training histories' counts. It uses no labels."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from mpvaa_jax.arrays import offsets
from mpvaa_jax.batching.cuts import at_visits, has_code
from mpvaa_jax.batching.histories import Histories, build_histories, token_bounds
from mpvaa_jax.batching.layouts import windows
from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.views.timeline import Timeline

LATEST_BONUS = 0.2
"""What a code's being in the latest visit adds to its log(1 + count)."""
_VIEW_SCALE = 0.3
"""The spread of each view's features, and of the number of visits, against the codes'."""
_SAMPLE_TOKENS = 2_000_000
_SAMPLE_CUTS = 30_000


def _counts(histories: Histories, codes: int, features: int) -> sparse.csr_array:
    """What `CountPath` maps: codes, features, and the log of the number of visits."""
    columns, (tokens, visits, facts) = histories.columns, histories.sizes.T[:3]
    token, fact = (np.repeat(np.arange(len(histories)), sizes) for sizes in (tokens, facts))
    latest = columns["visits.recency"][columns["tokens.visit"]] == 0
    weight = (np.log1p(columns["tokens.repeats"]) / columns["tokens.repeats"] + LATEST_BONUS * latest) / np.sqrt(
        visits[token]
    )
    blocks = [
        sparse.csr_array((weight, (token, columns["tokens.code"])), (len(histories), codes)),
        sparse.csr_array(
            (columns["features.weight"] / visits[fact], (fact, columns["features.id"])),
            (len(histories), features),
        ),
        sparse.csr_array(np.log(visits)[:, None]),
    ]
    return sparse.hstack(blocks, format="csr", dtype=np.float32)


def fit_sketch(
    timeline: Timeline,
    training: Bool[np.ndarray, " patients"],
    views: tuple[View, ...],
    width: int,
    seed: int,
) -> dict[str, Float[np.ndarray, "rows width"]]:
    """The weights of a `CountPath` under which the codes' part has a total variance of about 1."""
    from sklearn.utils.extmath import randomized_svd

    cohort, cuts = timeline.cohort, at_visits(timeline.cohort)
    cuts = cuts[training[cohort.visit_patient[cuts.visit]] & has_code(cohort, cuts)]
    cuts = cuts[np.random.default_rng(seed).permutation(len(cuts))[:_SAMPLE_CUTS]]
    cuts = cuts[
        : np.searchsorted(np.cumsum(token_bounds(timeline, cuts).clip(max=timeline.config.max_tokens)), _SAMPLE_TOKENS)
        + 1
    ]
    sizes = np.array([len(timeline.vocabulary.codes), *timeline.vocabulary.feature_counts, 1])
    built = (build_histories(timeline, cuts[window], graphs=False) for window in windows(timeline, cuts))
    counts = sparse.vstack([_counts(histories, sizes[0], sizes[1:-1].sum()) for histories in built])

    block = np.repeat(np.arange(len(sizes)), sizes)
    variance = np.bincount(
        block, counts.power(2).mean(axis=0, dtype=float) - counts.mean(axis=0, dtype=float) ** 2, len(sizes)
    )
    wanted = np.array([1, *(_VIEW_SCALE * (view in views) for view in VIEWS), _VIEW_SCALE])
    # The floor keeps a view that is nearly always absent or constant from being blown up.
    scale = (wanted / np.sqrt(np.maximum(variance, 0.05)))[block].astype(np.float32)
    _, strength, directions = randomized_svd(
        counts @ sparse.diags_array(scale), min(width, *counts.shape), n_iter=3, random_state=seed
    )
    directions = directions[strength > 1e-4 * strength[0]]
    weights = np.pad(scale[:, None] * directions.T, ((0, 0), (0, width - len(directions))))
    first = offsets(sizes)
    return {"codes": weights[: first[1]], "features": weights[first[1] : -1], "length": weights[-1:]}
