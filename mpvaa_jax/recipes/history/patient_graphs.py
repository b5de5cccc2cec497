"""Per-patient graphs (§2.1.2, eq. 2, and the Â of eq. 3), for many histories at once and without any N×N matrix.

A *concept* is a node of a history's graph: one of its codes, in however many visits. A joins the concepts that
share a visit, and a view's X holds the Dice similarity of the concepts' features.

Concepts that occur in the same set of visits have the same neighbours: they form a *group*, and eq. 3
gives them one vector. Within a group, a concept that the notes mention has features of its own, and the
rest share theirs: each such set is a *class*. So X is constant on classes, and Â on groups.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from mpvaa_jax.arrays import binary, incidence, offsets, pair_keys, spans
from mpvaa_jax.config import VIEWS, View

Pairs = tuple[Int[np.ndarray, " _pairs"], Int[np.ndarray, " _pairs"]]
"""The first and the second numbers of some pairs, as two arrays of one length."""


@dataclass(frozen=True)
class Graphs:
    """The graphs of some histories. Groups and classes are numbered across them, in the order of the histories.

    Attributes:
        token_group: The group of each token's concept, [tokens].
        token_class: The class of each token's concept, [tokens].
        group_history: Each group's history, [groups].
        group_size: How many concepts each group has, [groups].
        class_history: Each class's history, [classes].
        edges: The receiving and the sending group of each edge, self-edges included, each [edges].
        edge_weight: The entry of Â = D^-1/2 (A + I) D^-1/2 for any two concepts of those groups, [edges].
        pairs: Every group with every class of the same history, each [pairs].
        similarity: The sum of X[i, j] over the group's concepts i, for any concept j of the class, [pairs, views].
    """

    token_group: Int[np.ndarray, " tokens"]
    token_class: Int[np.ndarray, " tokens"]
    group_history: Int[np.ndarray, " groups"]
    group_size: Float[np.ndarray, " groups"]
    class_history: Int[np.ndarray, " classes"]
    edges: Pairs
    edge_weight: Float[np.ndarray, " edges"]
    pairs: Pairs
    similarity: Float[np.ndarray, "pairs views"]


class _Groups(NamedTuple):
    of_concept: Int[np.ndarray, " concepts"]
    history: Int[np.ndarray, " groups"]
    size: Float[np.ndarray, " groups"]
    visits: sparse.csr_array
    """Which visits each group occurs in, [groups, visits]."""


class _Classes(NamedTuple):
    of_concept: Int[np.ndarray, " concepts"]
    history: Int[np.ndarray, " classes"]
    group: Int[np.ndarray, " classes"]
    is_mentioned: Bool[np.ndarray, " classes"]
    in_group: sparse.csr_array
    """Which classes each group has, [groups, classes]."""


class _ViewSimilarity(NamedTuple):
    sums: sparse.sparray
    """One view's part of `Graphs.similarity`, [groups, classes]."""
    is_featureless: Bool[np.ndarray, " classes"]


def build_graphs(
    visit_history: Int[np.ndarray, " visits"],
    token_visit: Int[np.ndarray, " tokens"],
    token_concept: Int[np.ndarray, " tokens"],
    dem: Pairs,
    lab: Pairs,
    contexts: Pairs,
) -> Graphs:
    """Builds the graph of each of some histories.

    Examples:
        One history has two visits. Concepts 0 and 1 are in the first alone, and concept 2 is in both.

        >>> no_pairs = (np.zeros(0, int), np.zeros(0, int))
        >>> graphs = build_graphs(
        ...     visit_history=np.array([0, 0]),
        ...     token_visit=np.array([0, 0, 0, 1]),
        ...     token_concept=np.array([0, 1, 2, 2]),
        ...     dem=no_pairs,
        ...     lab=no_pairs,
        ...     contexts=no_pairs,
        ... )
        >>> graphs.token_group.tolist(), graphs.group_size.tolist()
        ([0, 0, 1, 1], [2.0, 1.0])
    """
    history_count = int(visit_history[-1]) + 1
    concept_history = visit_history[token_visit[_first_rows(token_concept)]]
    context_token, context_term = contexts
    context_concept = token_concept[context_token]
    groups = _find_groups(concept_history, token_concept, token_visit, len(visit_history))
    classes = _find_classes(concept_history, groups, context_concept)
    edges, edge_weight = _normalised_adjacency(groups)

    table = _SimilarityTable(groups, classes, history_count)
    table.fill("dem", _visit_similarity(groups, classes, visit_history, dem))
    table.fill("lab", _visit_similarity(groups, classes, visit_history, lab))
    visit_terms = (token_visit[context_token], context_term)
    table.fill("notes", _note_similarity(groups, classes, visit_history, visit_terms, context_concept))

    return Graphs(
        token_group=groups.of_concept[token_concept],
        token_class=classes.of_concept[token_concept],
        group_history=groups.history,
        group_size=groups.size,
        class_history=classes.history,
        edges=edges,
        edge_weight=edge_weight,
        pairs=table.pairs,
        similarity=table.similarity,
    )


def _first_rows(number: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " numbers"]:
    """Finds where each number first occurs, given that they are numbered in that order."""
    highest_so_far = np.maximum.accumulate(number)
    return np.flatnonzero(np.diff(highest_so_far, prepend=-1))


