"""The steps of `build_histories`: each makes some of the tables that the histories consist of.

A table's rows are in the order of the histories, and are numbered across them. A column that points into another
table, as `tokens.visit` does, holds those numbers.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.config import VIEWS, View
from mpvaa_jax.recipes.history.patient_graphs import Pairs, build_graphs
from mpvaa_jax.views import demographics
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort


class HistoryTokens(NamedTuple):
    """The tokens of some histories, sorted by history, then visit, then code.

    Attributes:
        history: Each token's history, [tokens].
        row: Its row in `encoded.tokens`, [tokens].
        code: Its code, which is 0 if that is unknown or hidden, [tokens].
        visit: Its visit, as a place in `Visits`, [tokens].
        concept: A number that the tokens of one code in one history share, in order of first occurrence, [tokens].
    """

    history: Int[np.ndarray, " tokens"]
    row: Int[np.ndarray, " tokens"]
    code: Int[np.ndarray, " tokens"]
    visit: Int[np.ndarray, " tokens"]
    concept: Int[np.ndarray, " tokens"]


class Visits(NamedTuple):
    """The visits that have a token. A visit that is in several of the histories is listed once for each.

    Attributes:
        history: Each visit's history, in rising order, [visits].
        row: Its row in `cohort.visits`, [visits].
    """

    history: Int[np.ndarray, " visits"]
    row: Int[np.ndarray, " visits"]


class Tables(NamedTuple):
    """What one step adds to the histories.

    Attributes:
        columns: The new columns, keyed `table.column`.
        row_histories: For each new table, the history of each of its rows, from which its sizes are counted.
    """

    columns: dict[str, np.ndarray]
    row_histories: dict[str, np.ndarray]


def token_table(tokens: HistoryTokens) -> Tables:
    """Makes the table of tokens."""
    concept_counts = np.bincount(tokens.concept)
    columns = {
        "tokens.code": tokens.code,
        "tokens.visit": tokens.visit,
        "tokens.repeats": concept_counts[tokens.concept],
    }
    return Tables(columns, {"tokens": tokens.history})


def visit_table(visits: Visits, history_count: int) -> Tables:
    """Makes the table of visits."""
    visit_counts = np.bincount(visits.history, minlength=history_count)
    latest_visit = offsets(visit_counts)[1:] - 1
    recency = latest_visit[visits.history] - np.arange(len(visits.history))
    return Tables({"visits.recency": recency}, {"visits": visits.history})


def known_features(encoded: EncodedCohort, cuts: Cuts, visits: Visits) -> dict[View, Pairs]:
    """Pairs places in `visits` with the features that were known when their history was cut, for each view."""
    cut_time = cuts.time[visits.history]
    features = {}
    for view in VIEWS:
        facts = encoded.features[view]
        visit, fact = facts.known(visits.row, cut_time)
        features[view] = (visit, facts.value[fact])
    return features


def feature_table(encoded: EncodedCohort, visits: Visits, features: dict[View, Pairs]) -> Tables:
    """Makes the table of features, in which the three views are together."""
    first_id = offsets(np.array(encoded.vocabulary.feature_counts))
    visit_by_view = []
    id_by_view = []
    weight_by_view = []
    for number, view in enumerate(VIEWS):
        visit, feature = features[view]
        visit_by_view.append(visit)
        id_by_view.append(feature + first_id[number])
        weight_by_view.append(np.bincount(visit)[visit] ** -0.5)
    view_sizes = [len(visit) for visit in visit_by_view]

    visit = np.concatenate(visit_by_view)
    history = visits.history[visit]
    by_history = np.argsort(history, kind="stable")
    columns = {
        "features.visit": visit[by_history],
        "features.view": np.repeat(np.arange(len(VIEWS)), view_sizes)[by_history],
        "features.id": np.concatenate(id_by_view)[by_history],
        "features.weight": np.concatenate(weight_by_view)[by_history],
    }
    return Tables(columns, {"features": history})


def graph_tables(
    encoded: EncodedCohort, cuts: Cuts, tokens: HistoryTokens, visits: Visits, features: dict[View, Pairs]
) -> Tables:
    """Makes the tables of the histories' graphs."""
    dem_visit, dem_feature = features["dem"]
    is_published = dem_feature < demographics.dice_features(encoded.config)
    dem = (dem_visit[is_published], dem_feature[is_published])

    token, fact = encoded.contexts.known(tokens.row, cuts.time[tokens.history])
    is_known_code = tokens.code[token] > 0  # No note can mention the unknown code.
    contexts = (token[is_known_code], encoded.contexts.value[fact[is_known_code]])

    graphs = build_graphs(visits.history, tokens.visit, tokens.concept, dem, features["lab"], contexts)
    receiver, sender = graphs.edges
    pair_group, pair_class = graphs.pairs
    columns = {
        "tokens.group": graphs.token_group,
        "tokens.class": graphs.token_class,
        "groups.size": graphs.group_size,
        "edges.receiver": receiver,
        "edges.sender": sender,
        "edges.weight": graphs.edge_weight,
        "pairs.group": pair_group,
        "pairs.class": pair_class,
        "pairs.weight": graphs.similarity,
    }
    row_histories = {
        "groups": graphs.group_history,
        "classes": graphs.class_history,
        "edges": graphs.group_history[receiver],
        "pairs": graphs.group_history[pair_group],
    }
    return Tables(columns, row_histories)


def target_table(
    encoded: EncodedCohort, next_visit: Int[np.ndarray, " histories"], hidden: Bool[np.ndarray, " codes"]
) -> Tables:
    """Makes the table of what each history is trained to predict."""
    with_next_visit = np.flatnonzero(next_visit >= 0)
    any_time = np.full(len(with_next_visit), np.inf)
    place, fact = encoded.tokens.known(next_visit[with_next_visit], any_time)
    code = encoded.tokens.value[fact]
    return Tables({"targets.code": np.where(hidden[code], 0, code)}, {"targets": with_next_visit[place]})
