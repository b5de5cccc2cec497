"""Turns what a baseline has learned about codes or visits into an `Embedder` of histories."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.arrays import offsets, pair_keys, split_pair_keys
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.batching.graphs import incidence
from mpvaa_jax.batching.histories import select_tokens
from mpvaa_jax.views.timeline import Timeline

_CUTS_AT_ONCE = 2048


@dataclass(frozen=True)
class KnownVisits:
    """The visits of some histories, history by history and in order of time, as far as known by their cuts.

    Attributes:
        codes: A sparse matrix with 1 where a visit's code was known by the cut, [visits, codes].
        visit: Each visit's row in `cohort.visits`, [visits].
        bounds: Where each history's visits start, followed by their total, [cuts + 1].
    """

    codes: sparse.csr_array
    visit: Int[np.ndarray, " visits"]
    bounds: Int[np.ndarray, " bounds"]

    def history_means(self, vectors: Float[np.ndarray, "visits width"]) -> Float[np.ndarray, "cuts width"]:
        """Averages the visits of each history."""
        sums = np.add.reduceat(vectors, self.bounds[:-1])
        visit_counts = np.diff(self.bounds)
        return sums / visit_counts[:, None]


def _known_visits(timeline: Timeline, cuts: Cuts) -> KnownVisits:
    """Gathers the histories' tokens into visits. A visit that is in several histories gets a row for each."""
    token_cut, token_visit, token_row = select_tokens(timeline, cuts)
    keys, token_place = np.unique(pair_keys(token_cut, token_visit), return_inverse=True)
    cut, visit = split_pair_keys(keys)
    codes = incidence(token_place, timeline.tokens.value[token_row], (len(keys), len(timeline.vocabulary.codes)))
    return KnownVisits(codes, visit, bounds=offsets(np.bincount(cut)))


def from_known_visits(study: Study, embed: Callable[[KnownVisits], Float[np.ndarray, "cuts width"]]) -> Embedder:
    """Makes an embedder that works through its cuts a few thousand at a time, which bounds its memory.

    `embed` gives the vectors of some histories, [cuts, width]. Returns the embedder. Each of its cuts must have a code.
    """

    def embed_chunk(cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
        return embed(_known_visits(study.timeline, cuts)).astype(np.float32)

    def embedder(cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
        starts = range(0, len(cuts), _CUTS_AT_ONCE)
        return np.concatenate([embed_chunk(cuts[start : start + _CUTS_AT_ONCE]) for start in starts])

    return embedder


def from_code_vectors(study: Study, vectors: Float[np.ndarray, "codes width"]) -> Embedder:
    """Makes an embedder for which a visit is the sum of its codes, and a history is the mean of its visits."""
    return from_known_visits(study, lambda known: known.history_means(known.codes @ vectors))
