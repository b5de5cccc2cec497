"""Per-patient graphs (§2.1.2, eq. 2), for many histories at once and without any N×N matrix.

Concepts that occur in the same set of visits have the same neighbours: they form a *group*, and eq. 3
gives them one vector. Within a group, a concept that the notes mention has features of its own, and the
rest share theirs: each such set is a *class*. So X is constant on classes, and Â on groups.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.arrays import offsets, spans

Pairs = tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]


@dataclass(frozen=True)
class Graphs:
    """Groups and classes are numbered across histories, in the order of the histories."""

    token_group: Int[np.ndarray, " tokens"]
    token_class: Int[np.ndarray, " tokens"]
    group_history: Int[np.ndarray, " groups"]
    group_size: Float[np.ndarray, " groups"]
    class_history: Int[np.ndarray, " classes"]
    edges: Pairs
    """Receiving and sending group, self-edges included."""
    edge_weight: Float[np.ndarray, " edges"]
    """The entry of D^-1/2 (A + I) D^-1/2."""
    pairs: Pairs
    """Every group and class of one history."""
    similarity: Float[np.ndarray, "pairs views"]
    """The sum of X[i, j] over the group's concepts i, for any concept j of the class."""


def incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return binary(sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape))


def binary(matrix: sparse.sparray) -> sparse.csr_array:
    matrix = matrix.tocsr()
    matrix.data[:] = 1
    return matrix


def _dice(features: sparse.csr_array) -> sparse.coo_array:
    """Eq. 2 between rows. Rows of different histories share no column, and so get no entry."""
    shared = (features @ features.T).tocoo()
    size = np.diff(features.indptr)
    shared.data = 2 * shared.data / (size[shared.row] + size[shared.col])
    return shared


def _first_rows(number: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " numbers"]:
    """Where each number first occurs, given that they are numbered in that order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(number), prepend=-1))


def build_graphs(
    visit_history: Int[np.ndarray, " visits"],
    token_visit: Int[np.ndarray, " tokens"],
    token_concept: Int[np.ndarray, " tokens"],
    dem: Pairs,
    lab: Pairs,
    contexts: Pairs,
) -> Graphs:
    """`dem` and `lab` pair visits with features, and `contexts` tokens with note terms.

    Concepts are numbered across histories in order of first occurrence.
    """
    visits, histories = len(visit_history), int(visit_history[-1]) + 1
    concept_history = visit_history[token_visit[_first_rows(token_concept)]]
    concepts = len(concept_history)

    # A sum of random 64-bit numbers, one a visit, names a set of visits.
    signature = np.zeros(concepts, np.uint64)
    np.add.at(
        signature,
        token_concept,
        np.random.default_rng(0).integers(2**64, size=visits, dtype=np.uint64)[token_visit],
    )
    concept_group = pd.factorize(signature)[0]
    group_history = concept_history[_first_rows(concept_group)]
    groups, group_size = len(group_history), np.bincount(concept_group).astype(np.float32)
    membership = incidence(concept_group[token_concept], token_visit, (groups, visits))
    adjacency = binary(membership @ membership.T)
    scale = (adjacency @ group_size) ** -0.5
    edges = adjacency.tocoo()

    context_concept = token_concept[contexts[0]]
    mentioned = np.bincount(context_concept, minlength=concepts) > 0
    concept_class = pd.factorize(np.where(mentioned, groups + np.arange(concepts), concept_group))[0]
    example = _first_rows(concept_class)
    class_history, class_group, classes = concept_history[example], concept_group[example], len(example)

    first_class = offsets(np.bincount(class_history, minlength=histories))
    pair_group, pair_class = spans(first_class[group_history], first_class[group_history + 1])
    pair_start = offsets(np.diff(first_class)[group_history])[:-1] - first_class[group_history]

    def by_visit(visit: np.ndarray, feature: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        column, unique = pd.factorize((visit_history[visit] << 32) | feature)
        return column, binary(membership @ incidence(visit, column, (visits, len(unique))))

    similarity = np.zeros((len(pair_group), 3), np.float32)

    def fill(view: int, sums: sparse.sparray, featureless: np.ndarray) -> None:
        sums = sums.tocoo()
        similarity[pair_start[sums.row] + sums.col, view] = sums.data
        # Dice of two empty sets is 0, but a concept is always like itself.
        lone = np.flatnonzero(featureless)
        similarity[pair_start[class_group[lone]] + lone, view] = 1

    spread = incidence(class_group, np.arange(classes), (groups, classes))
    for view, (visit, feature) in enumerate((dem, lab)):
        features = by_visit(visit, feature)[1]
        fill(
            view,
            _dice(features).multiply(group_size[:, None]) @ spread,
            np.diff(features.indptr)[class_group] == 0,
        )

    # A code with no mention takes the contexts of the codes that share its visits.
    column, around = by_visit(token_visit[contexts[0]], contexts[1])
    silent = np.flatnonzero(~mentioned[example])
    features = binary(
        incidence(silent, class_group[silent], (classes, groups)) @ around
        + incidence(concept_class[context_concept], column, (classes, around.shape[1]))
    )
    fill(2, spread.multiply(np.bincount(concept_class)) @ _dice(features), np.diff(features.indptr) == 0)

    return Graphs(
        token_group=concept_group[token_concept],
        token_class=concept_class[token_concept],
        group_history=group_history,
        group_size=group_size,
        class_history=class_history,
        edges=(edges.row, edges.col),
        edge_weight=scale[edges.row] * scale[edges.col],
        pairs=(pair_group, pair_class),
        similarity=similarity,
    )
