"""Visits as multi-hot rows: the batches that baselines train on, and the histories that they then embed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.arrays import incidence, offsets, pair_keys, split_pair_keys
from mpvaa_jax.errors import InputError
from mpvaa_jax.tasks.study import Embedder, Study
from mpvaa_jax.views.cuts import Cuts, next_visits
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import select_tokens

Requirement = Literal["a code", "a next visit", "two codes"]
"""What a visit must have to be drawn, in the words of the error that says that none has it."""

_CUTS_AT_ONCE = 2048


class CodedVisits:
    """Every visit's codes and neighbours. A visit is known by its row in `cohort.visits`, and -1 is no visit.

    Attributes:
        codes: A sparse matrix with 1 where a visit has a code, [visits, codes].
        code_count: How many codes the vocabulary has.
        next: For each visit, the patient's next one that has a code, [visits].
        previous: For each visit with a code, the patient's previous one that has a code, [visits].
    """

    def __init__(self, study: Study) -> None:
        cohort = study.cohort
        tokens = study.encoded.tokens
        self.code_count = len(study.encoded.vocabulary.codes)
        self.codes = incidence(tokens.owner, tokens.value, (len(cohort.visits), self.code_count))

        self.next = next_visits(cohort)
        self.previous = np.full(len(self.next), -1)
        followed = np.flatnonzero(cohort.coded & (self.next >= 0))
        self.previous[self.next[followed]] = followed

        visit_part = study.parts[cohort.visit_patient]
        self._of_part = {part: np.flatnonzero(cohort.coded & (visit_part == part)) for part in ("train", "validation")}
        self._candidates: dict[tuple[str, Requirement], np.ndarray] = {}

    @classmethod
    def of(cls, study: Study) -> "CodedVisits":
        """Gives a study's visits, which are built once for all its methods."""
        return study.once("visits", lambda: cls(study))

    def training_codes(self) -> sparse.csr_array:
        """Selects the training patients' visits that have a code."""
        return self.codes[self._of_part["train"]]

    def draw(
        self, rng: np.random.Generator, part: str, size: int, having: Requirement = "a code"
    ) -> Int[np.ndarray, " size"]:
        """Draws visits, with replacement."""
        if (part, having) not in self._candidates:
            self._candidates[part, having] = self._find_candidates(part, having)
        candidates = self._candidates[part, having]
        if not len(candidates):
            raise InputError(f"no {part} visit has {having}")
        return rng.choice(candidates, size)

    def _find_candidates(self, part: str, having: Requirement) -> Int[np.ndarray, " candidates"]:
        rows = self._of_part[part]
        if having == "a next visit":
            return rows[self.next[rows] >= 0]
        if having == "two codes":
            return rows[self._lengths(rows) > 1]
        return rows

    def _lengths(self, rows: Int[np.ndarray, " visits"]) -> Int[np.ndarray, " visits"]:
        """Counts the codes of some visits."""
        return self.codes.indptr[rows + 1] - self.codes.indptr[rows]

    def draw_code_pairs(
        self, rng: np.random.Generator, part: str, size: int
    ) -> tuple[Int[np.ndarray, " size"], Int[np.ndarray, " size"]]:
        """Draws target codes, each with another code of its visit. Codes have no order, so the visit is the window."""
        rows = self.draw(rng, part, size, having="two codes")
        lengths = self._lengths(rows)
        target_places = rng.integers(lengths)
        # Less than a full turn around the visit never comes back to the target.
        context_places = (target_places + rng.integers(1, lengths)) % lengths
        starts = self.codes.indptr[rows]
        return self.codes.indices[starts + target_places], self.codes.indices[starts + context_places]

    def multi_hot(self, rows: Int[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape codes"]:
        """Writes some visits' codes out as dense rows of 1 and 0. Visit -1 has none."""
        dense_rows = self.codes[rows.ravel()].toarray().reshape(*rows.shape, -1)
        dense_rows[rows < 0] = 0
        return dense_rows

    def leading_up_to(self, rows: Int[np.ndarray, " batch"], length: int) -> Int[np.ndarray, "batch length"]:
        """Lists the latest visits up to each of these in order of time, padded at the front with -1."""
        latest_first = [rows]
        for _ in range(length - 1):
            later = latest_first[-1]
            latest_first.append(np.where(later >= 0, self.previous[later], -1))
        return np.stack(latest_first[::-1], axis=1)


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


def _known_visits(encoded: EncodedCohort, cuts: Cuts) -> KnownVisits:
    """Gathers the histories' tokens into visits. A visit that is in several histories gets a row for each."""
    token_cut, token_visit, token_row = select_tokens(encoded, cuts)
    keys, token_place = np.unique(pair_keys(token_cut, token_visit), return_inverse=True)
    cut, visit = split_pair_keys(keys)
    codes = incidence(token_place, encoded.tokens.value[token_row], (len(keys), len(encoded.vocabulary.codes)))
    return KnownVisits(codes, visit, bounds=offsets(np.bincount(cut)))


def from_known_visits(study: Study, embed: Callable[[KnownVisits], Float[np.ndarray, "cuts width"]]) -> Embedder:
    """Makes an embedder of histories that have a code. It takes a few thousand at a time, to bound its memory."""

    def embed_chunk(cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
        return embed(_known_visits(study.encoded, cuts)).astype(np.float32)

    def embedder(cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
        starts = range(0, len(cuts), _CUTS_AT_ONCE)
        return np.concatenate([embed_chunk(cuts[start : start + _CUTS_AT_ONCE]) for start in starts])

    return embedder


def from_code_vectors(study: Study, vectors: Float[np.ndarray, "codes width"]) -> Embedder:
    """Makes an embedder for which a visit is the sum of its codes, and a history is the mean of its visits."""
    return from_known_visits(study, lambda known: known.history_means(known.codes @ vectors))
