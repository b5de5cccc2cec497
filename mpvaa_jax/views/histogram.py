"""Exact quantiles of numbers that come a shard at a time."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.arrays import offsets


class Histogram:
    """Counts each distinct number. Measured values repeat, so that takes far less memory than they do.

    Examples:
        >>> histogram = Histogram.of(np.array([3.0, 1.0]))
        >>> histogram.add(np.array([3.0, 2.0]))
        >>> histogram.values.tolist(), histogram.sorted_at(np.arange(len(histogram))).tolist()
        ([1.0, 2.0, 3.0], [1.0, 2.0, 3.0, 3.0])
    """

    def __init__(self) -> None:
        self._values: list[np.ndarray] = []
        self._counts: list[np.ndarray] = []
        self._length = 0

    @classmethod
    def of(cls, values: Float[np.ndarray, " values"]) -> "Histogram":
        """Counts some numbers."""
        histogram = cls()
        histogram.add(values)
        return histogram

    def __len__(self) -> int:
        """How many numbers were added."""
        return self._length

    def add(self, values: Float[np.ndarray, " values"]) -> None:
        """Counts more numbers."""
        distinct, counts = np.unique(values, return_counts=True)
        self._values.append(distinct)
        self._counts.append(counts.astype(np.min_scalar_type(counts.max(initial=0))))
        self._length += len(values)
        # Merging only once the newer pieces outgrow the first keeps the total cost near that of one sort.
        if sum(map(len, self._values)) > 3 * len(self._values[0]):
            self._merge()

    def _merge(self) -> None:
        if len(self._values) > 1:
            distinct, place = np.unique(np.concatenate(self._values), return_inverse=True)
            counts = np.bincount(place, np.concatenate(self._counts)).astype(np.int64)
            self._values = [distinct]
            self._counts = [counts.astype(np.min_scalar_type(counts.max(initial=0)))]

    @property
    def values(self) -> Float[np.ndarray, " _distinct"]:
        """The distinct numbers, rising."""
        self._merge()
        return self._values[0]

    def sorted_at(self, ranks: Int[np.ndarray, " ranks"]) -> Float[np.ndarray, " ranks"]:
        """Looks numbers up as in a sorted list of all that were added."""
        return self.values[np.searchsorted(np.cumsum(self._counts[0], dtype=np.int64), ranks, side="right")]


def rows_by_key(key: Int[np.ndarray, " rows"]) -> Iterator[tuple[int, Int[np.ndarray, " _rows"]]]:
    """Yields each small number that occurs, and the places of its rows, rising."""
    first = offsets(np.bincount(key))
    by_key = np.argsort(key.astype(np.min_scalar_type(len(first))), kind="stable")  # Small types sort far faster.
    for number in np.flatnonzero(np.diff(first)).tolist():
        yield number, by_key[first[number] : first[number + 1]]
