"""The floors `counts` and `counts-gbm`: how often each code, lab result and demographic feature is in a history."""

import functools

import numpy as np
from jaxtyping import Int
from scipy import sparse

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.tasks.probes.search import with_short_indices
from mpvaa_jax.tasks.study import Embedder, Study
from mpvaa_jax.views.cuts import Cuts, with_nested_visits
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import count_matrix, select_tokens


def _visit_counts(encoded: EncodedCohort, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
    """Counts the visits of each history that have a code known by its cut, or all of them if none has."""
    cut_of_token, visit_of_token, _ = select_tokens(encoded, cuts)
    cut_of_visit, _ = split_pair_keys(np.unique(pair_keys(cut_of_token, visit_of_token)))
    coded_visits = np.bincount(cut_of_visit, minlength=len(cuts))
    return np.where(coded_visits > 0, coded_visits, cuts.visit - encoded.first_visit[cuts.visit] + 1)


def count_vectors(study: Study, cuts: Cuts) -> sparse.csr_array:
    """Describes each history by counting what is in it. One without a visit gets zeros.

    The columns are log(1 + count) / sqrt(visits) of each code and then of each lab result that training patients have,
    the share of visits with each demographic feature, and log(visits).
    """
    encoded = study.encoded
    has_visit = cuts.visit >= 0
    cuts = with_nested_visits(study.cohort, cuts[has_visit])
    demographic_width, lab_width, _ = encoded.vocabulary.feature_counts
    visits = _visit_counts(encoded, cuts)
    codes_and_labs = sparse.hstack(
        [
            count_matrix(encoded, cuts, encoded.tokens, len(encoded.vocabulary.codes)),
            count_matrix(encoded, cuts, encoded.features["lab"], lab_width),
        ]
    )
    demographics = count_matrix(encoded, cuts, encoded.features["dem"], demographic_width)
    blocks = [
        sparse.diags_array(visits**-0.5) @ codes_and_labs.tocsr().log1p(),
        sparse.diags_array(1 / visits) @ demographics,
        sparse.csr_array(np.log(visits)[:, None]),
    ]
    # The rows go back to their places among all the cuts.
    places = sparse.eye_array(len(has_visit), format="csr")[:, has_visit]
    vectors = (places @ sparse.hstack(blocks, format="csr")).astype(np.float32)
    return with_short_indices(vectors.sorted_indices())


def counts(study: Study) -> Embedder:
    """Offers `count_vectors` as a method."""
    return functools.partial(count_vectors, study)
