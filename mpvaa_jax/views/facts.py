"""A sparse table of what is true of each visit (or token), and since when."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.arrays import offsets, pair_keys, spans, split_pair_keys


@dataclass(frozen=True)
class Facts:
    """A set of values for each owner, with the time when each became known.

    An owner is a visit or a token, and a value is the number of a code or of a feature.

    Attributes:
        first: Owner `i` has the facts from `first[i]` up to `first[i + 1]`, [owners + 1].
        value: Each fact's value, [facts]. An owner has each of its values once, in rising order.
        time: When each fact became known, [facts].

    Examples:
        Visit 0 has code 7 (recorded twice) and code 3. Visit 1 has nothing, and visit 2 has code 5.

        >>> visit = np.array([0, 0, 0, 2])
        >>> code = np.array([7, 3, 7, 5])
        >>> time = np.array([4.0, 2.0, 1.0, 9.0])
        >>> facts = Facts.of(visit, code, time, owners=3)
        >>> facts.first.tolist(), facts.value.tolist(), facts.time.tolist()
        ([0, 2, 2, 3], [3, 7, 5], [2.0, 1.0, 9.0])

        By time 1.5, visit 0 was known to have only code 7.

        >>> _, rows = facts.known(np.array([0]), by=np.array([1.5]))
        >>> facts.value[rows].tolist()
        [7]
    """

    first: Int[np.ndarray, " bounds"]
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
        """Builds a table from rows in any order.

        `value` is each row's value, [rows]. Rows with a negative value are left out.  A pair of owner and value that
        has several rows keeps the earliest time.
        """
        has_value = value >= 0
        keys = pair_keys(owner[has_value], value[has_value])
        order = np.argsort(keys)
        keys = keys[order]
        first_of_pair = np.flatnonzero(np.diff(keys, prepend=-1))
        keys = keys[first_of_pair]
        earliest = np.minimum.reduceat(time[has_value][order], first_of_pair)
        fact_owner, fact_value = split_pair_keys(keys)
        first = offsets(np.bincount(fact_owner, minlength=owners))
        return cls(first, fact_value.astype(np.int32), earliest)

    @classmethod
    def empty(cls, owners: int) -> "Facts":
        """Builds an empty table."""
        return cls(np.zeros(owners + 1, np.int64), np.zeros(0, np.int32), np.zeros(0))

    @classmethod
    def merge(cls, parts: list["Facts"]) -> "Facts":
        """Joins tables that were built a range of owners at a time.

        `parts` is tables with the same number of owners. The owners that have facts in each part must come after those
        of the part before it.
        """
        first = np.sum([part.first for part in parts], axis=0)
        value = np.concatenate([part.value for part in parts])
        time = np.concatenate([part.time for part in parts])
        return cls(first, value, time)

    @property
    def owner(self) -> Int[np.ndarray, " facts"]:
        """Each fact's owner, [facts]. It is computed anew each time."""
        fact_counts = np.diff(self.first)
        return np.repeat(np.arange(len(fact_counts)), fact_counts)

    def known(
        self, owners: Int[np.ndarray, " asked"], by: Float[np.ndarray, " asked"]
    ) -> tuple[Int[np.ndarray, " known"], Int[np.ndarray, " known"]]:
        """Looks up what was known of some owners, each at a time of its own.

        `owners` is the owners to look up, [asked]. An owner may be listed more than once. Returns for each fact that
        was known, its owner's place in `owners` and its row in `value` and `time`, each [known], in the order of
        `owners`.
        """
        place, row = spans(self.first[owners], self.first[owners + 1])
        in_time = self.time[row] <= by[place]
        return place[in_time], row[in_time]
