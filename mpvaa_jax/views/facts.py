"""A sparse table of what is true of each visit (or token), and since when."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.arrays import offsets, spans


@dataclass(frozen=True)
class Facts:
    """Owner `i` has the values `value[first[i]:first[i + 1]]`, each once, in rising order."""

    first: Int[np.ndarray, " owners+1"]
    value: Int[np.ndarray, " facts"]
    time: Float[np.ndarray, " facts"]

    @classmethod
    def of(
        cls,
        owner: Int[np.ndarray, " rows"],
        value: Int[np.ndarray, " rows"],
        time: Float[np.ndarray, " rows"],
        owners: int,
    ) -> "Facts":
        """Keeps the earliest time of each pair, and leaves out negative values."""
        known = value >= 0
        key = (owner[known].astype(np.int64) << 32) | value[known]
        order = np.argsort(key)
        key = key[order]
        starts = np.flatnonzero(np.diff(key, prepend=-1))
        key, earliest = key[starts], np.minimum.reduceat(time[known][order], starts)
        first = offsets(np.bincount(key >> 32, minlength=owners))
        return cls(first, (key & 0xFFFFFFFF).astype(np.int32), earliest)

    @classmethod
    def none(cls, owners: int) -> "Facts":
        return cls(np.zeros(owners + 1, np.int64), np.zeros(0, np.int32), np.zeros(0))

    @classmethod
    def merge(cls, parts: list["Facts"]) -> "Facts":
        """Joins tables over the same owners, where each part's owners come after the previous part's."""
        first = np.sum([part.first for part in parts], axis=0)
        return cls(first, np.concatenate([p.value for p in parts]), np.concatenate([p.time for p in parts]))

    @property
    def owner(self) -> Int[np.ndarray, " facts"]:
        return np.repeat(np.arange(len(self.first) - 1), np.diff(self.first))

    def known(
        self, owners: Int[np.ndarray, " asked"], by: Float[np.ndarray, " asked"]
    ) -> tuple[Int[np.ndarray, " found"], Int[np.ndarray, " found"]]:
        """The facts of each owner that were known by its time: the place in `owners`, and the fact's row."""
        asked, row = spans(self.first[owners], self.first[owners + 1])
        in_time = self.time[row] <= by[asked]
        return asked[in_time], row[in_time]
