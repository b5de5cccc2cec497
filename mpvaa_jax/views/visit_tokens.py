"""Counts and selects the codes of the visits in each history, for the history network, the floors and the baselines."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.facts import Facts

TokenFilter = Callable[[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]], Bool[np.ndarray, " tokens"]]
"""Given each token's cut and its row in `encoded.tokens`, says which to keep."""
_FAINTEST_VISIT = 1e-6
"""The least that a visit counts for, however long ago it was."""


def visits_of(encoded: EncodedCohort, cuts: Cuts) -> tuple[Int[np.ndarray, " visits"], Int[np.ndarray, " visits"]]:
    """Lists each history's visits, from the patient's first to the cut's, as the cut's number and the visit's row."""
    return spans(encoded.first_visit[cuts.visit], cuts.visit + 1)


def count_matrix(encoded: EncodedCohort, cuts: Cuts, facts: Facts, columns: int, fade: float = 1.0) -> sparse.csr_array:
    """Counts in how many visits each history has each code or feature. `views.max_tokens` does not apply.

    `facts` is the codes or features of each visit. Only those known by a cut's time count.
    """
    cut, visit = visits_of(encoded, cuts)
    place, fact = facts.known(visit, cuts.time[cut])
    later_visits = cuts.visit[cut] - visit
    visit_weight = np.maximum(fade**later_visits, _FAINTEST_VISIT)
    return sparse.csr_array((visit_weight[place], (cut[place], facts.value[fact])), shape=(len(cuts), columns))


def token_bounds(encoded: EncodedCohort, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
    """Bounds the length of each history from above, without building it."""
    first_token = encoded.tokens.first
    return first_token[cuts.visit + 1] - first_token[encoded.first_visit[cuts.visit]]


def select_tokens(
    encoded: EncodedCohort, cuts: Cuts, keep: TokenFilter | None = None
) -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]]:
    """Chooses the tokens that the model reads: those known by the cut's time, as far as they fit.

    A history keeps the latest visits that fit in `views.max_tokens`; a latest visit that alone is longer keeps
    its first codes.

    Returns each token's cut, its row in `cohort.visits` and its row in `encoded.tokens`, each [tokens], sorted in that
    order.
    """
    cut, visit = visits_of(encoded, cuts)
    # A token's `place` is its visit's place in those two arrays.
    place, row = encoded.tokens.known(visit, cuts.time[cut])
    if keep is not None:
        is_kept = keep(cut[place], row)
        place = place[is_kept]
        row = row[is_kept]

    visit_bounds = offsets(np.bincount(place, minlength=len(visit)))
    history_stops = offsets(np.bincount(cut[place], minlength=len(cuts)))[1:]
    history_stop = history_stops[cut[place]]
    limit = encoded.config.max_tokens
    visit_fits = history_stop - visit_bounds[place] <= limit
    in_latest_visit = visit_bounds[place + 1] == history_stop
    is_early_in_visit = np.arange(len(row)) - visit_bounds[place] < limit
    fits = visit_fits | (in_latest_visit & is_early_in_visit)
    return cut[place][fits], visit[place][fits], row[fits]
