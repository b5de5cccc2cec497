"""Visits as multi-hot rows, for training baselines and for turning their output into history vectors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.arrays import offsets
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.batching.cuts import Cuts, next_visits
from mpvaa_jax.batching.graphs import incidence
from mpvaa_jax.batching.histories import select_tokens
from mpvaa_jax.errors import InputError

_CUTS_AT_ONCE = 2048


class Visits:
    def __init__(self, study: Study) -> None:
        cohort, tokens = study.cohort, study.timeline.tokens
        self.codes = incidence(tokens.owner, tokens.value, (len(cohort.visits), len(study.timeline.vocabulary.codes)))
        self.count = self.codes.shape[1]
        self.next = next_visits(cohort)
        self.previous = np.full(len(self.next), -1)
        linked = np.flatnonzero(cohort.coded & (self.next >= 0))
        self.previous[self.next[linked]] = linked
        part = study.parts[cohort.visit_patient]
        self.of_part = {name: np.flatnonzero(cohort.coded & (part == name)) for name in ("train", "validation")}
        self._rows: dict[tuple[str, str], np.ndarray] = {}

    @classmethod
    def of(cls, study: Study) -> "Visits":
        return study.once("visits", lambda: cls(study))

    def draw(self, rng: np.random.Generator, part: str, size: int, having: str = "a code") -> Int[np.ndarray, " size"]:
        if (part, having) not in self._rows:
            rows = self.of_part[part]
            has = {
                "a code": True,
                "a next visit": self.next >= 0,
                "two codes": np.diff(self.codes.indptr) > 1,
            }[having]
            self._rows[part, having] = rows[np.broadcast_to(has, self.next.shape)[rows]]
        if not len(self._rows[part, having]):
            raise InputError(f"no {part} visit has {having}")
        return rng.choice(self._rows[part, having], size)

    def hot(self, rows: Int[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape codes"]:
        """Zeros for row -1."""
        return self.codes[rows.ravel()].toarray().reshape(*rows.shape, -1) * (rows >= 0)[..., None]

    def code_pairs(self, rng: np.random.Generator, part: str, size: int) -> Int[np.ndarray, "2 size"]:
        """Two different codes of one visit. Its codes have no order, so the whole visit is the window."""
        rows = self.draw(rng, part, size, "two codes")
        first, length = self.codes.indptr[rows], np.diff(self.codes.indptr)[rows]
        one = rng.integers(length)
        return self.codes.indices[first + np.stack([one, (one + rng.integers(1, length)) % length])]

    def leading_up_to(self, rows: Int[np.ndarray, " batch"], length: int) -> Int[np.ndarray, "batch length"]:
        """Each visit last, after those before it; -1 where the history is shorter."""
        columns = [rows]
        for _ in range(length - 1):
            columns.append(np.where(columns[-1] >= 0, self.previous[columns[-1]], -1))
        return np.stack(columns[::-1], axis=1)


@dataclass(frozen=True)
class Known:
    """The visits of some histories, as known by their cuts."""

    codes: sparse.csr_array
    cut: Int[np.ndarray, " visits"]
    visit: Int[np.ndarray, " visits"]
    first: Int[np.ndarray, " cuts+1"]

    def mean(self, vectors: Float[np.ndarray, "visits width"]) -> Float[np.ndarray, "cuts width"]:
        return np.add.reduceat(np.asarray(vectors), self.first[:-1]) / np.diff(self.first)[:, None]


def over_histories(study: Study, embed: Callable[[Known], Float[np.ndarray, "cuts width"]]) -> Embedder:
    def some(cuts: Cuts) -> np.ndarray:
        cut, visit, row = select_tokens(study.timeline, cuts)
        keys, place = np.unique((cut << 32) | visit, return_inverse=True)
        codes = incidence(place, study.timeline.tokens.value[row], (len(keys), Visits.of(study).count))
        return embed(Known(codes, keys >> 32, keys & 0xFFFFFFFF, offsets(np.bincount(keys >> 32)))).astype(np.float32)

    return lambda cuts: np.concatenate(
        [some(cuts[at : at + _CUTS_AT_ONCE]) for at in range(0, len(cuts), _CUTS_AT_ONCE)]
    )


def from_code_vectors(study: Study, vectors: Float[np.ndarray, "codes width"]) -> Embedder:
    """A visit is the sum of its codes, and a history the mean of its visits."""
    return over_histories(study, lambda known: known.mean(known.codes @ np.asarray(vectors)))