def _find_groups(
    concept_history: Int[np.ndarray, " concepts"],
    token_concept: Int[np.ndarray, " tokens"],
    token_visit: Int[np.ndarray, " tokens"],
    visit_count: int,
) -> _Groups:
    """Puts together the concepts that occur in the same set of visits."""
    # A sum of random 64-bit numbers, one a visit, names a set of visits.
    visit_signature = np.random.default_rng(0).integers(2**64, size=visit_count, dtype=np.uint64)
    concept_signature = np.zeros(len(concept_history), np.uint64)
    np.add.at(concept_signature, token_concept, visit_signature[token_visit])
    concept_group, _ = pd.factorize(concept_signature)
    group_history = concept_history[_first_rows(concept_group)]
    return _Groups(
        of_concept=concept_group,
        history=group_history,
        size=np.bincount(concept_group).astype(np.float32),
        visits=incidence(concept_group[token_concept], token_visit, (len(group_history), visit_count)),
    )


def _find_classes(
    concept_history: Int[np.ndarray, " concepts"], groups: _Groups, context_concept: Int[np.ndarray, " contexts"]
) -> _Classes:
    """Splits each group into a class for each concept that has a context, and one class for the rest."""
    concept_count = len(concept_history)
    group_count = len(groups.history)
    is_mentioned = np.bincount(context_concept, minlength=concept_count) > 0
    unshared_label = group_count + np.arange(concept_count)
    concept_class, _ = pd.factorize(np.where(is_mentioned, unshared_label, groups.of_concept))
    first_concept = _first_rows(concept_class)
    class_count = len(first_concept)
    class_group = groups.of_concept[first_concept]
    return _Classes(
        of_concept=concept_class,
        history=concept_history[first_concept],
        group=class_group,
        is_mentioned=is_mentioned[first_concept],
        in_group=incidence(class_group, np.arange(class_count), (group_count, class_count)),
    )


def _normalised_adjacency(groups: _Groups) -> tuple[Pairs, Float[np.ndarray, " edges"]]:
    """Gives the receivers and senders of Â, and its entries. A group shares a visit with itself, which adds I."""
    adjacency = binary(groups.visits @ groups.visits.T)
    degree = adjacency @ groups.size
    scale = degree**-0.5
    edges = adjacency.tocoo()
    return (edges.row, edges.col), scale[edges.row] * scale[edges.col]


def _dice(features: sparse.csr_array) -> sparse.coo_array:
    """Computes eq. 2 between rows. Rows of different histories share no column, and so get no entry."""
    shared = (features @ features.T).tocoo()
    feature_counts = np.diff(features.indptr)
    shared.data = 2 * shared.data / (feature_counts[shared.row] + feature_counts[shared.col])
    return shared


def _group_features(
    groups: _Groups, visit_history: Int[np.ndarray, " visits"], visit_features: Pairs
) -> tuple[sparse.csr_array, Int[np.ndarray, " pairs"]]:
    """Gives each group the features of its visits, [groups, columns], and says which column each pair went to."""
    visit, feature = visit_features
    # A feature has a column of its own in each history, so that one product compares within all histories at once.
    column, column_keys = pd.factorize(pair_keys(visit_history[visit], feature))
    by_visit = incidence(visit, column, (len(visit_history), len(column_keys)))
    return binary(groups.visits @ by_visit), column


def _visit_similarity(
    groups: _Groups, classes: _Classes, visit_history: Int[np.ndarray, " visits"], visit_features: Pairs
) -> _ViewSimilarity:
    """Computes X for a view in which a concept has the features of its visits, as the rest of its group does."""
    features, _ = _group_features(groups, visit_history, visit_features)
    sums = _dice(features).multiply(groups.size[:, None]) @ classes.in_group
    feature_counts = np.diff(features.indptr)
    return _ViewSimilarity(sums, is_featureless=feature_counts[classes.group] == 0)


def _note_similarity(
    groups: _Groups,
    classes: _Classes,
    visit_history: Int[np.ndarray, " visits"],
    visit_terms: Pairs,
    context_concept: Int[np.ndarray, " contexts"],
) -> _ViewSimilarity:
    """Computes X for the notes. Each pair of a visit and a term is in the context of that `context_concept`."""
    group_terms, column = _group_features(groups, visit_history, visit_terms)
    group_count, column_count = group_terms.shape
    class_count = len(classes.group)
    mention_terms = incidence(classes.of_concept[context_concept], column, (class_count, column_count))
    # A code with no mention takes the contexts of the codes that share its visits.
    unmentioned = np.flatnonzero(~classes.is_mentioned)
    borrows_from = incidence(unmentioned, classes.group[unmentioned], (class_count, group_count))
    features = binary(borrows_from @ group_terms + mention_terms)

    class_size = np.bincount(classes.of_concept)
    sums = classes.in_group.multiply(class_size) @ _dice(features)
    return _ViewSimilarity(sums, is_featureless=np.diff(features.indptr) == 0)


class _SimilarityTable:
    """Holds `Graphs.pairs` and `Graphs.similarity` while the views are filled in."""

    def __init__(self, groups: _Groups, classes: _Classes, history_count: int) -> None:
        self._class_group = classes.group
        class_bounds = offsets(np.bincount(classes.history, minlength=history_count))
        first_class = class_bounds[groups.history]
        stop_class = class_bounds[groups.history + 1]
        pair_group, pair_class = spans(first_class, stop_class)
        self.pairs = (pair_group, pair_class)
        self.similarity = np.zeros((len(pair_group), len(VIEWS)), np.float32)
        # The pair of a group and a class is row `_shift[group] + class`.
        self._shift = offsets(stop_class - first_class)[:-1] - first_class

    def fill(self, view: View, similarity: _ViewSimilarity) -> None:
        column = VIEWS.index(view)
        sums = similarity.sums.tocoo()
        self.similarity[self._shift[sums.row] + sums.col, column] = sums.data
        # Dice of two empty sets is 0, but a concept is always like itself.
        featureless = np.flatnonzero(similarity.is_featureless)
        self.similarity[self._shift[self._class_group[featureless]] + featureless, column] = 1
