"""Cuts histories out of a timeline, as the ragged tables that a batch is packed from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, UInt32
from scipy import sparse

from mpvaa_jax.arrays import offsets, pair_keys, spans, split_pair_keys
from mpvaa_jax.batching import tables
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.errors import warn
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.timeline import Timeline

TABLES = ("tokens", "visits", "features", "groups", "classes", "edges", "pairs", "targets")
"""The tables that make up a history, in the order of the columns of `Histories.sizes`."""
TokenFilter = Callable[[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]], Bool[np.ndarray, " tokens"]]
"""Given each token's cut and its row in `timeline.tokens`, says which to keep."""
_FAINTEST_VISIT = 1e-6
"""The least that a visit counts for, however long ago it was."""


@dataclass(frozen=True)
class Histories:
    """Some histories as ragged tables, without padding. `batching/tables.py` describes each table's columns.

    Attributes:
        columns: The columns, keyed `table.column`. A table's rows are in the order of the histories, and are
            numbered across them. A table that was not asked for has no columns.
        sizes: How many rows each history has in each of `TABLES`, [histories, tables].
        patient: A hash of each history's patient's id, [histories].
    """

    columns: dict[str, np.ndarray]
    sizes: Int[np.ndarray, "histories tables"]
    patient: UInt32[np.ndarray, " histories"]

    def __len__(self) -> int:
        return len(self.sizes)


def visits_of(timeline: Timeline, cuts: Cuts) -> tuple[Int[np.ndarray, " visits"], Int[np.ndarray, " visits"]]:
    """Lists the visits of each history, from the patient's first to the cut's.

    Returns for each visit of each history, the cut's number and the row in `cohort.visits`, each [visits].
    """
    return spans(timeline.first_visit[cuts.visit], cuts.visit + 1)


def count_matrix(timeline: Timeline, cuts: Cuts, facts: Facts, columns: int, fade: float = 1.0) -> sparse.csr_array:
    """Counts in how many visits each history has each code or feature. `views.max_tokens` does not apply.

    `facts` is the codes or features of each visit. Only those known by a cut's time count.
    """
    cut, visit = visits_of(timeline, cuts)
    place, fact = facts.known(visit, cuts.time[cut])
    later_visits = cuts.visit[cut] - visit
    visit_weight = np.maximum(fade**later_visits, _FAINTEST_VISIT)
    return sparse.csr_array((visit_weight[place], (cut[place], facts.value[fact])), shape=(len(cuts), columns))


def token_bounds(timeline: Timeline, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
    """Bounds the length of each history from above, without building it."""
    first_token = timeline.tokens.first
    return first_token[cuts.visit + 1] - first_token[timeline.first_visit[cuts.visit]]


def warn_about_long(timeline: Timeline, cuts: Cuts) -> None:
    """Warns if any history is longer than `views.max_tokens`, and so loses its earliest visits."""
    lengths = token_bounds(timeline, cuts)
    limit = timeline.config.max_tokens
    too_long = np.count_nonzero(lengths > limit)
    if too_long:
        warn(
            f"{too_long:,} of {len(cuts):,} histories are longer than views.max_tokens ({limit:,}), "
            f"and keep only their latest visits. The longest has {lengths.max():,} codes."
        )


def select_tokens(
    timeline: Timeline, cuts: Cuts, keep: TokenFilter | None = None
) -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]]:
    """Chooses the tokens that the model reads: those known by the cut's time, as far as they fit.

    A history keeps the latest visits that fit in `views.max_tokens`; a latest visit that alone is longer keeps
    its first codes.

    Returns each token's cut, its row in `cohort.visits` and its row in `timeline.tokens`, each [tokens], sorted in that
    order.
    """
    cut, visit = visits_of(timeline, cuts)
    # A token's `place` is its visit's place in those two arrays.
    place, row = timeline.tokens.known(visit, cuts.time[cut])
    if keep is not None:
        is_kept = keep(cut[place], row)
        place = place[is_kept]
        row = row[is_kept]

    visit_bounds = offsets(np.bincount(place, minlength=len(visit)))
    history_stops = offsets(np.bincount(cut[place], minlength=len(cuts)))[1:]
    history_stop = history_stops[cut[place]]
    limit = timeline.config.max_tokens
    visit_fits = history_stop - visit_bounds[place] <= limit
    in_latest_visit = visit_bounds[place + 1] == history_stop
    is_early_in_visit = np.arange(len(row)) - visit_bounds[place] < limit
    fits = visit_fits | (in_latest_visit & is_early_in_visit)
    return cut[place][fits], visit[place][fits], row[fits]


def build_histories(
    timeline: Timeline,
    cuts: Cuts,
    *,
    graphs: bool = True,
    following: Int[np.ndarray, " visits"] | None = None,
    keep: TokenFilter | None = None,
    hidden: Bool[np.ndarray, " codes"] | None = None,
) -> Histories:
    """Builds all the tables of some histories at once.

    `cuts` says where the histories end. Every cut must have a code. `following` is what `next_visits` gives, [visits].
    With it, the codes of each history's next visit come along as the table of targets. `keep` leaves out some tokens.
    Each history must keep at least one.
    """
    if hidden is None:
        hidden = np.zeros(len(timeline.vocabulary.codes), bool)
    tokens, visits = _number_tokens(timeline, cuts, keep, hidden)
    features = tables.known_features(timeline, cuts, visits)
    parts = [
        tables.token_table(tokens),
        tables.visit_table(visits, len(cuts)),
        tables.feature_table(timeline, visits, features),
    ]
    if graphs:
        parts.append(tables.graph_tables(timeline, cuts, tokens, visits, features))
    if following is not None:
        parts.append(tables.target_table(timeline, following[cuts.visit], hidden))

    columns: dict[str, np.ndarray] = {}
    sizes = np.zeros((len(cuts), len(TABLES)), np.intp)
    for part in parts:
        columns |= part.columns
        for table, row_history in part.row_histories.items():
            sizes[:, TABLES.index(table)] = np.bincount(row_history, minlength=len(cuts))
    patient = timeline.cohort.visit_patient[cuts.visit]
    return Histories(columns, sizes, timeline.patient_hash[patient])


def _number_tokens(
    timeline: Timeline, cuts: Cuts, keep: TokenFilter | None, hidden: Bool[np.ndarray, " codes"]
) -> tuple[tables.Tokens, tables.Visits]:
    """Selects the tokens, hides codes, and numbers the visits and concepts that are left across the histories."""
    history, cohort_visit, row = select_tokens(timeline, cuts, keep)
    code = timeline.tokens.value[row]
    if hidden[code].any():
        code = np.where(hidden[code], 0, code)
        # A visit holds the unknown code once and first, as it would if the vocabulary lacked the hidden codes.
        kept = _distinct_in_order(history, cohort_visit, code)
        history = history[kept]
        cohort_visit = cohort_visit[kept]
        row = row[kept]
        code = code[kept]
    visit, visit_keys = pd.factorize(pair_keys(history, cohort_visit))
    visit_history, visit_row = split_pair_keys(visit_keys)
    concept, _ = pd.factorize(pair_keys(history, code))
    tokens = tables.Tokens(history=history, row=row, code=code, visit=visit, concept=concept)
    return tokens, tables.Visits(history=visit_history, row=visit_row)


def _distinct_in_order(*keys: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " distinct"]:
    """Picks one row for each combination of the keys, sorted by the first key, then by the second, and so on."""
    order = np.lexsort(keys[::-1])
    sorted_keys = np.stack(keys)[:, order]
    differs_from_previous = np.diff(sorted_keys, prepend=-1).any(axis=0)
    return order[differs_from_previous]
