"""Visits as multi-hot rows, from which the baselines draw their training batches."""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import next_visits
from mpvaa_jax.batching.graphs import incidence
from mpvaa_jax.errors import InputError

Requirement = Literal["a code", "a next visit", "two codes"]
"""What a visit must have to be drawn, in the words of the error that says that none has it."""


class Visits:
    """Every visit's codes and neighbours. A visit is known by its row in `cohort.visits`, and -1 is no visit.

    Attributes:
        codes: A sparse matrix with 1 where a visit has a code, [visits, codes].
        code_count: How many codes the vocabulary has.
        next: For each visit, the patient's next one that has a code, [visits].
        previous: For each visit with a code, the patient's previous one that has a code, [visits].
    """

    def __init__(self, study: Study) -> None:
        cohort = study.cohort
        tokens = study.timeline.tokens
        self.code_count = len(study.timeline.vocabulary.codes)
        self.codes = incidence(tokens.owner, tokens.value, (len(cohort.visits), self.code_count))

        self.next = next_visits(cohort)
        self.previous = np.full(len(self.next), -1)
        followed = np.flatnonzero(cohort.coded & (self.next >= 0))
        self.previous[self.next[followed]] = followed

        visit_part = study.parts[cohort.visit_patient]
        self._of_part = {part: np.flatnonzero(cohort.coded & (visit_part == part)) for part in ("train", "validation")}
        self._candidates: dict[tuple[str, Requirement], np.ndarray] = {}

    @classmethod
    def of(cls, study: Study) -> "Visits":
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
        """Draws pairs of different codes that share a visit. Its codes have no order, so the whole visit is the window.

        Returns the target codes and their context codes, each [size].
        """
        rows = self.draw(rng, part, size, having="two codes")
        lengths = self._lengths(rows)
        target_places = rng.integers(lengths)
        # Less than a full turn around the visit never comes back to the target.
        context_places = (target_places + rng.integers(1, lengths)) % lengths
        starts = self.codes.indptr[rows]
        return self.codes.indices[starts + target_places], self.codes.indices[starts + context_places]

    def multi_hot(self, rows: Int[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape codes"]:
        """Writes some visits' codes out as dense rows.

        Returns 1 where a visit has a code, [*shape, codes]. Visit -1 has none.
        """
        dense_rows = self.codes[rows.ravel()].toarray().reshape(*rows.shape, -1)
        dense_rows[rows < 0] = 0
        return dense_rows

    def leading_up_to(self, rows: Int[np.ndarray, " batch"], length: int) -> Int[np.ndarray, "batch length"]:
        """Lists the latest visits of the histories that end at some visits.

        Returns the visits in order of time, [batch, length]. A shorter history is padded at the front with -1.
        """
        latest_first = [rows]
        for _ in range(length - 1):
            later = latest_first[-1]
            latest_first.append(np.where(later >= 0, self.previous[later], -1))
        return np.stack(latest_first[::-1], axis=1)
