"""Cuts histories out of a timeline, as the ragged tables that a batch is packed from."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, UInt32

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.errors import warn
from mpvaa_jax.recipes.history import history_tables
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import TokenFilter, select_tokens, token_bounds

TABLES = ("tokens", "visits", "features", "groups", "classes", "edges", "pairs", "targets")
"""The tables that make up a history, in the order of the columns of `Histories.sizes`."""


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


def warn_about_long(encoded: EncodedCohort, cuts: Cuts) -> None:
    """Warns if any history is longer than `views.max_tokens`, and so loses its earliest visits."""
    lengths = token_bounds(encoded, cuts)
    limit = encoded.config.max_tokens
    too_long = np.count_nonzero(lengths > limit)
    if too_long:
        warn(
            f"{too_long:,} of {len(cuts):,} histories are longer than views.max_tokens ({limit:,}), "
            f"and keep only their latest visits. The longest has {lengths.max():,} codes."
        )


def build_histories(
    encoded: EncodedCohort,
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
        hidden = np.zeros(len(encoded.vocabulary.codes), bool)
    tokens, visits = _number_tokens(encoded, cuts, keep, hidden)
    features = history_tables.known_features(encoded, cuts, visits)
    parts = [
        history_tables.token_table(tokens),
        history_tables.visit_table(visits, len(cuts)),
        history_tables.feature_table(encoded, visits, features),
    ]
    if graphs:
        parts.append(history_tables.graph_tables(encoded, cuts, tokens, visits, features))
    if following is not None:
        parts.append(history_tables.target_table(encoded, following[cuts.visit], hidden))

    columns: dict[str, np.ndarray] = {}
    sizes = np.zeros((len(cuts), len(TABLES)), np.intp)
    for part in parts:
        columns |= part.columns
        for table, row_history in part.row_histories.items():
            sizes[:, TABLES.index(table)] = np.bincount(row_history, minlength=len(cuts))
    patient = encoded.cohort.visit_patient[cuts.visit]
    return Histories(columns, sizes, encoded.patient_hash[patient])


def _number_tokens(
    encoded: EncodedCohort, cuts: Cuts, keep: TokenFilter | None, hidden: Bool[np.ndarray, " codes"]
) -> tuple[history_tables.HistoryTokens, history_tables.Visits]:
    """Selects the tokens, hides codes, and numbers the visits and concepts that are left across the histories."""
    history, cohort_visit, row = select_tokens(encoded, cuts, keep)
    code = encoded.tokens.value[row]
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
    tokens = history_tables.HistoryTokens(history=history, row=row, code=code, visit=visit, concept=concept)
    return tokens, history_tables.Visits(history=visit_history, row=visit_row)


def _distinct_in_order(*keys: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " distinct"]:
    """Picks one row for each combination of the keys, sorted by the first key, then by the second, and so on."""
    order = np.lexsort(keys[::-1])
    sorted_keys = np.stack(keys)[:, order]
    differs_from_previous = np.diff(sorted_keys, prepend=-1).any(axis=0)
    return order[differs_from_previous]
